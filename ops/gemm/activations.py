"""Gated activations, such as SwiGLU. csrc/common/gated_activation.cuh is the same in CUDA."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ...op_builder.all_ops import RoutingBuilder
from ..runtime import DTYPE_CODES, address, aligned, is_traced, launch, register_op, suggestion

Activation = Callable[[torch.Tensor], torch.Tensor]

# Each function is g x sigmoid(c1 g + c3 g^3 + c5 g^5). GELU's coefficients are a fit, good to 2.6e-5.
POLYNOMIALS = {
    "silu": (1, 0, 0),
    "gelu": (1.5950052, 0.07402088, -0.00070459),
    "gelu_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi), 0),
}


@dataclass(frozen=True)
class GatedActivation:
    """function(gate) x (up + shift), with the gate clamped from above and `up` on both sides."""

    function: str  # a key of POLYNOMIALS
    alpha: float = 1.0  # SiLU's slope: g x sigmoid(alpha g)
    limit: float = math.inf
    shift: float = 0.0
    interleaved: bool = False  # whether gates and ups alternate; otherwise all the gates come first

    def __call__(self, gate_up: torch.Tensor) -> torch.Tensor:
        gate, up = (gate_up[..., ::2], gate_up[..., 1::2]) if self.interleaved else gate_up.chunk(2, dim=-1)
        return self.of(gate, up)

    def of(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        if self.limit != math.inf:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if self.function == "silu":
            active = F.silu(gate) if self.alpha == 1 else gate * torch.sigmoid(self.alpha * gate)
        else:
            active = F.gelu(gate, approximate="tanh" if self.function == "gelu_tanh" else "none")
        return active * (up + self.shift if self.shift else up)

    def fields(self, n: int) -> tuple[float, ...]:
        """Those of GatedActivation in gated_activation.h."""
        factor = -self.alpha * math.log2(math.e)
        coefficients = (factor * coefficient for coefficient in POLYNOMIALS[self.function])
        return 1 if self.interleaved else n // 2, self.limit, self.shift, *coefficients


GATES = {name: GatedActivation(name) for name in POLYNOMIALS}  # by the names that `ops.moe` takes
GATES["gpt_oss"] = GatedActivation("silu", alpha=1.702, limit=7.0, shift=1.0, interleaved=True)


def parse_activation(gate: str | Activation) -> Activation:
    if callable(gate):
        return gate
    if not isinstance(gate, str) or gate not in GATES:
        raise ValueError(f"there is no gate {gate!r}; {suggestion(gate, GATES)}")
    return GATES[gate]


def activate(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    """An activation as a step of its own, for when no GEMM's epilogue can apply it."""
    has_kernel = isinstance(activation, GatedActivation) and gate_up.shape[1] % 16 == 0
    return _activate(gate_up, activation) if has_kernel else activation(gate_up)


def _empty_output(gate_up: torch.Tensor, *_: Any) -> torch.Tensor:
    return gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)


def _launch(
    activation: GatedActivation, gate_up: torch.Tensor, gradient: torch.Tensor | None
) -> torch.Tensor:
    out = _empty_output(gate_up) if gradient is None else gate_up.new_empty(gate_up.shape)
    if out.numel():
        tensors = aligned(gate_up), None if gradient is None else aligned(gradient), out
        sizes = DTYPE_CODES[out.dtype], *gate_up.shape, activation.fields(gate_up.shape[1])
        launch(RoutingBuilder, "gated_activation", out.device, *map(address, tensors), *sizes)
    return out


def _save(ctx: Any, gate_up: torch.Tensor, activation: GatedActivation) -> None:
    ctx.save_for_backward(gate_up)
    ctx.activation = activation


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
    (gate_up,), higher_order = ctx.saved_tensors, torch.is_grad_enabled()
    if gate_up.is_cuda and not (is_traced(gate_up) or higher_order):
        return (_launch(ctx.activation, gate_up, gradient),)
    with torch.enable_grad():
        y = ctx.activation(gate_up)
    return tuple(torch.autograd.grad(y, gate_up, gradient, create_graph=higher_order))


@register_op("gated_activation", _empty_output, _save, _backward)
def _activate(gate_up: torch.Tensor, activation: GatedActivation) -> torch.Tensor:
    return _launch(activation, gate_up, None) if gate_up.is_cuda else activation(gate_up).contiguous()
