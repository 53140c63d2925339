"""The functions that a program calls."""

import inspect
import os
from typing import Any

from torch import nn

from . import engine
from .injection import inject_model, run_pipeline
from .integrations.deepspeed.zero import Sharder
from .integrations.ranks import check_all_ranks_call, count_ranks, start_alone_if_not_launched
from .module_inject.layers import quantized_layers
from .module_inject.planning import Memory, Placement, Report, check_fits, make_plan
from .module_inject.quantizers import Batches, checked_batches
from .module_inject.settings import NO_CONFIG, ConfigSource, Settings, engine_dtype


def inject(model: nn.Module, config: ConfigSource, *, calibration: Batches | None = None) -> Report:
    """Quantizes `model` in place, as the `narrowcast` block of the DeepSpeed `config` says.

    On an error in the config or the weights, the model is unchanged. Weights that are already quantized
    stay as they are. With `"training": "fp8"` no weight changes: the layers quantize as they multiply.
    `calibration` is batches of tokens, or dicts of the model's inputs, on which its outputs are kept close.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    return inject_model(model, Settings.parse(config), calibration)


def from_pretrained(
    name_or_dir: str | os.PathLike[str],
    config: ConfigSource | None = None,
    *,
    calibration: Batches | None = None,
    **kwargs: Any,
) -> Any:
    """Loads a checkpoint's own model class from safetensors, quantized as the DeepSpeed `config` says.

    The result is that of transformers' `from_pretrained` followed by `inject`, and `kwargs` are that one's:
    each is honoured, or refused before a weight is read. Weights that the checkpoint holds quantized are
    taken as they are, and need no config. Under ZeRO-3 the model is already sharded, so every rank must make
    the call.
    """
    # These need transformers, which is optional.
    from transformers.integrations.deepspeed import deepspeed_config as trainers_config

    from .checkpoint import Pretrained

    settings = Settings.parse(NO_CONFIG if config is None else config)
    if settings.stage == 3:  # before the download, which takes longer on some hosts
        import deepspeed

        start_alone_if_not_launched()
        deepspeed.init_distributed()  # which under MPI is what finds the ranks
        check_all_ranks_call("from_pretrained")
    pretrained = Pretrained(name_or_dir, **kwargs)
    if config is None:
        pretrained.check_is_quantized()
    batches = None if calibration is None else checked_batches(calibration, pretrained.model)
    # This plan finds the config's errors before the download, which may then untie weights.
    plan = make_plan(pretrained.model, settings, pretrained.schemes)
    check_fits(plan, Placement.of(settings, *count_ranks()), Memory.detect(plan.device))
    if not pretrained.quantization:
        plan = make_plan(pretrained.model, settings, pretrained.loader.schemes)
    dtype = settings.dtype or engine_dtype(trainers_config() or {})  # the Trainer has resolved an "auto"
    sink = Sharder(plan.model, settings, dtype) if settings.stage == 3 else None
    run_pipeline(plan, pretrained.loader, sink, batches)
    return plan.model


def initialize(*args: Any, **kwargs: Any) -> tuple[Any, Any, Any, Any]:
    """`deepspeed.initialize`, with its arguments and its results, after `inject`."""
    import deepspeed  # slow to import, and the ops do not need it

    given = inspect.signature(deepspeed.initialize).bind(*args, **kwargs).arguments
    if given.get("model") is None:
        raise TypeError("initialize needs a model")
    settings = engine.settings_among(given)
    started = engine.start(given, settings)
    engine.add_generate(started[0], given["model"], settings)
    return started


def init_inference(model: nn.Module, config: ConfigSource) -> Any:
    """Injects, and starts the ZeRO inference engine: callable, with `.module` and `.generate()`."""
    settings = engine.settings_for_inference(config, model)
    started = engine.start_inference(model, settings)
    engine.add_generate(started, model, settings)
    return started


def get_peft_model(model: nn.Module, lora_config: Any, adapter_name: str = "default") -> Any:
    """`peft.get_peft_model` for a quantized model, experts included. On an error the model is unchanged."""
    import peft  # which is optional

    _check_adaptable(model)
    return peft.get_peft_model(model, lora_config, adapter_name)


def load_adapter(
    model: nn.Module,
    directory: str | os.PathLike[str],
    adapter_name: str = "default",
    is_trainable: bool = False,
) -> Any:
    """`peft.PeftModel.from_pretrained` for a quantized model. An adapter that does not fit it is an error."""
    from .integrations.peft.lora import load_strictly  # PEFT is optional

    directory = os.fspath(directory)
    if directory.startswith((".", "/")) and not os.path.isdir(directory):  # no name on the Hub starts so
        raise FileNotFoundError(f"there is no directory {directory}")
    _check_adaptable(model)
    return load_strictly(model, directory, adapter_name, is_trainable)


def _check_adaptable(model: nn.Module) -> None:
    if hasattr(model, "peft_config"):
        raise ValueError("this model has an adapter already; add others by its add_adapter or load_adapter")
    if not quantized_layers(model):
        raise ValueError(
            'this model has no packed weights; call narrowcast.inject first, without "training": "fp8"'
        )
