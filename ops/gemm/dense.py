"""Grouped GEMMs by unquantized weights: an expert weight left beside a quantized one, and LoRA's factors."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F

from ..runtime import aligned, register_op
from .groups import group_ends, grouped_mm, loop_mm, unsupported_by_grouped_mm
from .inputs import Input
from .weight import Weight


@dataclass
class DenseWeight(Weight):
    values: torch.Tensor  # [experts, N, K]

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def gemm(self, x: Input, group_sizes: torch.Tensor | None) -> torch.Tensor:
        # A view, since checkpointing compares the shapes of what is saved, and ZeRO-3 changes a parameter's.
        return _dense_gemm(x, self.values.view_as(self.values), group_sizes)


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
        idle = (group_sizes == 0).view(-1, 1, 1)  # whose gradients PyTorch may not write
        return F.grouped_mm(aligned(gradient).T, aligned(x), offs=ends).masked_fill(idle, 0)
    return torch.stack([gradient[start:end].T @ x[start:end] for start, end in pairwise([0, *ends.tolist()])])
