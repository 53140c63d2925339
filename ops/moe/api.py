"""A whole MoE layer: sort, dispatch, up GEMM with the gated activation, down GEMM, combine."""

from itertools import compress
from typing import Any, cast

import torch

from ..gemm import MAX_ROWS, Activation, GatedActivation, PackedWeight, parse_activation
from ..quant import QuantizedTensor, check_quantized
from ..runtime import FLOAT_DTYPES, INDEX_DTYPES, check_device, check_tensor, needs_gradient, register_op
from .decode import try_unsorted
from .experts import Experts, run_sorted
from .permute import combine_gradients, dispatch, sort_by_expert


def moe(
    x: torch.Tensor,
    gate_up: QuantizedTensor,
    down: QuantizedTensor,
    expert_ids: torch.Tensor,
    routing_weights: torch.Tensor,
    *,
    gate: str | Activation = "silu",
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    scale_inputs: bool = False,
    activations: str = "auto",
    kernel: str = "auto",
    fast_accum: bool = True,
) -> torch.Tensor:
    """Sends each token of `x` [tokens, hidden] through its experts, and sums the results under its weights.

    `gate_up` is [experts, 2 x intermediate, hidden], gate rows first, and `down` is [experts, hidden,
    intermediate]. `expert_ids` and `routing_weights` are [tokens, top_k]; an id past the last expert is
    another rank's, and adds nothing. `gate` is "silu", "gelu", "gelu_tanh", "gpt_oss" (whose gate and up rows
    alternate), or any function from rows of the first GEMM to the inputs of the second, which is slower.
    With `scale_inputs` the weights multiply the experts' inputs and not their outputs, as in Llama 4.
    """
    for name, weight, bias in (("gate_up", gate_up, gate_up_bias), ("down", down, down_bias)):
        check_quantized(name, weight)
        check_device(name, weight.device, gate_up.device)
        if len(weight.shape) != 3 or weight.shape[0] != gate_up.shape[0]:
            raise ValueError(
                f"{name} has shape {list(weight.shape)}, but must be [{gate_up.shape[0]} experts, out, in]"
            )
        if bias is not None:
            count, n, _ = weight.shape
            check_tensor(f"{name}_bias", bias, FLOAT_DTYPES, weight.device, experts=count, outputs=n)
    first = PackedWeight(gate_up, activations, kernel, fast_accum)
    second = PackedWeight(down, activations, kernel, fast_accum)
    experts = Experts(first, second, parse_activation(gate), gate_up_bias, down_bias)
    return run_experts(x, experts, expert_ids, routing_weights, scale_inputs)


def run_experts(
    x: torch.Tensor, experts: Experts, ids: torch.Tensor, weights: torch.Tensor, scale_inputs: bool = False
) -> torch.Tensor:
    """`moe`, for weights of any kind."""
    up, down, activation = experts.up, experts.down, experts.activation
    (_, n, k), intermediate = up.shape, down.shape[2]
    device = up.q.codes.device if isinstance(up, PackedWeight) else x.device
    check_tensor("x", x, FLOAT_DTYPES, device)
    check_tensor("expert_ids", ids, INDEX_DTYPES, device)
    check_tensor("routing_weights", weights, FLOAT_DTYPES, device)
    if len(slots := ids.shape) != 2 or x.shape != (slots[0], k) or weights.shape != slots:
        raise ValueError(
            f"x must be [tokens, {k}], and expert_ids and routing_weights both [tokens, top_k], "
            f"but they are {list(x.shape)}, {list(ids.shape)} and {list(weights.shape)}"
        )
    if slots[0] * slots[1] > MAX_ROWS:
        raise ValueError(f"tokens x top_k is more than {MAX_ROWS}; split the tokens")
    is_gated = isinstance(activation, GatedActivation)
    if is_gated and n != 2 * intermediate:
        raise ValueError(f"gate_up has {n} outputs, but must have twice the {intermediate} inputs of down")

    if scale_inputs:
        x, weights = (x[:, None] * weights[..., None]).to(x.dtype).flatten(0, 1), torch.ones_like(weights)
    if is_gated and isinstance(up, PackedWeight) and isinstance(down, PackedWeight):
        up_bias = None if experts.up_bias is None else experts.up_bias.to(x.dtype).contiguous()
        down_bias = None if experts.down_bias is None else experts.down_bias.to(x.dtype).contiguous()
        arguments = x, weights, up_bias, down_bias, ids, up, down, activation
        if not needs_gradient(x, weights, up_bias, down_bias):
            return _frozen_layer(*arguments)
        # Gradient checkpointing reruns a block only until its last tensor is saved. With the inputs saved
        # first, it stops short of the experts, so only `_backward` repeats any of their work.
        carrier = _gradient_carrier(*arguments)
        with torch.no_grad():
            y = _frozen_layer(*arguments)
        return carrier + y
    return run_sorted(x, experts, ids, weights)


