"""`save_pretrained` of a model that narrowcast has changed."""

import os
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from ..integrations.deepspeed.gathering import whole_copy
from ..integrations.ranks import check_all_ranks_call, writing_together
from ..integrations.transformers.conversions import under_checkpoint_names
from ..integrations.transformers.hub import size_in_bytes
from ..integrations.transformers.models import saved_config
from ..module_inject.layers import CODES, PERM, SCALES, QuantizedLayer, check_tags
from ..module_inject.parallel import gather, parallel_group, whole_weight_shape
from ..module_inject.sharding import DTYPE_ANCHOR, is_sharded, whole_shape
from .directory import locked
from .formats import FORMATS, encoder_of, native
from .formats.base import Encoder, Tensors
from .reader import WEIGHTS_KEY
from .writer import Writer

SHARD_BYTES = 2 * 10**9
IDLE_OPTIONS = {"save_peft_format", "token"}  # they concern adapters and uploads
WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module"}  # a module's name inside one of PyTorch's wrappers


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: Mapping[str, torch.Tensor] | None = None,
    *,
    max_shard_size: int | str = SHARD_BYTES,
    format: str | None = None,
    save_original_format: bool | None = None,
    **options: Any,
) -> None:
    """Saves a model whose weights are packed, or were until an adapter was merged.

    If the model is split or sharded, every rank must make the call, unless ZeRO-3 has gathered `state_dict`.
    """
    _check(model, options)
    encoder = _encoder(model, format, save_original_format)
    if state_dict is not None and not state_dict:  # the Trainer's, just before it saves ZeRO's shards
        warnings.warn(
            "save_pretrained got an empty state dict, and wrote nothing; under ZeRO-3, set "
            "stage3_gather_16bit_weights_on_model_save, or call model.save_pretrained on every rank",
            stacklevel=3,
        )
        return
    shard_bytes = size_in_bytes(max_shard_size)
    tensors = _saved_tensors(model) if state_dict is None else _taken_from(state_dict, _saved_tensors(model))
    check_tags(model, tensors)
    modules = (_whole_module(model, own) for own in by_module(tensors))
    with _on_all_ranks(modules) if is_sharded(*tensors.values()) or parallel_group(model) else nullcontext():
        if model.should_save_on_this_rank(is_main_process):
            config, files = describe(model, encoder.quantization_config() if encoder else None)
            with locked(save_directory) as directory:
                writer = Writer(directory, config, files, shard_bytes)
                for own in _encoded(model, modules, encoder, save_original_format):
                    writer.add(own)
                writer.commit()


def save_gathered(
    stock: Callable[..., None],
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: Mapping[str, torch.Tensor] | None = None,
    *args: Any,
    **options: Any,
) -> None:
    """transformers' own save, of its adapters or of weights that train in FP8.

    Under ZeRO-3 it would write empty tensors, and of a split model one rank's, so they are gathered first.
    """
    if parallel_group(model) or (state_dict is None and is_sharded(*model.parameters())):
        tensors = state_dict or _saved_tensors(model)
        unpacked = {key: tensor for key, tensor in tensors.items() if not key.endswith((CODES, SCALES, PERM))}
        gathered = (item for own in by_module(unpacked) for item in _whole_module(model, own).items())
        with _on_all_ranks(gathered):
            if model.should_save_on_this_rank(is_main_process):
                stock(model, save_directory, is_main_process, dict(gathered), *args, **options)
    else:
        stock(model, save_directory, is_main_process, state_dict, *args, **options)


def unsaved_keys(model: Any) -> set[str]:
    """The second name of each weight that transformers ties again, and what is there only for ZeRO-3."""
    state = model.state_dict(keep_vars=True)
    tied = {
        name for name, source in model.all_tied_weights_keys.items() if state.get(name) is state.get(source)
    }
    return tied | {key for key in state if key.rpartition(".")[2] == DTYPE_ANCHOR}


