"""Saves adapters of which a rank holds only a part: under ZeRO-3, and on experts that are split."""

import inspect
import os
import socket
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from peft import get_peft_model_state_dict
from torch import distributed, nn

from ...module_inject.parallel import cut_of, gather, parallel_group
from ...module_inject.sharding import whole_shape
from ..deepspeed.gathering import is_whole, whole_copy
from ..deepspeed.moe import Tensors, all_experts, split_layers, take_experts
from ..ranks import check_all_ranks_call, from_each_rank, writing_together

AHEAD = "narrowcast_gathered"  # on a model, inside `gathered_ahead`


class Gathered(dict[str, Tensors]):
    """What each adapter's file holds, by the adapter's name. It reaches PEFT in place of a state dict."""


def gathered_ahead(model: Any) -> AbstractContextManager[Gathered]:
    """Gathers on every rank, so that inside one alone can call `save_pretrained`, as the Trainer does."""
    files = _files(model, model.peft_config, {}, "auto")
    if _needs_all_ranks(model, files):
        check_all_ranks_call("Trainer.save_model")
    return patch.object(model, AHEAD, _gather(model, files), create=True)


def save_whole(save: Callable[..., None], call: inspect.BoundArguments) -> None:
    """Makes `call` of PEFT's `save_pretrained`, with whole tensors."""
    given = call.arguments
    model, options = given["self"], given["kwargs"]
    if AHEAD in vars(model):
        options["state_dict"] = vars(model)[AHEAD]
        return save(*call.args, **call.kwargs)
    has_own_experts = split_layers(model) or parallel_group(model)
    if options.get("state_dict", {}) is None and not given["is_main_process"] and not has_own_experts:
        return None  # accelerate's get_state_dict has gathered for rank 0 alone
    names = [name for name in given["selected_adapters"] or model.peft_config if name in model.peft_config]
    files = _files(model, names, options.get("state_dict") or {}, given["save_embedding_layers"])
    if needs_all_ranks := _needs_all_ranks(model, files):
        check_all_ranks_call("save_pretrained")
    options["state_dict"] = _gather(model, files)
    if not needs_all_ranks:
        return save(*call.args, **call.kwargs)
    place = socket.gethostname(), os.path.realpath(given["save_directory"])
    places = from_each_rank(place if given["is_main_process"] else None)
    with writing_together("adapter"):
        if place in places and places.index(place) == distributed.get_rank():  # one writer for a directory
            save(*call.args, **call.kwargs)


def _files(model: Any, names: Iterable[str], given: Mapping[str, Any], embeddings: Any) -> dict[str, Tensors]:
    """What PEFT would write for each adapter: the given tensors where they are whole, or else the model's."""
    state = model.state_dict(keep_vars=True)
    state |= {
        key: given[key] for key in given.keys() & state.keys() if given[key].shape == whole_shape(state[key])
    }
    return {
        name: get_peft_model_state_dict(model, state, name, save_embedding_layers=embeddings)
        for name in names
    }


def _needs_all_ranks(model: nn.Module, files: dict[str, Tensors]) -> bool:
    return any(
        take_experts(model, dict(file))
        or not all(map(is_whole, file.values()))
        or _split_factors(model, name)
        for name, file in files.items()
    )


def _split_factors(model: nn.Module, adapter: str) -> dict[str, nn.Module]:
    """The adapter's factors on packed experts that are split, by the prefix of their keys in its file."""
    modules = model.named_modules()
    return {
        path.removesuffix(adapter): m for path, m in modules if cut_of(m) and path.endswith(f".{adapter}")
    }


def _gather(model: nn.Module, files: dict[str, Tensors]) -> Gathered:
    whole = {name: {key: whole_copy(tensor) for key, tensor in file.items()} for name, file in files.items()}
    for name in whole:
        for prefix, factor in _split_factors(model, name).items():
            key = f"{prefix}weight"
            whole[name] |= gather(factor, prefix, {key: whole[name][key]})
    return Gathered({name: all_experts(model, file) for name, file in whole.items()})
