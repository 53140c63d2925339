"""Gated activations, such as SwiGLU. csrc/common/gated_activation.cuh is the same in CUDA."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ...op_builder.all_ops import RoutingBuilder
from ..runtime import DTYPE_CODES, address, aligned, differentiable, is_traced, launch, suggestion

Activation = Callable[[torch.Tensor], torch.Tensor]

# An activation is g x sigmoid(c1 g + c3 g^3 + c5 g^5). GELU's coefficients are a fit, good to 2.6e-5.
POLYNOMIALS = {
    "silu": (1, 0, 0),
    "gelu": (1.5950052, 0.07402088, -0.00070459),
    "gelu_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi), 0),
}


@dataclass(frozen=True)
class GatedActivation:
    """activation(gate) x (up + shift), with the gate clamped from above and `up` on both sides."""

    activation: str
    alpha: float = 1.0  # SiLU's slope: g x sigmoid(alpha g)
    limit: float = math.inf
    shift: float = 0.0
    interleaved: bool = False  # whether gates and ups alternate; otherwise all the gates come first

    def __call__(self, both: torch.Tensor) -> torch.Tensor:
        gate, up = (both[..., ::2], both[..., 1::2]) if self.interleaved else both.chunk(2, dim=-1)
        if self.limit != math.inf:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if self.activation == "silu":
            active = F.silu(gate) if self.alpha == 1 else gate * torch.sigmoid(self.alpha * gate)
        else:
            active = F.gelu(gate, approximate="tanh" if self.activation == "gelu_tanh" else "none")
        return active * (up + self.shift if self.shift else up)

    def fields(self, n: int) -> tuple[float, ...]:
        """Those of GatedActivation in gated_activation.h."""
        factor = -self.alpha * math.log2(math.e)
        coefficients = (factor * coefficient for coefficient in POLYNOMIALS[self.activation])
        return 1 if self.interleaved else n // 2, self.limit, self.shift, *coefficients


GATES = {name: GatedActivation(name) for name in POLYNOMIALS} | {
    "gpt_oss": GatedActivation("silu", 1.702, 7.0, 1.0, True)
}


def parse_activation(gate: str | Activation) -> Activation:
    if callable(gate):
        return gate
    if not isinstance(gate, str) or gate not in GATES:
        raise ValueError(f"there is no gate {gate!r}; {suggestion(gate, GATES)}")
    return GATES[gate]


def activate(gate: Activation, both: torch.Tensor) -> torch.Tensor:
    if not isinstance(gate, GatedActivation) or both.shape[1] % 16:
        return gate(both)
    return _gate_op(both, gate.activation, gate.alpha, gate.limit, gate.shift, gate.interleaved)


def _gate(
    both: torch.Tensor, activation: str, alpha: float, limit: float, shift: float, interleaved: bool
) -> torch.Tensor:
    gate = GatedActivation(activation, alpha, limit, shift, interleaved)
    return _launch(gate, both, None, _empty_result(both)) if both.is_cuda else gate(both).contiguous()


def _empty_result(both: torch.Tensor, *_: Any) -> torch.Tensor:
    return both.new_empty(both.shape[0], both.shape[1] // 2)


def _launch(
    gate: GatedActivation, both: torch.Tensor, gradient: torch.Tensor | None, out: torch.Tensor
) -> torch.Tensor:
    if out.numel():
        tensors = aligned(both), None if gradient is None else aligned(gradient), out
        sizes = DTYPE_CODES[both.dtype], *both.shape, gate.fields(both.shape[1])
        launch(RoutingBuilder, "gated_activation", both.device, *map(address, tensors), *sizes)
    return out


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.gate = GatedActivation(*inputs[1:])


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (both,), of_higher_order = ctx.saved_tensors, torch.is_grad_enabled()
    if both.is_cuda and not (is_traced(both) or of_higher_order):
        of_both = _launch(ctx.gate, both, gradient, both.new_empty(both.shape))
    else:
        with torch.enable_grad():
            (of_both,) = torch.autograd.grad(ctx.gate(both), both, gradient, create_graph=of_higher_order)
    return of_both, *(None for _ in ctx.needs_input_grad[1:])


_gate_op = differentiable("gate", _gate, _empty_result, _remember, _backward)
