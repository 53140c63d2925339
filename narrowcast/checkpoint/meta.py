"""Builds a checkpoint's model without its weights."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, initialization
from transformers.core_model_loading import build_glob_alternation
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.modeling_utils import set_zero3_state
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model
from transformers.utils import CONFIG_NAME
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

from .source import Source

IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


def read_config(source: Source, **overrides: Any) -> Any:
    """`overrides` replace values of config.json, or choose among `IMPLEMENTATIONS`."""
    name, folder = source.name, source.directory
    if folder and (folder / ADAPTER_CONFIG_NAME).exists() and not (folder / CONFIG_NAME).exists():
        raise ValueError(f"{name} holds an adapter; load its model, then call narrowcast.load_adapter")
    chosen = {key: overrides.pop(key) for key in IMPLEMENTATIONS if key in overrides}
    options = source.hub | {"trust_remote_code": source.trust_remote_code, "return_unused_kwargs": True}
    try:
        config, unused = AutoConfig.from_pretrained(name, **options, **overrides)
    except OSError:
        raise
    except Exception as error:  # a config's class may raise anything on a bad value
        raise ValueError(f"cannot use the config.json of {name}: {error}") from error
    if unknown := sorted(overrides.keys() & unused.keys()):
        raise TypeError(
            f"from_pretrained does not take {unknown[0]}, and {type(config).__name__} has no such key; "
            "leave it out"
        )
    for key, value in chosen.items():
        setattr(config, f"_{key}", value)  # which reaches the configs inside it too
    return config


def take_quantization(config: Any) -> Any:
    """Removes the `quantization_config` and returns it. From then on, the layers say how they are stored."""
    found = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())]
    return found[0] or found[1]


def meta_model(
    config: Any, dtype: torch.dtype | None = None, source: Source | None = None
) -> PreTrainedModel:
    """The model of the class that the config names, with its state dict on the meta device.

    If no such class is known, it is the causal language model for that config. `dtype` defaults to the one
    that the config names, or else to fp32. The code in `source` is run only if that is trusted.
    """
    dtype = dtype or config.dtype or torch.float32
    named = (source and _remote_class(config, source)) or _local_class(config)
    # While the Trainer's ZeRO-3 config lives, transformers enters zero.Init, unless told that it has.
    with torch.device("meta"), initialization.meta_device_safe_creation_ops(), set_zero3_state():
        model: PreTrainedModel = (
            named._from_config(config, dtype=dtype)
            if named
            else AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
        )

    kept = list(model._get_dtype_plan(dtype))
    in_fp32 = build_glob_alternation(kept)[0] if kept else None
    for name, tensor in model.state_dict(keep_vars=True).items():
        vars(tensor)["_is_hf_initialized"] = True
        if in_fp32 and in_fp32.search(name):
            tensor.data = tensor.data.float()
    # No checkpoint holds these, such as the rotary frequencies; the model computes them.
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()
    model.eval()
    return model


def load_generation_config(model: Any, source: Source) -> None:
    if model.can_generate():
        model.adjust_generation_fn(
            generation_config=None,
            from_auto_class=False,
            from_pipeline=None,
            pretrained_model_name_or_path=source.name,
            trust_remote_code=source.trust_remote_code,
            **source.hub,
        )


def _local_class(config: Any) -> Any:
    """One of transformers' own, or else one that this program has defined."""
    for name in config.architectures or ():
        getattr(transformers, name, None)  # imports it
        known = [
            each
            for each in _subclasses(PreTrainedModel)
            if each.__name__ == name and each.config_class is type(config)
        ]
        if known:
            return next((each for each in known if not each.is_custom_code()), known[-1])
    return None


def _subclasses(base: type[Any]) -> Iterator[Any]:
    for each in base.__subclasses__():
        if not each.__module__.startswith("transformers_modules."):  # code from a checkpoint
            yield each
            yield from _subclasses(each)


def _remote_class(config: Any, source: Source) -> Any:
    references = getattr(config, "auto_map", {}) if source.trust_remote_code else {}
    models = {auto: reference for auto, reference in references.items() if auto.startswith("AutoModel")}
    named = (auto for auto in models if models[auto].rpartition(".")[2] in (config.architectures or ()))
    auto = next(named, AutoModelForCausalLM.__name__)
    if auto not in models:
        return None
    found: Any = get_class_from_dynamic_module(models[auto], source.name, **source.hub)
    found.register_for_auto_class(auto)  # so that a save takes the code along
    return add_generation_mixin_to_remote_model(found)
