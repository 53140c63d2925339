"""`from_pretrained`: quantizes a checkpoint while reading it, so that the 16-bit model is never whole."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from rich.console import Console
from rich.progress import track
from torch import nn

from .injection import checked_block, engine_dtype, inject_from, setting, target_of
from .module_inject.config import BLOCK, ConfigError, ConfigSource, read_deepspeed_config
from .module_inject.layers import STORED_UNQUANTIZED
from .module_inject.planning import (
    Memory,
    Placement,
    Step,
    check_fits,
    check_values,
    find_sites,
    with_stored_schemes,
)
from .ops.runtime import FLOAT_DTYPES
from .ranks import check_all_ranks_call, check_launched, count_ranks
from .zero import Sharder

if TYPE_CHECKING:
    from .checkpoint.conversion import Conversion
    from .checkpoint.source import Source


# Arguments of transformers' that cannot be honoured, and what serves in their place.
REFUSED = {
    "quantization_config": "give the DeepSpeed config as the second argument",
    "device_map": "call model.to afterwards, or use ZeRO-3 or offload_experts",
    **dict.fromkeys(("distributed_config", "tp_plan", "tp_size"), "shard with ZeRO-3"),
    "gguf_file": "convert it to safetensors",
}


def from_pretrained(
    name_or_dir: str | os.PathLike[str], config: ConfigSource | None = None, **kwargs: Any
) -> Any:
    """Loads a checkpoint's own model class from safetensors, quantized as the DeepSpeed `config` says.

    The result is that of transformers' `from_pretrained` followed by `inject`, and `kwargs` are that one's:
    each is honoured, or refused before a weight is read. Weights that the checkpoint holds quantized are
    taken as they are, and need no config. Under ZeRO-3 the model is already sharded, so every rank must make
    the call.
    """
    from transformers.integrations.deepspeed import deepspeed_config as trainers_config  # which is optional

    if config is not None:
        config = read_deepspeed_config(config)
        checked_block(config)
        if setting(config, "zero_optimization.stage") == 3:
            _meet_the_other_ranks()  # before the download, which takes longer on some hosts
    model, conversion, whole = open_checkpoint(name_or_dir, config, _check_fits, **kwargs)
    shard = None
    if setting(whole, "zero_optimization.stage") == 3:
        # The Trainer has by now resolved an "auto" precision.
        shard = Sharder(model, whole, engine_dtype(whole) or engine_dtype(trainers_config() or {}))
    inject_from(model, whole, partial(load_layers, model, conversion, shard))
    return model


def open_checkpoint(
    name: str | os.PathLike[str],
    config: ConfigSource | None,
    check: Callable[[nn.Module, dict[str, Any], bool], object],
    /,
    *,
    dtype: torch.dtype | str | None = None,
    torch_dtype: torch.dtype | str | None = None,
    trust_remote_code: bool | None = False,
    key_mapping: dict[str, str] | None = None,
    use_safetensors: bool | None = None,
    low_cpu_mem_usage: bool | None = None,  # always so, as in transformers
    **overrides: Any,
) -> tuple[Any, "Conversion", dict[str, Any]]:
    """The meta model, what fills it, and the config to inject with.

    `check` sees the first, the last, and whether the checkpoint is quantized.
    """
    # All of these need transformers, which is optional.
    from transformers.conversion_mapping import get_model_conversion_mapping

    from .checkpoint.conversion import Conversion, check_quantization
    from .checkpoint.meta import meta_model, read_config, take_quantization
    from .checkpoint.reader import NO_PICKLES, WEIGHTS_KEY, Checkpoint
    from .checkpoint.source import HUB_OPTIONS, Source

    for key, advice in REFUSED.items():
        if overrides.pop(key, None) is not None:
            raise TypeError(f"narrowcast.from_pretrained does not take {key}; {advice}")
    if use_safetensors is False:
        raise ValueError(f"use_safetensors is False, but {NO_PICKLES}")
    asked = _parse_dtype(dtype or torch_dtype)
    whole = {BLOCK: {}} if config is None else read_deepspeed_config(config)
    checked_block(whole)
    source = Source(name, bool(trust_remote_code), **{key: overrides.pop(key, None) for key in HUB_OPTIONS})

    described = read_config(source, **overrides)
    vars(described).pop(WEIGHTS_KEY, None)
    if quantization := take_quantization(described):
        check_quantization(source.name, quantization)
    elif config is None:
        raise ConfigError(f'{name} is not quantized; give a config with "{BLOCK}": {{"weights": "fp8"}}')
    model: Any = meta_model(
        described, asked or described.dtype or Checkpoint(source).first_float_dtype(), source
    )
    if not quantization:  # before the download; otherwise the tensors say which weights are quantized
        check(model, whole, False)
    transforms = get_model_conversion_mapping(model, key_mapping)
    conversion = Conversion(model, Checkpoint(source), quantization, transforms)
    conversion.untie_what_differs()
    if quantization:
        whole = keeping_packed(conversion, whole)
        check(model, whole, True)
    _load_generation_config(model, source)
    return model, conversion, whole


def keeping_packed(conversion: "Conversion", whole: dict[str, Any]) -> dict[str, Any]:
    """The config that keeps a checkpoint's schemes. What that leaves unquantized now needs a rule."""
    if conversion.packed:
        for site in find_sites(conversion.model):
            if site.name not in conversion.packed:
                vars(site.module).setdefault(STORED_UNQUANTIZED, set()).add(site.attribute)
    stored = {name: packed.scheme for name, packed in conversion.packed.items()}
    return whole | {BLOCK: with_stored_schemes(conversion.model, checked_block(whole), stored)}


