"""The device error flags, for bad data that only a kernel can see.

A kernel that meets such data skips the bad item and sets a flag in pinned host memory. Reading that costs no
synchronisation, so every later op looks.
"""

import ctypes
from enum import Enum
from functools import cache

import torch

from .capture import synchronize


class DeviceError(Enum):
    """The errors that a kernel can flag, in the order of DeviceError in csrc/common/types.h."""

    NEGATIVE_GROUP_SIZE = ValueError, "group_sizes holds a negative size"
    GROUPS_EXCEED_ROWS = ValueError, "group_sizes sum to more than the rows of x; pass sizes, not offsets"
    INDEX_OUT_OF_RANGE = IndexError, "an index is out of range for the first axis of the quantized tensor"
    NEGATIVE_EXPERT_ID = (
        IndexError,
        "expert_ids holds a negative id; use an id past the last expert to skip a slot",
    )
    LENGTH_OUTSIDE_CACHE = (
        ValueError,
        "the KV cache is full, or a length is negative; give each sequence room for all its tokens. "
        "Of packed sequences, cu_seqlens must rise within the tokens given, and rows lie in the table",
    )
    PAGE_OUTSIDE_POOL = IndexError, "the block table names a page outside the pool; fill it in before use"

    def error(self, suffix: str = "") -> Exception:
        kind: type[Exception] = self.value[0]
        return kind(self.value[1] + suffix)


class _Flags:
    def __init__(self) -> None:
        self._memory = torch.zeros(len(DeviceError), dtype=torch.int32, device="cpu", pin_memory=True)
        self.address = self._memory.data_ptr()
        self.devices: set[int] = set()  # on which a kernel has run
        self._words = (ctypes.c_int32 * len(DeviceError)).from_address(self.address)

    def raise_if_set(self) -> None:
        if any(self._words):
            found = next(error for error, word in zip(DeviceError, self._words, strict=True) if word)
            ctypes.memset(self.address, 0, ctypes.sizeof(self._words))
            raise found.error(" (found on the GPU by an earlier call, whose result is incomplete)")


@cache
def error_flags() -> _Flags:
    return _Flags()


def check_errors() -> None:
    """Waits for the GPU, then raises if a kernel has met a bad size, length or index since the last check."""
    if torch.cuda.is_initialized():
        for device in tuple(error_flags().devices):  # another thread may add one
            synchronize(device)
        error_flags().raise_if_set()
