"""A layer of experts in three to seven launches.

sort -> (round to FP8) -> permute -> up and gate -> (round to FP8) -> down -> combine

It keeps nothing but its inputs, so the backward pass first runs the layer again, step by step.
"""

from itertools import compress
from typing import Any

import torch

from ..gemm import GatedActivation, Method, Operands, Projection, choose_for, packed
from ..quant import QuantizedTensor
from ..runtime import is_traced, needs_gradient
from . import decode, experts
from .permute import combine, permute, sort_by_expert


def run(
    x: torch.Tensor,
    up: Projection,
    down: Projection,
    gate: GatedActivation,
    expert_ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """`x` has a row for each token, or for each slot. The biases are contiguous, and in its dtype."""
    assert isinstance(up.weight, QuantizedTensor) and isinstance(down.weight, QuantizedTensor)
    if not (is_traced(x) or needs_gradient(x, weights, up.bias, down.bias)):
        return _launch(x, up, down, gate, expert_ids, weights)
    first, second = (
        (*packed.weight_arguments(up.weight), *up.method),
        (*packed.weight_arguments(down.weight), *down.method),
    )
    gating = gate.activation, gate.alpha, gate.limit, gate.shift, gate.interleaved
    y: torch.Tensor = _moe_op(x, weights, up.bias, down.bias, expert_ids, *first, *second, *gating)
    return y


def _launch(
    x: torch.Tensor,
    up: Projection,
    down: Projection,
    gate: GatedActivation,
    expert_ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    assert isinstance(up.weight, QuantizedTensor) and isinstance(down.weight, QuantizedTensor)
    if (for_few := decode.try_to_run(x, up, down, gate, expert_ids, weights)) is not None:
        return for_few

    dtype, slots, experts = x.dtype, expert_ids.numel(), up.weight.shape[0]
    up_choice = choose_for(up.weight, dtype, slots, up.method)
    down_choice = choose_for(down.weight, dtype, slots, down.method)
    sizes, _, row_of_slot = sort_by_expert(expert_ids, experts)
    rows_of_token = row_of_slot if len(x) == len(row_of_slot) else row_of_slot.view(-1, 1)
    inputs = permute(packed.quantize_input(up_choice, x, up.weight), rows_of_token)
    hidden = packed.run(Operands(inputs, up.weight, sizes, up.bias, dtype, gate=gate), up_choice)
    del inputs
    rows = packed.run(Operands(hidden, down.weight, sizes, down.bias, dtype), down_choice)
    return combine(rows, row_of_slot, weights)


_HALF = (
    "Tensor {0}codes, Tensor {0}scales, str {0}format, str {0}group_size, str {0}activations, str {0}kernel, "
    "bool {0}fast_accum"
)
_SCHEMA = (
    "(Tensor x, Tensor weights, Tensor? up_bias, Tensor? down_bias, Tensor expert_ids, "
    f"{_HALF.format('up_')}, {_HALF.format('down_')}, "
    "str activation, float alpha, float limit, float shift, bool interleaved) -> Tensor"
)


def _from_schema(x: Any, weights: Any, up_bias: Any, down_bias: Any, expert_ids: Any, *rest: Any) -> Any:
    """The op's arguments as `run` takes them."""

    def half(k: int, bias: Any, codes: Any, scales: Any, format: str, size: str, *method: Any) -> Projection:
        return Projection(packed.weight_of(codes, scales, format, size, k), bias, Method(*method))

    up = half(x.shape[1], up_bias, *rest[:7])
    return (
        x,
        up,
        half(up.weight.shape[1] // 2, down_bias, *rest[7:14]),
        GatedActivation(*rest[14:]),
        expert_ids,
        weights,
    )


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, weights, up_bias, down_bias, expert_ids, *ctx.rest = inputs
    ctx.save_for_backward(x, weights, expert_ids)
    ctx.biases = up_bias, down_bias  # like the weights, past checkpointing's look at ZeRO-3's shapes


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (x, weights, expert_ids), needed, of_higher_order = (
        ctx.saved_tensors,
        ctx.needs_input_grad,
        torch.is_grad_enabled(),
    )
    with torch.enable_grad():
        # Views, so that the path from `x` through the router to `weights` does not count here.
        inputs = [
            t.view_as(t) if wanted else t
            for t, wanted in zip((x, weights, *ctx.biases), needed, strict=False)
        ]
        y = experts.run(*_from_schema(*inputs, expert_ids, *ctx.rest))
    found = iter(
        torch.autograd.grad(y, list(compress(inputs, needed)), gradient, create_graph=of_higher_order)
    )
    return tuple(next(found) if wanted else None for wanted in needed)


_moe_op = torch.library.custom_op(
    "narrowcast::moe", lambda *arguments: _launch(*_from_schema(*arguments)), mutates_args=(), schema=_SCHEMA
)
_moe_op.register_fake(lambda x, weights, *rest: x.new_empty(weights.shape[0], rest[10].shape[1]))
_moe_op.register_autograd(_backward, setup_context=_remember)
