"""The kinds of weight that a GEMM takes."""

from typing import NamedTuple

import torch

from ..quant import QuantizedTensor
from .kernels import Method


class TrainedWeight(NamedTuple):
    """Unquantized values, which are rounded to FP8 for each product."""

    values: torch.Tensor  # the parameter itself: a view would keep what ZeRO-3 has gathered
    transposed: bool = False  # whether they lie [experts, in, out]
    # Given an empty list, a forward pass leaves in it the FP8 copy that its backward pass takes out.
    kept: list[QuantizedTensor] | None = None

    @property
    def shape(self) -> torch.Size:
        return (self.values.mT if self.transposed else self.values).shape

    @property
    def device(self) -> torch.device:
        return self.values.device


class LowRank(NamedTuple):
    """Adds b @ a to each expert's weight, without forming that."""

    a: torch.Tensor  # [experts, rank, in]
    b: torch.Tensor  # [experts, out, rank]


AnyWeight = QuantizedTensor | TrainedWeight | torch.Tensor


class Projection(NamedTuple):
    """One of the two weights of a layer of experts, [experts, out, in], and how to multiply by it."""

    weight: AnyWeight
    bias: torch.Tensor | None = None
    method: Method = Method()
    adapter: LowRank | None = None

    @property
    def can_be_fused(self) -> bool:
        return isinstance(self.weight, QuantizedTensor) and self.adapter is None
