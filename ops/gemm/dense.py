"""Grouped GEMMs by unquantized weights: adapters, and an expert weight left beside a quantized one."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from ..runtime import aligned, is_traced, needs_gradient
from .groups import group_ends, zero_trailing_rows
from .kernels import grouped_mm, loop_mm, unsupported_by_grouped_mm
from .weight import LowRank

RANK_MULTIPLE = 8  # that PyTorch's grouped matmul needs


def low_rank_matmul(x: torch.Tensor, adapter: LowRank, group_sizes: torch.Tensor) -> torch.Tensor:
    a, b = (factor.to(x.dtype) for factor in adapter)
    if padding := -a.shape[1] % RANK_MULTIPLE:
        a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
    if not is_traced(x) and _stays_on_the_device(x, a.shape) and _stays_on_the_device(x, b.shape):
        y: torch.Tensor = _LowRankMatmul.apply(aligned(x), aligned(a), aligned(b), group_sizes)
        return y
    return dense_grouped_gemm(dense_grouped_gemm(x, a, group_sizes), b, group_sizes)


def dense_grouped_gemm(x: torch.Tensor, weight: torch.Tensor, group_sizes: torch.Tensor) -> torch.Tensor:
    """`weight` is [experts, out, in]."""
    if not needs_gradient(x, weight):
        run: Any = _op if is_traced(x) else _multiply
    else:
        # A view, since checkpointing compares the shapes of what is saved, and ZeRO-3 changes a parameter's.
        run, weight = _Matmul.apply, weight.view_as(weight)
    y: torch.Tensor = run(x, weight, group_sizes)
    return y


def _stays_on_the_device(x: torch.Tensor, shape: torch.Size) -> bool:
    return x.is_cuda and len(x) > 0 and unsupported_by_grouped_mm(shape, x.dtype) is None


def _multiply(x: torch.Tensor, weight: torch.Tensor, group_sizes: torch.Tensor) -> torch.Tensor:
    if _stays_on_the_device(x, weight.shape):
        weight = aligned(weight.mT).mT if weight.mT.is_contiguous() else aligned(weight)
        return grouped_mm(x, weight, group_ends(group_sizes, len(x)))
    return loop_mm(x, weight.__getitem__, group_sizes, weight.shape[1])


def _weight_gradient(gradient: torch.Tensor, x: torch.Tensor, group_sizes: torch.Tensor) -> torch.Tensor:
    ends = group_ends(group_sizes, len(x))
    if _stays_on_the_device(x, torch.Size((len(ends), gradient.shape[1], x.shape[1]))):
        products = F.grouped_mm(aligned(gradient).T, aligned(x), offs=ends)
        return products.masked_fill(_idle(group_sizes), 0)
    return torch.stack([gradient[start:end].T @ x[start:end] for start, end in pairwise([0, *ends.tolist()])])


def _idle(group_sizes: torch.Tensor) -> torch.Tensor:
    """[experts, 1, 1]: those without rows, whose gradients PyTorch may not write."""
    return (group_sizes == 0).view(-1, 1, 1)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, group_sizes: torch.Tensor) -> torch.Tensor:
        for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None, group_sizes)
        return _multiply(x, weight, group_sizes)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, sizes = ctx.saved_tensors
        of_x = None if weight is None else dense_grouped_gemm(gradient, weight.mT, sizes)
        return of_x, None if x is None else _weight_gradient(gradient, x, sizes), None


class _LowRankMatmul(torch.autograd.Function):
    """Two products as one step. A training step with adapters is bound by the host's time for each call."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, sizes: torch.Tensor
    ) -> torch.Tensor:
        ends = group_ends(sizes, x.shape[0])
        inner = F.grouped_mm(x, a.mT, offs=ends)
        # Views, as in dense_grouped_gemm.
        ctx.save_for_backward(x, a.view_as(a), b.view_as(b), inner)
        ctx.sizes, ctx.ends = sizes, ends
        return zero_trailing_rows(F.grouped_mm(inner, b.mT, offs=ends), ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, a, b, inner), (for_x, for_a, for_b, _), gradient = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
            aligned(gradient),
        )
        multiply, idle = partial(F.grouped_mm, offs=ctx.ends), _idle(ctx.sizes)
        of_inner = multiply(gradient, b)
        return (
            zero_trailing_rows(multiply(of_inner, a), ctx.ends) if for_x else None,
            multiply(of_inner.T, x).masked_fill_(idle, 0) if for_a else None,
            multiply(gradient.T, inner).masked_fill_(idle, 0) if for_b else None,
            None,
        )


_op = torch.library.custom_op("narrowcast::dense_grouped_gemm", _multiply, mutates_args=())
_op.register_fake(lambda x, weight, group_sizes: x.new_empty(x.shape[0], weight.shape[1]))
