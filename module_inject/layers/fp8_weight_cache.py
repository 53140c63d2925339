"""Decides whether a forward pass keeps an FP8 copy of a trained weight for its own backward pass.

Quantizing for both passes at once reads the weight less often. No later forward pass uses the copy, since a
write through `.data` or DeepSpeed's flat buffers leaves no mark on a parameter.
"""

import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from ...ops.gemm import TrainedWeight
from ...ops.quant import QuantizedTensor
from ..sharding import is_sharded

TRIAL_STEPS = 2  # only the second holds both the optimizer's state and the activations
USABLE_SHARE = 0.8  # of the GPU's memory; later batches may be larger


class _Fp8Copy(list[QuantizedTensor]):
    """Unlike a list, it can be referred to weakly."""


@dataclass
class _Record:
    steps: int = 0  # that have followed a use of the weight
    is_used: bool = False  # since the last step
    has_room: bool = False  # for one copy
    kept: Callable[[], _Fp8Copy | None] = lambda: None  # what the last pass keeps, while its graph lives


_records = WeakIdKeyDictionary()  # by parameter, so that a copy of a model starts afresh


@torch.compiler.disable  # type: ignore[untyped-decorator]
def trained_weight(values: torch.Tensor, transposed: bool, training: bool) -> TrainedWeight:
    is_optimized = isinstance(values, nn.Parameter) and values.requires_grad and not is_sharded(values)
    if not (training and is_optimized and torch.is_grad_enabled()):
        return TrainedWeight(values, transposed)
    _watch_optimizers()
    record = _records.setdefault(values, _Record())
    record.is_used = True
    if not record.has_room or record.kept() or (values.is_cuda and torch.cuda.is_current_stream_capturing()):
        return TrainedWeight(values, transposed)
    record.kept = weakref.ref(kept := _Fp8Copy())
    return TrainedWeight(values, transposed, kept)


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_end_step)  # each of DeepSpeed's paths ends in a torch optimizer


def _end_step(*_: object) -> None:
    ready = []
    for weight, record in _records.items():
        if record.is_used:
            record.is_used, record.steps = False, record.steps + 1
            if record.steps == TRIAL_STEPS:
                ready.append((weight, record))
    room = {device: _room(device) for device in {weight.device for weight, _ in ready}}
    for weight, record in ready:
        record.has_room = weight.numel() <= room[weight.device]
        room[weight.device] -= weight.numel() * record.has_room
    if without := sum(not record.has_room for _, record in ready):
        problem = f"there is no room to keep {without} of {len(ready)} weights in FP8 for the backward pass"
        warnings.warn(f"narrowcast: {problem}, so it quantizes them again", stacklevel=1)


def _room(device: torch.device) -> float:
    """The bytes that may be used beyond the peak so far."""
    if device.type != "cuda":
        return float("inf")
    (free, total), reserved = torch.cuda.mem_get_info(device), torch.cuda.memory_reserved(device)
    allowed = min(free + reserved, total * torch.cuda.get_per_process_memory_fraction(device))
    # What is reserved still tells of the peak after someone has reset the statistics.
    peak = max(torch.cuda.max_memory_allocated(device), reserved)
    return USABLE_SHARE * allowed - peak
