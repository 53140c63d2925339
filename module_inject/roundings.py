"""Keeps a trained weight's FP8 roundings from one optimizer step to the next, where that is safe.

DeepSpeed writes weights through flat buffers, which leaves no mark on a parameter. But each of its paths ends
in the step of a torch optimizer, so every such step in the process drops every rounding.
"""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..ops.gemm import TrainedWeight
from ..ops.quant import QuantizedTensor
from .sharding import is_sharded

TRIAL_STEPS = 2  # only the second holds both the optimizer's state and the activations
USABLE_SHARE = 0.8  # of the GPU's memory; later batches may be larger


@dataclass
class _Record:
    steps: int = 0  # that have followed a use of the weight
    has_room: bool = False
    stamp: tuple[int, int] | None = None  # the weight's address and version, if used since the last step
    kept: list[QuantizedTensor] = field(default_factory=list)

    def drop(self) -> None:
        self.kept.clear()
        self.kept = []  # a pending backward pass may fill the old list again


_records = WeakIdKeyDictionary()  # by parameter, so that a copy of a model starts afresh


@torch.compiler.disable  # type: ignore[untyped-decorator]
def trained_weight(values: torch.Tensor, transposed: bool, training: bool) -> TrainedWeight:
    is_optimized = isinstance(values, nn.Parameter) and values.requires_grad and not is_sharded(values)
    if not (training and is_optimized) or (values.is_cuda and torch.cuda.is_current_stream_capturing()):
        drop_roundings([values])
        return TrainedWeight(values, transposed)
    _watch_optimizers()
    record, stamp = _records.setdefault(values, _Record()), (values.data_ptr(), values._version)
    if stamp != record.stamp:
        record.drop()
        record.stamp = stamp
    return TrainedWeight(values, transposed, record.kept if record.has_room else None)


def drop_roundings(weights: Iterable[torch.Tensor]) -> None:
    for weight in weights:
        if weight in _records:
            _records[weight].drop()


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_end_step)  # which frees the memory for the step
    register_optimizer_step_post_hook(_end_step)  # for a step that runs the model itself


def _end_step(*_: object) -> None:
    ready = []
    for weight, record in _records.items():
        if record.stamp is not None:
            record.drop()
            record.stamp, record.steps = None, record.steps + 1
            if record.steps == TRIAL_STEPS:
                ready.append((weight, record))
    room = {device: _room(device) for device in {weight.device for weight, _ in ready}}
    for weight, record in ready:
        record.has_room = 2 * weight.numel() <= room[weight.device]
        room[weight.device] -= 2 * weight.numel() * record.has_room
    if without := sum(not record.has_room for _, record in ready):
        problem = f"there is no room to keep {without} of {len(ready)} weights in FP8 between steps"
        warnings.warn(f"narrowcast: {problem}, so every pass rounds them again", stacklevel=1)


def _room(device: torch.device) -> float:
    """In bytes, beyond the peak so far."""
    if device.type != "cuda":
        return float("inf")
    (free, total), reserved = torch.cuda.mem_get_info(device), torch.cuda.memory_reserved(device)
    allowed = min(free + reserved, total * torch.cuda.get_per_process_memory_fraction(device))
    # What is reserved still tells of the peak after someone has reset the statistics.
    peak = max(torch.cuda.max_memory_allocated(device), reserved)
    return USABLE_SHARE * allowed - peak
