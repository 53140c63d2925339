"""Gathers a ZeRO-3 model once, for a call that makes many forward passes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ...module_inject.sharding import is_sharded
from ...module_inject.walk import all_parameters
from .moe import has_experts_elsewhere

# The modules of the hooks that fetch and free weights, some wrapped for a profiler, and of ours beside them.
ZERO_HOOKS = ("deepspeed.runtime.zero.parameter_offload", "deepspeed.utils.nvtx", f"{__package__}.patches")


def is_whole(parameter: Any) -> bool:
    """ZeRO-3 keeps small parameters whole, and the caller may have gathered others."""
    return not is_sharded(parameter) or parameter.ds_status.name == "AVAILABLE"


def has_shards(model: nn.Module) -> bool:
    return is_sharded(*all_parameters(model))


def whole_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the host. If the tensor is a shard, every rank must make the call."""
    import deepspeed

    with deepspeed.zero.GatheredParameters([tensor], enabled=not is_whole(tensor)):
        return tensor.detach().to("cpu", copy=True)


@contextmanager
def gathered(model: nn.Module, room: Callable[[torch.device], int]) -> Iterator[bool]:
    """Makes the model an ordinary one, if its weights fit the `room` of every rank. Says whether it did.

    All ranks must call it. A model with offloaded weights, or with experts on other ranks, stays as it is.
    """
    sharded: list[Any] = list(filter(is_sharded, model.parameters()))
    if not sharded or has_experts_elsewhere(model) or not _fit(sharded, room):
        yield False
        return
    import deepspeed

    with ExitStack() as stack:
        for parameter in sharded:
            if is_whole(parameter):
                continue
            if _has_one_shard(parameter):  # ZeRO's own fetch then makes a view, and not a copy
                parameter.all_gather_coalesced([parameter]).wait()
                stack.callback(parameter.partition)
            else:  # one at a time, since a list must have one dtype
                stack.enter_context(deepspeed.zero.GatheredParameters([parameter]))
        for module in model.modules():
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                stack.enter_context(_without_zeros(hooks))
        yield True


@contextmanager
def _without_zeros(hooks: dict[int, Any]) -> Iterator[None]:
    """Takes ZeRO's hooks out for a while. Others may come and go meanwhile, as transformers' do."""
    before = dict(hooks)
    zeros = {key for key, hook in before.items() if getattr(hook, "__module__", "") in ZERO_HOOKS}
    for key in zeros:
        del hooks[key]
    try:
        yield
    finally:
        restored = {key: hook for key, hook in before.items() if key in zeros or key in hooks} | dict(hooks)
        hooks.clear()
        hooks.update(restored)


def _has_one_shard(parameter: Any) -> bool:
    return torch.distributed.get_world_size(parameter.ds_process_group) == 1


def _fit(parameters: list[Any], room: Callable[[torch.device], int]) -> bool:
    device = parameters[0].device
    is_here = all(
        p.ds_tensor.device == device and p.ds_tensor.final_location is None and p.ds_status.name != "INFLIGHT"
        for p in parameters
    )
    needed = sum(p.ds_numel * p.itemsize for p in parameters if not (is_whole(p) or _has_one_shard(p)))
    fits = torch.tensor(int(is_here and needed <= max(room(device), 0)), device=device)
    torch.distributed.all_reduce(fits, torch.distributed.ReduceOp.MIN, parameters[0].ds_process_group)
    return bool(fits)
