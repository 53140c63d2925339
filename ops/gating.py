"""A gate as a step of its own, with its gradient, for when no GEMM's epilogue can apply it."""

from typing import Any

import torch

from ..op_builder.all_ops import RoutingBuilder
from .checks import is_traced
from .differentiable import differentiable
from .gates import AnyGate, Gate
from .launch import DTYPE_CODES, address, aligned, launch


def apply_gate(gate: AnyGate, both: torch.Tensor) -> torch.Tensor:
    if not isinstance(gate, Gate) or both.shape[1] % 16:
        return gate(both)
    return _gate_op(both, gate.activation, gate.alpha, gate.limit, gate.shift, gate.interleaved)


def _gate(
    both: torch.Tensor, activation: str, alpha: float, limit: float, shift: float, interleaved: bool
) -> torch.Tensor:
    gate = Gate(activation, alpha, limit, shift, interleaved)
    return _launch(gate, both, None, _empty_result(both)) if both.is_cuda else gate(both).contiguous()


def _empty_result(both: torch.Tensor, *_: Any) -> torch.Tensor:
    return both.new_empty(both.shape[0], both.shape[1] // 2)


def _launch(gate: Gate, both: torch.Tensor, gradient: torch.Tensor | None, out: torch.Tensor) -> torch.Tensor:
    if out.numel():
        tensors = aligned(both), None if gradient is None else aligned(gradient), out
        sizes = DTYPE_CODES[both.dtype], *both.shape, gate.fields(both.shape[1])
        launch(RoutingBuilder, "gated_activation", both.device, *map(address, tensors), *sizes)
    return out


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.gate = Gate(*inputs[1:])


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (both,), of_higher_order = ctx.saved_tensors, torch.is_grad_enabled()
    if both.is_cuda and not (is_traced(both) or of_higher_order):
        of_both = _launch(ctx.gate, both, gradient, both.new_empty(both.shape))
    else:
        with torch.enable_grad():
            (of_both,) = torch.autograd.grad(ctx.gate(both), both, gradient, create_graph=of_higher_order)
    return of_both, *(None for _ in ctx.needs_input_grad[1:])


_gate_op = differentiable("gate", _gate, _empty_result, _remember, _backward)