def _parse_dtype(given: torch.dtype | str | None) -> torch.dtype | None:
    if given in (None, "auto"):
        return None
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if not isinstance(dtype, torch.dtype) or dtype not in FLOAT_DTYPES:
        raise ValueError(f'dtype is {given!r}, but must be bfloat16, float16, float32 or "auto"')
    return dtype


def _meet_the_other_ranks() -> None:
    import deepspeed

    check_launched()
    deepspeed.init_distributed()  # which under MPI is what finds the ranks
    check_all_ranks_call("from_pretrained")


def _check_fits(model: nn.Module, whole: dict[str, Any], is_stored: bool) -> None:
    """This makes the plan, so it finds the config's errors too."""
    target, placement = target_of(model, whole), Placement.of(whole, *count_ranks())
    check_fits(model, checked_block(whole), target, placement, Memory.detect(target.device), is_stored)


def load_layers(
    model: nn.Module, conversion: "Conversion", finish: Callable[[nn.Module], None] | None, steps: list[Step]
) -> Iterator[Step]:
    """Fills the model a layer at a time. It pauses at each step's weight, for that to be quantized."""
    step_of = {site.name: step for step in steps for site in step.sites}
    layers = dict(_layers(model))
    names_of = defaultdict(list)  # a tied tensor has several
    for name, tensor in model.state_dict(keep_vars=True).items():
        names_of[id(tensor)].append(name)
    position = {prefix: index for index, prefix in enumerate(layers)}
    tensors_of = defaultdict(list)  # by the first layer that holds each
    for names in names_of.values():
        holders = (name[: end + 1] for name in names for end, char in enumerate(name) if char == ".")
        tensors_of[min(filter(layers.__contains__, holders), key=position.__getitem__, default="")].append(
            names
        )

    console = Console(stderr=True)
    quiet = not console.is_terminal or os.environ.get("RANK", "0") != "0"
    for prefix in track(layers, "loading", console=console, transient=True, disable=quiet):
        for names in tensors_of[prefix]:
            if names[0] in step_of:
                yield load_weight(model, conversion, step_of[names[0]])
            else:
                _read(model, conversion, names)
        if finish:
            finish(layers[prefix])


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


def _load_generation_config(model: Any, source: "Source") -> None:
    if model.can_generate():
        model.adjust_generation_fn(
            generation_config=None,
            from_auto_class=False,
            from_pipeline=None,
            pretrained_model_name_or_path=source.name,
            trust_remote_code=source.trust_remote_code,
            **source.hub,
        )
