"""`save_pretrained` of a quantized model."""

import copy
import json
import os
import warnings
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.serialization._base import parse_size_to_int
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from ..module_inject.sharding import is_sharded, whole_shape
from ..ranks import check_all_ranks_call
from ..zero import DTYPE_ANCHOR
from .formats import export, native
from .formats.native import Tensors
from .meta import read_config, take_quantization
from .reader import WEIGHTS_KEY
from .writer import Writer, writing

ENCODERS: dict[str, type[native.Encoder] | type[export.Encoder]] = {
    native.METHOD: native.Encoder,
    export.METHOD: export.Encoder,
}
SHARD_BYTES = 2 * 10**9
IDLE_OPTIONS = {"safe_serialization", "save_original_format", "save_peft_format", "token"}


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: Mapping[str, torch.Tensor] | None = None,
    *,
    max_shard_size: int | str = SHARD_BYTES,
    format: str = native.METHOD,
    **options: Any,
) -> None:
    """Under ZeRO-3, every rank must make the call, unless it is given a gathered `state_dict`."""
    if getattr(model, "_hf_peft_config_loaded", False):  # transformers then saves the adapters alone
        stock = type(model).save_pretrained
        stock(model, save_directory, is_main_process, state_dict, max_shard_size=max_shard_size, **options)
        return
    _check(model, format, options)
    if state_dict is not None and not state_dict:  # the Trainer's, just before it saves ZeRO's shards
        warnings.warn(
            "save_pretrained got an empty state dict, and wrote nothing; under ZeRO-3, set "
            "stage3_gather_16bit_weights_on_model_save, or call model.save_pretrained on every rank",
            stacklevel=2,
        )
        return
    shard_bytes = parse_size_to_int(max_shard_size) if isinstance(max_shard_size, str) else max_shard_size
    weights = {name: (held.scheme, held.shape) for name, held in native.stored_weights(model).items()}
    encoder, left_out = ENCODERS[format](model, weights), unsaved_keys(model)
    tensors = {key: value for key, value in model.state_dict(keep_vars=True).items() if key not in left_out}
    if state_dict is not None:
        tensors = _taken_from(state_dict, tensors)
    if is_sharded(*tensors.values()):
        check_all_ranks_call("save_pretrained")
    modules = ({key: _whole(value) for key, value in own.items()} for own in by_module(tensors))

    written = False
    try:
        if model.should_save_on_this_rank(is_main_process):
            _check_spares_the_original(model, Path(save_directory))
            with writing(Path(save_directory), shard_bytes) as writer:
                for own in modules:
                    writer.add(encoder.encode(own))
                commit(writer, model, encoder.quantization_config())
        written = True
    finally:
        if is_sharded(*tensors.values()):  # which those of a given state dict are not
            _finish_together(modules, written)


def unsaved_keys(model: Any) -> set[str]:
    """Among them the second name of each weight that transformers ties again."""
    state = model.state_dict(keep_vars=True)
    tied = {
        name for name, source in model.all_tied_weights_keys.items() if state.get(name) is state.get(source)
    }
    return {*tied, *(model._keys_to_ignore_on_save or ()), DTYPE_ANCHOR}


def by_module(tensors: Tensors) -> Iterable[Tensors]:
    modules: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in tensors.items():
        modules[key.rpartition(".")[0]][key] = tensor
    return modules.values()


def commit(writer: Writer, model: Any, quantization_config: dict[str, Any]) -> None:
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    if model.can_generate():
        # Its save_pretrained would refuse, after all the work, settings that many checkpoints have.
        model.generation_config.to_json_file(
            writer.staging / GENERATION_CONFIG_NAME, keys_to_pop=["compile_config"]
        )
    described = json.loads(config.to_json_string())
    described.pop(WEIGHTS_KEY, None)
    writer.commit(described | {"quantization_config": quantization_config})


def _check(model: Any, format: str, options: Mapping[str, Any]) -> None:
    if format not in ENCODERS:
        raise ValueError(f"format is {format!r}, but must be {' or '.join(map(repr, ENCODERS))}")
    for option in sorted(options.keys() - IDLE_OPTIONS):
        if options[option]:
            advice = "call model.push_to_hub" if option == "push_to_hub" else "leave it out"
            raise TypeError(f"a quantized model's save_pretrained does not take {option}; {advice}")
    if any(hasattr(module, "adapter_layer_names") for module in model.modules()):
        raise ValueError(
            "this model has adapters in it; save them through the PEFT model, or unload them first"
        )


def _check_spares_the_original(model: Any, directory: Path) -> None:
    source = model.name_or_path
    is_source = source and directory.resolve() == Path(source).resolve()
    if is_source and (directory / CONFIG_NAME).exists() and not take_quantization(read_config(source)):
        raise FileExistsError(
            f"{directory} holds this model's unquantized weights, which would be lost; name another directory"
        )


def _taken_from(given: Mapping[str, torch.Tensor], own: Tensors) -> Tensors:
    for key, tensor in own.items():
        value = given.get(key)
        if value is None or value.shape != whole_shape(tensor):
            raise ValueError(f"the state dict lacks the whole of {key}; leave out state_dict")
        if not tensor.is_floating_point() and value.dtype != tensor.dtype:
            raise ValueError(f"the state dict has {key} cast to {value.dtype}; leave out state_dict")
    return {key: given[key] for key in own}


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    if not is_sharded(tensor):
        return tensor
    import deepspeed

    with deepspeed.zero.GatheredParameters([tensor]):
        return tensor.detach().to("cpu", copy=True)


def _finish_together(modules: Iterator[Tensors], written: bool) -> None:
    """Every rank takes part in every gather, even the writer after an error, and learns how it ended."""
    deque(modules, maxlen=0)
    outcomes = [written] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(outcomes, written)
    if written and not all(outcomes):
        raise OSError(f"rank {outcomes.index(False)} could not write the checkpoint; see its error")
