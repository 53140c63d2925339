"""Moving tokens to their experts and back: sort, dispatch and combine, each as a kernel and as its reference.

A slot is one of a token's choices of expert. Sorted by expert, stably, each slot becomes a row.
"""

from dataclasses import replace
from typing import Any

import torch

from ...op_builder.all_ops import RoutingBuilder
from .. import runtime
from ..gemm import Input
from ..runtime import DTYPE_CODES, address, aligned, integers, is_traced, launch, register_op, typed

Routes = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def _empty_routes(ids: torch.Tensor, experts: int) -> Any:
    return tuple(ids.new_empty(shape, dtype=torch.int32) for shape in (experts, ids.numel(), ids.shape))


@register_op("sort_by_expert", _empty_routes)
def sort_by_expert(ids: torch.Tensor, experts: int) -> Routes:
    """The group sizes [experts], the token of each row, and the row of each slot [tokens, top_k].

    The slots of other ranks' experts come last, and their row is given as -1.
    """
    if ids.is_cuda:
        ids = ids.contiguous()
        routes: Routes = _empty_routes(ids, experts)
        arguments = *integers(ids), ids.numel(), ids.shape[1], experts, *map(address, routes)
        launch(RoutingBuilder, "sort_by_expert", ids.device, *arguments, runtime.error_flags().address)
        return routes
    if (ids < 0).any():
        raise runtime.DeviceError.NEGATIVE_EXPERT_ID.error()
    buckets = ids.flatten().clamp(max=experts)
    order = buckets.argsort(stable=True)
    row_of_slot = order.argsort().masked_fill(buckets == experts, -1).view(ids.shape)
    group_sizes = buckets.bincount(minlength=experts)[:experts]
    return group_sizes.int(), (order // ids.shape[1]).int(), row_of_slot.int()


def dispatch(x: Input, row_of_slot: torch.Tensor) -> Input:
    """Copies each token of `x`, or each slot, to the rows of its slots. The other rows hold anything."""
    rows = row_of_slot if x.shape[0] == row_of_slot.shape[0] else row_of_slot.view(-1, 1)
    if isinstance(x, torch.Tensor):
        return _permute_op(x, rows)
    codes, scales = _permute(x.codes, rows, x.scales)
    return replace(x, codes=codes, scales=scales, shape=torch.Size((len(codes), x.shape[1])))


def _permute(
    x: torch.Tensor, row_of_slot: torch.Tensor, scales: torch.Tensor | None
) -> tuple[torch.Tensor, Any]:
    x, rows = x.contiguous(), _empty_rows(x, row_of_slot)
    row_scales = None if scales is None else _empty_rows(scales, row_of_slot)
    if rows.is_cuda and rows.numel():
        sizes = *row_of_slot.shape, x.shape[1] * x.itemsize, 0 if scales is None else scales.shape[1]
        tensors = map(address, (x, scales, rows, row_scales, row_of_slot))
        launch(RoutingBuilder, "permute", x.device, *tensors, *sizes)
    else:
        token, choice = (row_of_slot >= 0).nonzero(as_tuple=True)
        rows[row_of_slot[token, choice]] = x[token]
        if scales is not None and row_scales is not None:
            row_scales[row_of_slot[token, choice]] = scales[token]
    return rows, row_scales


def _permute_backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor]:
    """Unlike index_select's gradient, this adds in fp32, and in the same order every time."""
    (row_of_slot,) = ctx.saved_tensors
    return (combine(gradient, row_of_slot, gradient.new_ones(row_of_slot.shape)),)


def _empty_rows(x: torch.Tensor, row_of_slot: torch.Tensor) -> torch.Tensor:
    return x.new_empty(row_of_slot.numel(), x.shape[1])


@register_op("permute", _empty_rows, lambda ctx, x, rows: ctx.save_for_backward(rows), _permute_backward)
def _permute_op(x: torch.Tensor, row_of_slot: torch.Tensor) -> torch.Tensor:
    return _permute(x, row_of_slot, None)[0]


def combine_gradients(
    gradient: torch.Tensor, rows: torch.Tensor, row_of_slot: torch.Tensor, weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients of `combine`'s rows and weights, from that of its result."""
    fits_kernel = rows.is_cuda and rows.numel() and rows.shape[1] % 8 == 0
    if fits_kernel and not (is_traced(rows) or torch.is_grad_enabled()):
        tensors = aligned(gradient), aligned(rows), row_of_slot, weights.contiguous()
        results = rows.new_zeros(rows.shape), weights.new_empty(weights.shape)
        sizes = DTYPE_CODES[rows.dtype], DTYPE_CODES[weights.dtype], *weights.shape, rows.shape[1]
        launch(RoutingBuilder, "combine_gradients", rows.device, *map(address, tensors + results), *sizes)
        return results
    foreign, grad_slots = row_of_slot < 0, gradient[:, None].float()
    grad_weights = (rows[row_of_slot] * grad_slots).sum(-1).masked_fill(foreign, 0)
    grad_rows = rows.new_zeros(rows.shape[0] + 1, rows.shape[1])  # foreign slots all land in the spare row
    grad_rows[row_of_slot] = (weights[..., None] * grad_slots).to(rows.dtype)
    return grad_rows[:-1], grad_weights.to(weights.dtype)


def _combine_backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    grad_rows, grad_weights = combine_gradients(gradient, *ctx.saved_tensors)
    return grad_rows, None, grad_weights


def _empty_tokens(rows: torch.Tensor, row_of_slot: torch.Tensor, *_: Any) -> torch.Tensor:
    return rows.new_empty(row_of_slot.shape[0], rows.shape[1])


@register_op("combine", _empty_tokens, lambda ctx, *inputs: ctx.save_for_backward(*inputs), _combine_backward)
def combine(rows: torch.Tensor, row_of_slot: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Each token's rows, summed in fp32 under its routing weights."""
    if not rows.is_cuda or rows.numel() == 0:
        foreign = row_of_slot < 0
        chosen = rows[row_of_slot].float().masked_fill(foreign[..., None], 0)
        return (chosen * weights.masked_fill(foreign, 0)[..., None]).sum(1).to(rows.dtype)
    rows, weights, out = rows.contiguous(), weights.contiguous(), _empty_tokens(rows, row_of_slot)
    arguments = rows.data_ptr(), *typed(out), *integers(row_of_slot), 0, *typed(weights)
    launch(RoutingBuilder, "combine", rows.device, *arguments, *weights.shape, rows.shape[1], 0, 1)
    return out
