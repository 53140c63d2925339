"""Grouped GEMMs by unquantized weights: an expert weight left beside a quantized one, and LoRA's factors."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from ..runtime import aligned, is_traced, register_op
from .groups import group_ends, grouped_mm, loop_mm, unsupported_by_grouped_mm, zero_trailing_rows
from .inputs import Input
from .weight import Weight

RANK_MULTIPLE = 8  # that PyTorch's grouped matmul needs


@dataclass
class DenseWeight(Weight):
    values: torch.Tensor  # [experts, N, K]

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def gemm(self, x: Input, group_sizes: torch.Tensor | None) -> torch.Tensor:
        # A view, since checkpointing compares the shapes of what is saved, and ZeRO-3 changes a parameter's.
        return _dense_gemm(x, self.values.view_as(self.values), group_sizes)


class LowRank(NamedTuple):
    a: torch.Tensor  # [experts, rank, K]
    b: torch.Tensor  # [experts, N, rank]


@dataclass
class LoraWeight(Weight):
    """Any weight of experts, plus `b @ a` for each, which is never formed."""

    base: Weight
    adapter: LowRank

    @property
    def shape(self) -> torch.Size:
        return self.base.shape

    def gemm(self, x: Input, group_sizes: torch.Tensor | None) -> torch.Tensor:
        assert isinstance(x, torch.Tensor)
        y, (a, b) = self.base.gemm(x, group_sizes), (factor.to(x.dtype) for factor in self.adapter)
        if padding := -a.shape[1] % RANK_MULTIPLE:
            a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
        if is_traced(x) or not (_stays_on_the_device(x, a.shape) and _stays_on_the_device(x, b.shape)):
            return y + DenseWeight(b).gemm(DenseWeight(a).gemm(x, group_sizes), group_sizes)
        return y.add(_LowRankGemm.apply(aligned(x), aligned(a), aligned(b), group_sizes))


def _stays_on_the_device(x: torch.Tensor, shape: torch.Size) -> bool:
    return x.is_cuda and len(x) > 0 and unsupported_by_grouped_mm(shape, x.dtype) is None


def _save(ctx: Any, x: torch.Tensor, weight: torch.Tensor, group_sizes: torch.Tensor) -> None:
    for_x, for_weight, *_ = ctx.needs_input_grad
    ctx.save_for_backward(x if for_weight else None, weight if for_x else None, group_sizes)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    x, weight, sizes = ctx.saved_tensors
    grad_x = None if weight is None else _dense_gemm(gradient, weight.mT, sizes)
    return grad_x, None if x is None else _weight_gradient(gradient, x, sizes)


@register_op("dense_gemm", lambda x, weight, _: x.new_empty(x.shape[0], weight.shape[1]), _save, _backward)
def _dense_gemm(x: torch.Tensor, weight: torch.Tensor, group_sizes: torch.Tensor) -> torch.Tensor:
    if _stays_on_the_device(x, weight.shape):
        weight = aligned(weight.mT).mT if weight.mT.is_contiguous() else aligned(weight)
        return grouped_mm(x, weight, group_ends(group_sizes, len(x)))
    return loop_mm(x, weight.__getitem__, group_sizes, weight.shape[1])


@register_op("weight_gradient", lambda y, x, sizes: x.new_empty(sizes.shape[0], y.shape[1], x.shape[1]))
def _weight_gradient(gradient: torch.Tensor, x: torch.Tensor, group_sizes: torch.Tensor) -> torch.Tensor:
    ends = group_ends(group_sizes, len(x))
    if _stays_on_the_device(x, torch.Size((len(ends), gradient.shape[1], x.shape[1]))):
        return F.grouped_mm(aligned(gradient).T, aligned(x), offs=ends).masked_fill(_idle(group_sizes), 0)
    return torch.stack([gradient[start:end].T @ x[start:end] for start, end in pairwise([0, *ends.tolist()])])


def _idle(group_sizes: torch.Tensor) -> torch.Tensor:
    """[experts, 1, 1]: those without rows, whose gradients PyTorch may not write."""
    return (group_sizes == 0).view(-1, 1, 1)


class _LowRankGemm(torch.autograd.Function):
    """Two GEMMs as one step. A training step with adapters is bound by the host's time for each call."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, sizes: torch.Tensor
    ) -> torch.Tensor:
        ends = group_ends(sizes, x.shape[0])
        inner = F.grouped_mm(x, a.mT, offs=ends)
        ctx.save_for_backward(x, a.view_as(a), b.view_as(b), inner)  # views, as in DenseWeight
        ctx.sizes, ctx.ends = sizes, ends
        return zero_trailing_rows(F.grouped_mm(inner, b.mT, offs=ends), ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, a, b, inner), (for_x, for_a, for_b, _) = ctx.saved_tensors, ctx.needs_input_grad
        gradient = aligned(gradient)
        multiply, idle = partial(F.grouped_mm, offs=ctx.ends), _idle(ctx.sizes)
        grad_inner = multiply(gradient, b)
        return (
            zero_trailing_rows(multiply(grad_inner, a), ctx.ends) if for_x else None,
            multiply(grad_inner.T, x).masked_fill_(idle, 0) if for_a else None,
            multiply(gradient.T, inner).masked_fill_(idle, 0) if for_b else None,
            None,
        )
