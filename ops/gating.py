"""A gate as a step of its own, with its gradient, for when no GEMM's epilogue can apply it."""

from typing import Any

import torch

from ..op_builder.all_ops import RoutingBuilder
from .checks import is_traced
from .gates import AnyGate, Gate
from .launch import DTYPE_CODES, address, aligned, launch


def apply_gate(gate: AnyGate, both: torch.Tensor) -> torch.Tensor:
    if not isinstance(gate, Gate) or not both.is_cuda or is_traced(both) or both.shape[1] % 16:
        return gate(both)
    y: torch.Tensor = _Gating.apply(both, gate)
    return y


def _launch(gate: Gate, both: torch.Tensor, gradient: torch.Tensor | None, out: torch.Tensor) -> torch.Tensor:
    if out.numel():
        tensors = aligned(both), None if gradient is None else aligned(gradient), out
        sizes = DTYPE_CODES[both.dtype], *both.shape, gate.fields(both.shape[1])
        launch(RoutingBuilder, "gate", both.device, *map(address, tensors), *sizes)
    return out


class _Gating(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: torch.Tensor, gate: Gate) -> torch.Tensor:
        ctx.gate = gate
        ctx.save_for_backward(both)
        return _launch(gate, both, None, both.new_empty(len(both), both.shape[1] // 2))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        (both,) = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a gradient of higher order
            return torch.autograd.grad(ctx.gate(both), both, gradient, create_graph=True)[0], None
        return _launch(ctx.gate, both, gradient, both.new_empty(both.shape)), None
