"""Calls a compiled op on a tensor's device and that device's current stream."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import ModuleType
from typing import Any

import torch

from ...op_builder.builder import CUDAOpBuilder
from .checks import FLOAT_DTYPES
from .errors import error_flags

DTYPE_CODES = {dtype: code for code, dtype in enumerate(FLOAT_DTYPES)}
ABSENT_HOPPER, ABSENT_OTHER = 127, 126  # device indexes that no GPU has

load: Callable[[Any], ModuleType] = cache(lambda builder: builder().load())  # takes a builder's class


def load_together(builders: Iterable[type[CUDAOpBuilder]]) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(load, set(builders)))


def launch(builder: type[CUDAOpBuilder], function: str, device: torch.device, *arguments: object) -> None:
    launch_all(device, (builder, function, arguments))


def launch_all(device: torch.device, *calls: tuple[type[CUDAOpBuilder], str, tuple[object, ...]]) -> None:
    """Calls compiled ops in turn, each with the current stream as its last argument."""
    errors = error_flags()
    errors.raise_if_set()
    errors.devices.add(device.index)
    # The public device() and current_stream() build objects, each of which takes as long as the launch.
    previous = torch.cuda._exchange_device(device.index)
    try:
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        for builder, function, arguments in calls:
            getattr(load(builder), function)(*arguments, stream)
    finally:
        torch.cuda._maybe_exchange_device(previous)


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def typed(tensor: torch.Tensor) -> tuple[int, int]:
    """The address of a float tensor, and its DType in csrc/common/types.h."""
    return tensor.data_ptr(), DTYPE_CODES[tensor.dtype]


def integers(tensor: torch.Tensor | None) -> tuple[int, bool]:
    """The fields of Integers in csrc/common/types.h, for a contiguous tensor."""
    return address(tensor), tensor is not None and tensor.dtype == torch.int64


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous, and starting on a multiple of 16 bytes."""
    fits = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if fits else tensor.clone(memory_format=torch.contiguous_format)


def rows_aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The same for each row alone, so that they may lie apart."""
    *outer, inner = tensor.stride()
    fits = inner == 1 and (tensor.data_ptr() | math.gcd(*outer) * tensor.itemsize) % 16 == 0
    return tensor if fits else tensor.clone(memory_format=torch.contiguous_format)


@cache
def multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def absent_gpu(hopper: bool) -> torch.device:
    """A device for which kernels can be chosen on any machine. Nothing can run on it."""
    return torch.device("cuda", ABSENT_HOPPER if hopper else ABSENT_OTHER)


def is_hopper(device: torch.device) -> bool:
    if device.index in (ABSENT_HOPPER, ABSENT_OTHER):
        return device.index == ABSENT_HOPPER
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
