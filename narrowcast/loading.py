"""`from_pretrained`: quantizes a checkpoint while reading it, so that the 16-bit model is never whole."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import track
from torch import nn

from .injection import checked_block, engine_dtype, inject_from, setting, target_of
from .module_inject.budget import Layout, Memory, check_fits
from .module_inject.config import BLOCK, ConfigError, ConfigSource, read_deepspeed_config
from .module_inject.plan import Step, check_values, with_stored_schemes
from .ranks import check_launched, count_ranks
from .zero import Sharder

if TYPE_CHECKING:
    from .checkpoint.conversion import Conversion


def from_pretrained(name_or_dir: str | os.PathLike[str], config: ConfigSource | None = None) -> Any:
    """Loads a causal language model from safetensors, quantized as the DeepSpeed `config` says.

    The result is that of transformers' `from_pretrained` followed by `inject`. Weights that the checkpoint
    holds quantized are taken as they are, and need no config. Under ZeRO-3 the model is already sharded, so
    every rank must make the call.
    """
    from transformers.integrations.deepspeed import deepspeed_config as trainers_config  # which is optional

    model, conversion, whole = open_checkpoint(os.fspath(name_or_dir), config, _check_fits)
    shard = None
    if setting(whole, "zero_optimization.stage") == 3:
        # The Trainer has by now resolved an "auto" precision.
        shard = Sharder(model, whole, engine_dtype(whole) or engine_dtype(trainers_config() or {}))
    inject_from(model, whole, partial(load_layers, model, conversion, shard))
    return model


def open_checkpoint(
    name: str, config: ConfigSource | None, check: Callable[[nn.Module, dict[str, Any], bool], object]
) -> tuple[Any, "Conversion", dict[str, Any]]:
    """The meta model, what fills it, and the config to inject with.

    `check` sees the first, the last, and whether the checkpoint is quantized.
    """
    # All of these need transformers, which is optional.
    from .checkpoint.conversion import Conversion, check_quantization
    from .checkpoint.meta import meta_model, read_config, take_quantization
    from .checkpoint.reader import WEIGHTS_KEY, Checkpoint

    whole = {BLOCK: {}} if config is None else read_deepspeed_config(config)
    checked_block(whole)
    described = read_config(name)
    vars(described).pop(WEIGHTS_KEY, None)
    if quantization := take_quantization(described):
        check_quantization(name, quantization)
    elif config is None:
        raise ConfigError(f'{name} is not quantized; give a config with "{BLOCK}": {{"weights": "fp8"}}')
    model = meta_model(described, described.dtype or Checkpoint(name).first_float_dtype())
    if not quantization:  # before the download; otherwise the tensors say which weights are quantized
        check(model, whole, False)
    conversion = Conversion(model, Checkpoint(name), quantization)
    conversion.untie_what_differs()
    if quantization:
        whole = keeping_packed(conversion, whole)
        check(model, whole, True)
    _load_generation_config(model, name)
    return model, conversion, whole


def keeping_packed(conversion: "Conversion", whole: dict[str, Any]) -> dict[str, Any]:
    stored = {name: packed.scheme for name, packed in conversion.packed.items()}
    return whole | {BLOCK: with_stored_schemes(conversion.model, checked_block(whole), stored)}


def _check_fits(model: nn.Module, whole: dict[str, Any], is_stored: bool) -> None:
    """This makes the plan, so it finds the config's errors too."""
    if setting(whole, "zero_optimization.stage") == 3:
        import deepspeed

        check_launched()
        deepspeed.init_distributed()  # which under MPI is what finds the ranks
    target, layout = target_of(model, whole), Layout.of(whole, *count_ranks())
    check_fits(model, checked_block(whole), target, layout, Memory.detect(target.device), is_stored)


def load_layers(
    model: nn.Module, conversion: "Conversion", finish: Callable[[nn.Module], None] | None, steps: list[Step]
) -> Iterator[Step]:
    """Fills the model a layer at a time. It pauses at each step's weight, for that to be quantized."""
    step_of = {site.name: step for step in steps for site in step.sites}
    names_of = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names_of[id(tensor)].append(name)
    waiting = {names[0]: names for names in names_of.values()}  # a tied tensor has several

    console = Console(stderr=True)
    quiet = not console.is_terminal or os.environ.get("RANK", "0") != "0"
    for prefix, layer in track(
        list(_layers(model)), "loading", console=console, transient=True, disable=quiet
    ):
        for name in [name for name in waiting if name.startswith(prefix)]:
            names = waiting.pop(name)
            if name in step_of:
                yield load_weight(model, conversion, step_of[name])
            else:
                _read(model, conversion, names)
        if finish:
            finish(layer)


def load_weight(model: nn.Module, conversion: "Conversion", step: Step) -> Step:
    names = [site.name for site in step.sites]
    if packed := next(filter(None, map(conversion.packed.get, names)), None):
        return replace(step, read_packed=packed.read)
    _read(model, conversion, names)
    check_values(names[0], model.get_parameter(names[0]).detach())
    return step


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost lists, and every module outside them, children first."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList):
            yield f"{prefix}{name}.", child
        else:
            yield from _layers(child, f"{prefix}{name}.")
    yield prefix, module


def _read(model: nn.Module, conversion: "Conversion", names: list[str]) -> None:
    value = conversion.read(next(name for name in names if name in conversion.recipe_of))
    parameter = nn.Parameter(value, requires_grad=value.is_floating_point())
    for name in names:
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        setattr(module, attribute, value if attribute in module._buffers else parameter)


def _load_generation_config(model: Any, name: str) -> None:
    if model.can_generate():
        unset = dict.fromkeys(
            ("generation_config", "from_pipeline", "cache_dir", "proxies", "token", "revision")
        )
        off = dict.fromkeys(
            ("from_auto_class", "force_download", "local_files_only", "trust_remote_code"), False
        )
        model.adjust_generation_fn(pretrained_model_name_or_path=name, subfolder="", **unset, **off)
