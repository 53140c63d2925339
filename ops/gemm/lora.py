"""LoRA on the weights of experts. Its kernels are in csrc/gemm/lora."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from ...op_builder.all_ops import LoraBuilder
from ..runtime import DTYPE_CODES, address, aligned, error_flags, integers, is_traced, launch, typed
from .dense import DenseWeight
from .inputs import Input
from .kernels import input_gradient
from .packed import PackedWeight
from .weight import Weight

MAX_FUSED_RANK = 64
RANK_MULTIPLE = 8  # of our kernels' inner products, and what PyTorch's grouped matmul needs

Stored = tuple[tuple[int, ...], torch.dtype]  # a factor's strides and dtype


class LowRank(NamedTuple):
    """LoRA's factors, in any dtype and with their axes in any order in memory.

    They are views: checkpointing compares the shapes of what is saved, and ZeRO-3 changes a parameter's.
    """

    a: torch.Tensor  # [experts, rank, K]
    b: torch.Tensor  # [experts, rank, N]


@dataclass
class LoraWeight(Weight):
    """Any weight of experts, plus `scaling * b.mT @ a` for each, which is never formed."""

    base: Weight
    adapter: LowRank
    scaling: float = 1.0

    @property
    def shape(self) -> torch.Size:
        return self.base.shape

    def gemm(self, x: Input, group_sizes: torch.Tensor | None) -> torch.Tensor:
        assert isinstance(x, torch.Tensor)
        a, b = self.adapter
        if isinstance(self.base, PackedWeight) and _fits_the_kernels(x, a, b):
            y: torch.Tensor = _FusedLora.apply(aligned(x), a, b, group_sizes, self.base, self.scaling)
            return y
        # The reference, which takes any base, and which the compiler can trace.
        a, b = _dense(a * self.scaling, x.dtype), _dense(b, x.dtype)
        if padding := -a.shape[1] % RANK_MULTIPLE:
            a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, 0, 0, padding))
        inner = DenseWeight(a).gemm(x, group_sizes)
        return self.base.gemm(x, group_sizes) + DenseWeight(b.mT).gemm(inner, group_sizes)


def _dense(factor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Casts and reorders in one pass, so that neither the GEMM nor its gradient has to."""
    return factor.to(dtype, copy=not factor.is_contiguous(), memory_format=torch.contiguous_format)


def _fits_the_kernels(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> bool:
    if not x.is_cuda or is_traced(x) or x.dtype == torch.float32 or torch.float64 in (a.dtype, b.dtype):
        return False
    (m, k), (_, rank, n) = x.shape, b.shape
    return m * n * k > 0 and rank <= MAX_FUSED_RANK and n % 8 == k % 8 == 0


class _FusedLora(torch.autograd.Function):
    """The base GEMM and the adapter as one step, since the host's time for each call bounds training.

    For the same reason, the kernels apply the scaling, and write each gradient as its factor is stored.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        a: torch.Tensor,
        b: torch.Tensor,
        sizes: torch.Tensor,
        base: PackedWeight,
        scaling: float,
    ) -> torch.Tensor:
        ctx.q, ctx.scaling, ctx.stored = base.q, scaling, ((a.stride(), a.dtype), (b.stride(), b.dtype))
        a, b = aligned(_dense(a, x.dtype)), aligned(_dense(b, x.dtype))
        y = aligned(base.gemm(x, sizes))
        inner = _update(x, a, b, scaling, sizes, y)
        ctx.save_for_backward(x, a, b, inner, sizes)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, a, b, inner, sizes), (for_x, for_a, for_b, *_) = ctx.saved_tensors, ctx.needs_input_grad
        gradient = aligned(gradient)
        grad_x = aligned(input_gradient(gradient, ctx.q, sizes)) if for_x else None
        grad_inner = _update(gradient, b, a, ctx.scaling, sizes, grad_x)
        grad_a = _factor_gradient(a, ctx.stored[0], grad_inner, x, sizes) if for_a else None
        grad_b = _factor_gradient(b, ctx.stored[1], inner, gradient, sizes) if for_b else None
        return grad_x, grad_a, grad_b, None, None, None


def _update(
    x: torch.Tensor,
    first: torch.Tensor,
    second: torch.Tensor,
    scaling: float,
    sizes: torch.Tensor,
    y: torch.Tensor | None,
) -> torch.Tensor:
    """Returns `scaling * x @ first.mT`, and adds that times `second` to `y`."""
    (m, k), rank = x.shape, first.shape[1]
    inner, n = x.new_empty(m, rank + -rank % RANK_MULTIPLE), 0 if y is None else y.shape[1]
    tensors = map(address, (x, first, second, inner, y))
    launch(LoraBuilder, "update", x.device, _shape(first, sizes, m), *tensors, k, n, scaling)
    return inner


def _factor_gradient(
    factor: torch.Tensor, stored: Stored, inner: torch.Tensor, wide: torch.Tensor, sizes: torch.Tensor
) -> torch.Tensor:
    (strides, dtype), (m, width) = stored, wide.shape
    gradient = factor.new_empty_strided(factor.shape, strides, dtype=dtype)
    tensors = address(inner), address(wide), *typed(gradient), *strides
    launch(LoraBuilder, "gradient", wide.device, _shape(factor, sizes, m), *tensors, width)
    return gradient


def _shape(factor: torch.Tensor, sizes: torch.Tensor, m: int) -> tuple[int, ...]:
    """LoraShape in lora.h."""
    groups, rank, _ = factor.shape
    return DTYPE_CODES[factor.dtype], *integers(sizes), groups, m, rank, error_flags().address
