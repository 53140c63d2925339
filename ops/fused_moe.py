"""A layer of experts in three to seven launches, for when no gradient is needed.

sort -> (round to FP8) -> gather -> up and gate -> (round to FP8) -> down -> combine
"""

from typing import Any

import torch

from . import product, unsorted_moe
from .gates import Gate
from .problem import Method, Operands, Projection
from .routing import combine, gather, sort_by_expert
from .tensor import QuantizedTensor


def run(
    x: torch.Tensor,
    up: Projection,
    down: Projection,
    gate: Gate,
    expert_ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """`x` has a row for each token, or for each slot. The biases are contiguous, and in its dtype."""
    assert isinstance(up.weight, QuantizedTensor) and isinstance(down.weight, QuantizedTensor)
    if torch.compiler.is_compiling():
        first = up.bias, *product.weight_arguments(up.weight), *up.method
        second = down.bias, *product.weight_arguments(down.weight), *down.method
        gating = gate.activation, gate.alpha, gate.limit, gate.shift, gate.interleaved
        y: torch.Tensor = _moe_op(x, expert_ids, weights, *first, *second, *gating)
        return y
    if (for_few := unsorted_moe.try_to_run(x, up, down, gate, expert_ids, weights)) is not None:
        return for_few

    dtype, slots, experts = x.dtype, expert_ids.numel(), up.weight.shape[0]
    up_choice = product.choose_for(up.weight, dtype, slots, up.method)
    down_choice = product.choose_for(down.weight, dtype, slots, down.method)
    sizes, _, row_of_slot = sort_by_expert(expert_ids, experts)
    rows_of_token = row_of_slot if len(x) == len(row_of_slot) else row_of_slot.view(-1, 1)
    inputs = gather(product.rounded_for(up_choice, x, up.weight), rows_of_token)
    hidden = product.run(Operands(inputs, up.weight, sizes, up.bias, dtype, gate=gate), up_choice)
    del inputs
    rows = product.run(Operands(hidden, down.weight, sizes, down.bias, dtype), down_choice)
    return combine(rows, row_of_slot, weights)


_HALF = (
    "Tensor? {0}bias, Tensor {0}codes, Tensor {0}scales, str {0}format, str {0}group_size, "
    "str {0}activations, str {0}kernel, bool {0}fast_accum"
)
_SCHEMA = (
    f"(Tensor x, Tensor expert_ids, Tensor weights, {_HALF.format('up_')}, {_HALF.format('down_')}, "
    "str activation, float alpha, float limit, float shift, bool interleaved) -> Tensor"
)


@torch.library.custom_op("narrowcast::moe", mutates_args=(), schema=_SCHEMA)
def _moe_op(x: torch.Tensor, expert_ids: torch.Tensor, weights: torch.Tensor, *rest: Any) -> torch.Tensor:
    def half(depth: int, bias: torch.Tensor | None, *fields: Any) -> Projection:
        codes, scales, format, group_size, *method = fields
        return Projection(product.weight_of(codes, scales, format, group_size, depth), bias, Method(*method))

    up = half(x.shape[1], *rest[:8])
    return run(x, up, half(up.weight.shape[1] // 2, *rest[8:16]), Gate(*rest[16:]), expert_ids, weights)


_moe_op.register_fake(lambda x, expert_ids, weights, *rest: x.new_empty(weights.shape[0], rest[9].shape[1]))
