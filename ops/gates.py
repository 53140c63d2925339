"""The gates that the GEMM kernels can apply in their epilogues. The twin in CUDA is csrc/common/gate.cuh."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from .checks import suggestion

AnyGate = Callable[[torch.Tensor], torch.Tensor]

# An activation is g x sigmoid(c1 g + c3 g^3 + c5 g^5). GELU's coefficients are a fit, good to 2.6e-5.
POLYNOMIALS = {
    "silu": (1, 0, 0),
    "gelu": (1.5950052, 0.07402088, -0.00070459),
    "gelu_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi), 0),
}


@dataclass(frozen=True)
class Gate:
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

    def fields(self, features: int) -> tuple[float, ...]:
        """Those of Gate in csrc/common/gemm.h."""
        factor = -self.alpha * math.log2(math.e)
        coefficients = (factor * coefficient for coefficient in POLYNOMIALS[self.activation])
        return 1 if self.interleaved else features // 2, self.limit, self.shift, *coefficients


GATES = {name: Gate(name) for name in POLYNOMIALS} | {"gpt_oss": Gate("silu", 1.702, 7.0, 1.0, True)}


def parse_gate(gate: str | AnyGate) -> AnyGate:
    if callable(gate):
        return gate
    if not isinstance(gate, str) or gate not in GATES:
        raise ValueError(f"there is no gate {gate!r}; {suggestion(gate, GATES)}")
    return GATES[gate]