def _save(ctx: Any, *arguments: Any) -> None:
    # Parameters skip save_for_backward: checkpointing compares those shapes, which ZeRO-3 changes.
    x, weights, *ctx.biases, ids, ctx.up, ctx.down, ctx.activation = arguments
    ctx.save_for_backward(x, weights, ids)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """Selective recomputation: the up GEMM and the activation run again, but not the down GEMM or combine.

    A routing weight commutes with the down GEMM, so it is differentiated as if it scaled that GEMM's input.
    """
    (x, weights, ids), needed, count = ctx.saved_tensors, ctx.needs_input_grad[:4], ctx.up.shape[0]
    group_sizes, _, row_of_slot = sort_by_expert(ids, count)
    with torch.enable_grad():
        # Views, so that the path from `x` through the router to `weights` does not count here.
        inputs = [t.view_as(t) if n else t for t, n in zip((x, weights, *ctx.biases), needed, strict=True)]
        x, weights, up_bias, down_bias = inputs
        hidden = ctx.up.matmul(dispatch(x, row_of_slot), group_sizes, bias=up_bias, activation=ctx.activation)
        row_weights = cast(torch.Tensor, dispatch(weights.reshape(-1, 1), row_of_slot))
        biases = None if down_bias is None else _combine_biases(down_bias, ids, weights)

    # That scaling is a combine in which each row is a token with one slot. Other ranks' slots come last.
    rows = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device)[:, None]
    rows = rows.masked_fill(rows >= group_sizes.sum(), -1)
    grad_scaled = ctx.down.input_gradient(dispatch(gradient, row_of_slot), group_sizes)
    gradients = *combine_gradients(grad_scaled, hidden, rows, row_weights), gradient
    del grad_scaled

    pairs = zip((hidden, row_weights, biases), gradients, strict=True)
    outputs, given = zip(*((y, dy) for y, dy in pairs if y is not None and y.requires_grad), strict=True)
    wanted = list(compress(inputs, needed))
    found = iter(torch.autograd.grad(outputs, wanted, given, create_graph=torch.is_grad_enabled()))
    return tuple(next(found) if n else None for n in needed)


def _combine_biases(bias: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """What the down bias adds to each token, without a row for each slot."""
    shares = weights.new_zeros(ids.shape[0], bias.shape[0] + 1)  # other ranks' slots land in the spare column
    shares = shares.scatter_add(1, ids.clamp(0, bias.shape[0]).long(), weights)
    return shares[:, :-1].float() @ bias.float()  # a weight's gradient can overflow fp16 under loss scaling


def _empty_output(x: torch.Tensor, weights: torch.Tensor, *rest: Any) -> torch.Tensor:
    return x.new_empty(weights.shape[0], rest[4].shape[1])


@register_op("moe_gradient_carrier", _empty_output, _save, _backward)
def _gradient_carrier(
    x: torch.Tensor,
    weights: torch.Tensor,
    up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    ids: torch.Tensor,
    up: PackedWeight,
    down: PackedWeight,
    activation: GatedActivation,
) -> torch.Tensor:
    """Zeros, with the backward pass of `_frozen_layer`. Only its inputs are kept."""
    return x.new_zeros(weights.shape[0], down.shape[1])


@register_op("moe", _empty_output)
def _frozen_layer(
    x: torch.Tensor,
    weights: torch.Tensor,
    up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    ids: torch.Tensor,
    up: PackedWeight,
    down: PackedWeight,
    activation: GatedActivation,
) -> torch.Tensor:
    """A layer of packed weights, in three to seven launches."""
    y = try_unsorted(x, weights, up_bias, down_bias, ids, up, down, activation)
    if y is not None:
        return y
    return run_sorted(x, Experts(up, down, activation, up_bias, down_bias), ids, weights, fused=True)
