"""What the choice of a GEMM kernel depends on, and what a kernel is given."""

from typing import NamedTuple

import torch

from .grouping import GroupSize
from .tensor import QuantizedTensor

MAX_ROWS = 2**30
ACTIVATIONS = ("auto", "fp8", "unquantized")


class Problem(NamedTuple):
    format: str
    group_size: GroupSize
    shape: tuple[int, ...]  # of the weight: [out, in] or [experts, out, in]
    dtype: torch.dtype  # of the output
    device: torch.device
    activations: str

    @property
    def groups(self) -> int:
        return max(self.shape[0], 1) if len(self.shape) == 3 else 1


class Operands(NamedTuple):
    """Checked, and not empty. A quantized `x` is FP8 with a scale per row."""

    x: torch.Tensor | QuantizedTensor  # [rows, in]
    weight: QuantizedTensor
    group_sizes: torch.Tensor | None  # None for a Linear layer
    bias: torch.Tensor | None  # [out], for a Linear layer
    dtype: torch.dtype
    out: torch.Tensor | None = None  # a kernel may write here, or return another tensor

    @property
    def groups(self) -> int:
        return 1 if self.group_sizes is None else self.weight.shape[0]


def has_row_scales(group_size: GroupSize, columns: int) -> bool:
    return group_size == "row" or (isinstance(group_size, int) and group_size >= columns)
