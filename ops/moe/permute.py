"""The steps around an expert layer's GEMMs, each as a kernel and as its reference."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...op_builder.all_ops import RoutingBuilder
from .. import runtime
from ..quant import QuantizedTensor
from ..runtime import DTYPE_CODES, address, aligned, differentiable, integers, is_traced, launch


class Routes(NamedTuple):
    """A slot is one of a token's choices of expert. Sorted by expert, stably, each slot becomes a row."""

    group_sizes: torch.Tensor  # [experts]
    token_of_row: torch.Tensor  # [slots]; the slots of other ranks' experts come last
    row_of_slot: torch.Tensor  # [tokens, top_k]; -1 for another rank's expert


def sort_by_expert(expert_ids: torch.Tensor, experts: int) -> Routes:
    if is_traced(expert_ids):
        return Routes(*_sort_op(expert_ids, experts))
    slots, top_k = expert_ids.numel(), expert_ids.shape[1]
    if expert_ids.is_cuda:
        ids = expert_ids.contiguous()
        routes = _empty_routes(ids, experts)
        arguments = (*integers(ids), slots, top_k, experts, *(part.data_ptr() for part in routes))
        launch(RoutingBuilder, "sort_by_expert", ids.device, *arguments, runtime.error_flags().address)
        return routes
    if (expert_ids < 0).any():
        raise runtime.NEGATIVE_EXPERT_ID.error()
    buckets = expert_ids.flatten().clamp(max=experts)
    order = buckets.argsort(stable=True)
    row_of_slot = order.argsort().masked_fill(buckets == experts, -1).view(expert_ids.shape)
    return Routes(
        buckets.bincount(minlength=experts)[:experts].int(), (order // top_k).int(), row_of_slot.int()
    )


def _empty_routes(expert_ids: torch.Tensor, experts: int) -> Routes:
    shapes = (experts,), (expert_ids.numel(),), expert_ids.shape
    return Routes(*(expert_ids.new_empty(shape, dtype=torch.int32) for shape in shapes))


@torch.library.custom_op("narrowcast::sort_by_expert", mutates_args=())
def _sort_op(expert_ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return sort_by_expert(expert_ids, experts)


_sort_op.register_fake(_empty_routes)


def permute(x: torch.Tensor | QuantizedTensor, row_of_slot: torch.Tensor) -> torch.Tensor | QuantizedTensor:
    """Copies each token to the rows of its slots. The other rows hold anything."""
    values, scales = (x.contiguous(), None) if isinstance(x, torch.Tensor) else (x.codes, x.scales)
    rows = values.new_empty(row_of_slot.numel(), values.shape[1])
    row_scales = None if scales is None else scales.new_empty(len(rows), scales.shape[1])
    if rows.is_cuda and rows.numel():
        tensors = map(address, (values, scales, rows, row_scales, row_of_slot))
        sizes = (
            *row_of_slot.shape,
            values.shape[1] * values.itemsize,
            0 if scales is None else scales.shape[1],
        )
        launch(RoutingBuilder, "permute", rows.device, *tensors, *sizes)
    else:
        token, choice = (row_of_slot >= 0).nonzero(as_tuple=True)
        for target, source in ((rows, values), (row_scales, scales)):
            if target is not None and source is not None:
                target[row_of_slot[token, choice]] = source[token]
    return (
        rows
        if isinstance(x, torch.Tensor) or row_scales is None
        else replace(x, codes=rows, scales=row_scales, shape=rows.shape)
    )


def spread(x: torch.Tensor, routes: Routes) -> torch.Tensor:
    """`permute`, with a gradient."""
    if is_traced(x):
        return x.index_select(0, routes.token_of_row)
    rows: torch.Tensor = _Spreading.apply(x, routes)
    return rows


class _Spreading(torch.autograd.Function):
    """Unlike index_select's, its gradient adds in fp32, and in the same order every time."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, routes: Routes) -> Any:
        ctx.save_for_backward(routes.row_of_slot)
        return permute(x, routes.row_of_slot)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        (row_of_slot,) = ctx.saved_tensors
        return combine(gradient, row_of_slot, gradient.new_ones(row_of_slot.shape)), None


def combine(rows: torch.Tensor, row_of_slot: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Each token's rows, summed in fp32 under its routing weights."""
    return _combine_op(rows, row_of_slot, weights)


def _combine(rows: torch.Tensor, row_of_slot: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    if not rows.is_cuda or rows.numel() == 0:
        return _combine_reference(rows, row_of_slot, weights)
    rows, weights = rows.contiguous(), weights.contiguous()
    out = rows.new_empty(len(weights), rows.shape[1])
    values = (rows.data_ptr(), out.data_ptr(), DTYPE_CODES[rows.dtype])
    routing = (*integers(row_of_slot), 0, weights.data_ptr(), DTYPE_CODES[weights.dtype])
    launch(RoutingBuilder, "combine", rows.device, *values, *routing, *weights.shape, rows.shape[1])
    return out


def _combine_reference(rows: torch.Tensor, row_of_slot: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    foreign = row_of_slot < 0
    weighted = (
        rows[row_of_slot].float().masked_fill(foreign[..., None], 0)
        * weights.masked_fill(foreign, 0)[..., None]
    )
    return weighted.sum(1).to(rows.dtype)


def _combine_backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    rows, row_of_slot, weights = ctx.saved_tensors
    if (
        rows.is_cuda
        and rows.numel()
        and rows.shape[1] % 8 == 0
        and not (is_traced(rows) or torch.is_grad_enabled())
    ):
        tensors = aligned(gradient), aligned(rows), row_of_slot, weights.contiguous()
        results = rows.new_zeros(rows.shape), weights.new_empty(weights.shape)
        sizes = DTYPE_CODES[rows.dtype], DTYPE_CODES[weights.dtype], *weights.shape, rows.shape[1]
        launch(RoutingBuilder, "combine_gradients", rows.device, *map(address, tensors + results), *sizes)
        return results[0], None, results[1]
    foreign, of_slots = row_of_slot < 0, gradient[:, None].float()
    of_weights = (rows[row_of_slot] * of_slots).sum(-1).masked_fill(foreign, 0)
    # Foreign slots all land in the spare last row.
    of_rows = rows.new_zeros(rows.shape[0] + 1, rows.shape[1])
    of_rows[row_of_slot] = (weights[..., None] * of_slots).to(rows.dtype)
    return of_rows[:-1], None, of_weights.to(weights.dtype)


_combine_op = differentiable(
    "combine",
    _combine,
    lambda rows, row_of_slot, weights: rows.new_empty(weights.shape[0], rows.shape[1]),
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    _combine_backward,
)