def by_module(tensors: Tensors) -> Iterable[Tensors]:
    modules: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in tensors.items():
        modules[key.rpartition(".")[0]][key] = tensor
    return modules.values()


def describe(model: Any, quantization: dict[str, Any] | None) -> tuple[dict[str, Any], dict[str, bytes]]:
    """What config.json will hold, and the other files that the model needs, by their names."""
    described, files = saved_config(model)
    described.pop(WEIGHTS_KEY, None)
    return described | ({"quantization_config": quantization} if quantization else {}), files


def _check(model: Any, options: Mapping[str, Any]) -> None:
    for option in sorted(options.keys() - IDLE_OPTIONS):
        if options[option] not in (None, option == "safe_serialization"):
            advice = "call model.push_to_hub" if option == "push_to_hub" else "leave it out"
            raise TypeError(f"this model's save_pretrained does not take {option}; {advice}")
    if any(hasattr(module, "adapter_layer_names") for module in model.modules()):
        raise ValueError(
            "this model has adapters in it; save them through the PEFT model, or unload them first"
        )
    for path, _ in model.named_modules():
        if path.rpartition(".")[2] in WRAPPED:
            raise ValueError(
                f"a wrapper has renamed a layer to {path}, which could not be loaded; put the layer back, "
                "and use its compile() or the model's gradient_checkpointing_enable(), which rename nothing"
            )


def _encoder(model: Any, format: str | None, original_names: bool | None) -> Encoder | None:
    """The encoder of `format`, or None if no weight is packed."""
    weights = {
        f"{path}.{name}": (held.scheme, whole_weight_shape(module, name))
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, QuantizedLayer)
        for name, held in module.storage.items()
    }
    if not weights:
        if format is not None:
            raise ValueError(f"no weight is packed, so there is none to save as {format}; inject first")
        return None
    format = format or native.METHOD
    encoder = encoder_of(format)
    if original_names not in (None, not FORMATS[format].is_state_dict):
        raise TypeError(f"the format {format} fixes the tensors' names; leave out save_original_format")
    return encoder(model, weights)


def _encoded(
    model: Any, modules: Iterable[Tensors], encoder: Encoder | None, original_names: bool | None
) -> Iterable[Tensors]:
    """Each module's tensors as they are stored.

    Without an encoder, as transformers saves them. Its conversions may join those of several modules.
    """
    if encoder:
        return map(encoder.encode, modules)
    if original_names is False:
        return modules
    return by_module(under_checkpoint_names(model, {k: t for own in modules for k, t in own.items()}))


def _saved_tensors(model: Any) -> Tensors:
    left_out = unsaved_keys(model)
    return {key: value for key, value in model.state_dict(keep_vars=True).items() if key not in left_out}


def _taken_from(given: Mapping[str, torch.Tensor], own: Tensors) -> Tensors:
    for key, tensor in own.items():
        if key not in given or given[key].shape != whole_shape(tensor):
            raise ValueError(f"the state dict lacks the whole of {key}; leave out state_dict")
        if not tensor.is_floating_point() and given[key].dtype != tensor.dtype:
            raise ValueError(f"the state dict has {key} cast to {given[key].dtype}; leave out state_dict")
    return {key: given[key] for key in own}


def _whole_module(model: Any, tensors: Tensors) -> Tensors:
    path, dot, _ = next(iter(tensors)).rpartition(".")
    whole = {key: whole_copy(value) if is_sharded(value) else value for key, value in tensors.items()}
    return gather(model.get_submodule(path), path + dot, whole)


@contextmanager
def _on_all_ranks(gathers: Iterator[object]) -> Iterator[None]:
    """Every rank takes part in every gather, even the writer after an error, and learns how it ended."""
    check_all_ranks_call("save_pretrained")
    with writing_together("checkpoint"):
        try:
            yield
        finally:
            deque(gathers, maxlen=0)
