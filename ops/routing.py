"""The steps around an expert layer's GEMMs, each as a kernel and as its reference."""

from typing import Any, NamedTuple

import torch

from ..op_builder.all_ops import RoutingBuilder
from . import faults
from .launch import DTYPE_CODES, integers, launch


class Routes(NamedTuple):
    """A slot is one of a token's choices of expert. Sorted by expert, stably, each slot becomes a row."""

    group_sizes: torch.Tensor  # [experts]
    token_of_row: torch.Tensor  # [slots]; the slots of other ranks' experts come last
    row_of_slot: torch.Tensor  # [tokens, top_k]; -1 for another rank's expert


def group_ends(group_sizes: torch.Tensor, rows: int) -> torch.Tensor:
    """The checked row at which each group ends, as int32."""
    if group_sizes.is_cuda:
        ends = torch.empty_like(group_sizes, dtype=torch.int32)
        arguments = (*integers(group_sizes), len(ends), rows, ends.data_ptr(), faults.flags().address)
        launch(RoutingBuilder, "group_ends", ends.device, *arguments)
        return ends
    sizes = group_sizes.tolist()
    if any(size < 0 for size in sizes):
        raise faults.NEGATIVE_GROUP_SIZE.error()
    if sum(sizes) > rows:
        raise faults.GROUPS_EXCEED_ROWS.error()
    return group_sizes.cumsum(0, dtype=torch.int32)


def sort_by_expert(expert_ids: torch.Tensor, experts: int) -> Routes:
    slots, top_k = expert_ids.numel(), expert_ids.shape[1]
    if expert_ids.is_cuda:
        ids = expert_ids.contiguous()
        routes = Routes(
            *(ids.new_empty(shape, dtype=torch.int32) for shape in ((experts,), (slots,), ids.shape))
        )
        arguments = (*integers(ids), slots, top_k, experts, *(part.data_ptr() for part in routes))
        launch(RoutingBuilder, "sort_by_expert", ids.device, *arguments, faults.flags().address)
        return routes
    if (expert_ids < 0).any():
        raise faults.NEGATIVE_EXPERT_ID.error()
    buckets = expert_ids.flatten().clamp(max=experts)
    order = buckets.argsort(stable=True)
    row_of_slot = order.argsort().masked_fill(buckets == experts, -1).view(expert_ids.shape)
    return Routes(
        buckets.bincount(minlength=experts)[:experts].int(), (order // top_k).int(), row_of_slot.int()
    )


def combine(rows: torch.Tensor, row_of_slot: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Each token's rows, summed in fp32 under its routing weights."""
    if not rows.is_cuda or rows.numel() == 0:
        return _combine_reference(rows, row_of_slot, weights)
    if torch.is_grad_enabled() and (rows.requires_grad or weights.requires_grad):
        combined: torch.Tensor = _Combine.apply(rows, row_of_slot, weights)
        return combined
    rows, weights = rows.contiguous(), weights.contiguous()
    out = rows.new_empty(len(weights), rows.shape[1])
    values = (rows.data_ptr(), out.data_ptr(), DTYPE_CODES[rows.dtype])
    routing = (row_of_slot.data_ptr(), weights.data_ptr(), DTYPE_CODES[weights.dtype])
    launch(RoutingBuilder, "combine", rows.device, *values, *routing, *weights.shape, rows.shape[1])
    return out


def _combine_reference(rows: torch.Tensor, row_of_slot: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    foreign = row_of_slot < 0
    weighted = (
        rows[row_of_slot].float().masked_fill(foreign[..., None], 0)
        * weights.masked_fill(foreign, 0)[..., None]
    )
    return weighted.sum(1).to(rows.dtype)


class _Combine(torch.autograd.Function):
    """The kernel forward, and the reference's gradients backward."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, row_of_slot: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(rows, row_of_slot, weights)
        return combine(rows, row_of_slot, weights)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, row_of_slot, weights = ctx.saved_tensors
        _, (of_rows, of_weights) = torch.autograd.functional.vjp(
            lambda rows, weights: _combine_reference(rows, row_of_slot, weights), (rows, weights), gradient
        )
        return of_rows, None, of_weights
