"""What the choice of a GEMM kernel depends on, and what a kernel is given."""

from typing import NamedTuple

import torch

from ...quant import BLOCK, GroupSize, QuantizedTensor
from ..activations import GatedActivation

MAX_ROWS = 2**30
ACTIVATIONS = ("auto", "fp8", "unquantized")


class Method(NamedTuple):
    """What a caller asks of a product."""

    activations: str = "auto"
    kernel: str = "auto"
    fast_accum: bool = True


class Problem(NamedTuple):
    format: str
    group_size: GroupSize
    shape: tuple[int, ...]  # of the weight: [out, in] or [experts, out, in]
    dtype: torch.dtype  # of the output
    device: torch.device
    activations: str
    fast_accum: bool = True

    @classmethod
    def of(cls, weight: QuantizedTensor, dtype: torch.dtype, method: Method) -> "Problem":
        stored = weight.format, weight.group_size, weight.shape
        return cls(*stored, dtype, weight.device, method.activations, method.fast_accum)

    @property
    def groups(self) -> int:
        return max(self.shape[0], 1) if len(self.shape) == 3 else 1


class Operands(NamedTuple):
    """Checked, and not empty. A quantized `x` is FP8 with a scale per row or per 128 values."""

    x: torch.Tensor | QuantizedTensor  # [rows, in]
    weight: QuantizedTensor
    group_sizes: torch.Tensor | None  # None for a Linear layer
    bias: torch.Tensor | None  # [out] or [experts, out], in `dtype`
    dtype: torch.dtype
    out: torch.Tensor | None = None  # a kernel may write here, or return another tensor
    gate: GatedActivation | None = None

    @property
    def groups(self) -> int:
        return self.weight.shape[0] if len(self.weight.shape) == 3 else 1


def activation_group_size(format: str, group_size: GroupSize) -> GroupSize:
    """FP8 activations have a scale per row, or per 128 values beside FP8 weights in blocks."""
    return BLOCK[1] if format == "fp8_e4m3" and group_size == BLOCK else "row"


def has_row_scales(group_size: GroupSize, columns: int) -> bool:
    return group_size == "row" or (isinstance(group_size, int) and group_size >= columns)
