"""`from_pretrained`: quantizes a checkpoint while reading it, so that the 16-bit model is never whole."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from rich.console import Console
from rich.progress import track
from torch import nn

from .injection import checked_block, engine_dtype, inject_from, setting, target_of
from .module_inject.budget import Layout, Memory, check_fits
from .module_inject.config import ConfigSource, read_deepspeed_config
from .module_inject.plan import Step, check_values
from .zero import Sharder

if TYPE_CHECKING:
    from .conversion import Conversion


def from_pretrained(name_or_dir: str | os.PathLike[str], config: ConfigSource) -> Any:
    """Loads a causal language model from safetensors, quantized as the DeepSpeed `config` says.

    The result is that of transformers' `from_pretrained` followed by `inject`. Under ZeRO-3 it is already
    sharded, so every rank must make the call.
    """
    # All of these need transformers, which is optional.
    from transformers import AutoConfig
    from transformers.integrations.deepspeed import deepspeed_config as trainers_config

    from .checkpoint import Checkpoint
    from .conversion import Conversion
    from .meta import meta_model

    name, whole = os.fspath(name_or_dir), read_deepspeed_config(config)
    block = checked_block(whole)
    if name.startswith((".", "/")) and not os.path.isdir(name):  # no name on the Hub starts so
        raise FileNotFoundError(f"there is no directory {name}")
    named_dtype = AutoConfig.from_pretrained(name, trust_remote_code=False).dtype
    model = meta_model(name, named_dtype or Checkpoint(name).first_float_dtype())
    sharded = setting(whole, "zero_optimization.stage") == 3
    if sharded:
        import deepspeed

        deepspeed.init_distributed()  # which under MPI is what finds the ranks
    target = target_of(model, whole)
    # This makes the plan, so the config's errors too come before the download.
    check_fits(model, block, target, Layout.of(whole, *_ranks()), Memory.detect(target.device))
    conversion = Conversion(model, Checkpoint(name))
    conversion.untie_what_differs()
    _load_generation_config(model, name)

    shard = None
    if sharded:
        # The Trainer has by now resolved an "auto" precision.
        shard = Sharder(model, whole, engine_dtype(whole) or engine_dtype(trainers_config() or {}))
    inject_from(model, whole, partial(_load, model, conversion, shard))
    return model


def _ranks() -> tuple[int, int]:
    """In all, and on this host, as the deepspeed launcher or torchrun gives them."""
    on_host = os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE")
    started = torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if started else int(os.environ.get("WORLD_SIZE", 1)), int(
        on_host or 1
    )


def _load(
    model: nn.Module, conversion: "Conversion", shard: Callable[[nn.Module], None] | None, steps: list[Step]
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
            _put(model, names, conversion.read(next(n for n in names if n in conversion.recipe_of)))
            if name in step_of:
                check_values(name, model.get_parameter(name).detach())
                yield step_of[name]
        if shard:
            shard(layer)


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost lists, and every module outside them, children first."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList):
            yield f"{prefix}{name}.", child
        else:
            yield from _layers(child, f"{prefix}{name}.")
    yield prefix, module


def _put(model: nn.Module, names: list[str], value: torch.Tensor) -> None:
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
