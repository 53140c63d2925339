"""A whole layer of experts: sort, project up, gate, project down, combine."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .checks import FLOAT_DTYPES, INDEX_DTYPES, check_device, check_tensor
from .dequantized_gemm import unquantized_grouped_gemm
from .gemm import grouped_gemm
from .kernels import select_kernel
from .quantizer import check_quantized, quantize
from .routing import combine, sort_by_expert
from .tensor import QuantizedTensor

Gate = Callable[[torch.Tensor], torch.Tensor]


def swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def moe(
    x: torch.Tensor,
    gate_up: QuantizedTensor,
    down: QuantizedTensor,
    expert_ids: torch.Tensor,
    routing_weights: torch.Tensor,
    *,
    gate: Gate = swiglu,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    activations: str = "auto",
    kernel: str = "auto",
) -> torch.Tensor:
    """Sends each token of `x` [tokens, hidden] through its experts, and sums the results under its weights.

    `gate_up` is [experts, 2 x intermediate, hidden], gate rows first, and `down` is [experts, hidden,
    intermediate]. `expert_ids` and `routing_weights` are [tokens, top_k]; an id past the last expert is
    another rank's, and adds nothing. `gate` maps rows of the first product to the inputs of the second.
    """
    for name, weight, bias in (("gate_up", gate_up, gate_up_bias), ("down", down, down_bias)):
        check_quantized(name, weight)
        check_device(name, weight.device, gate_up.device)
        if len(weight.shape) != 3 or weight.shape[0] != gate_up.shape[0]:
            raise ValueError(
                f"{name} has shape {list(weight.shape)}, but must be [{gate_up.shape[0]} experts, out, in]"
            )
        if bias is not None:
            check_tensor(f"{name}_bias", bias, FLOAT_DTYPES, weight.device)
            if bias.shape != weight.shape[:2]:
                raise ValueError(
                    f"{name}_bias has shape {list(bias.shape)}, but must be {list(weight.shape[:2])}"
                )
    first = Projection(gate_up, gate_up_bias, activations, kernel)
    return run_experts(
        x, first, Projection(down, down_bias, activations, kernel), gate, expert_ids, routing_weights
    )


class Projection(NamedTuple):
    """One of the two weights of a layer of experts, [experts, out, in], and how to multiply by it."""

    weight: QuantizedTensor | torch.Tensor
    bias: torch.Tensor | None = None
    activations: str = "auto"
    kernel: str = "auto"

    def __call__(
        self, x: torch.Tensor, group_sizes: torch.Tensor, token_of_row: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Projects the rows `x[token_of_row]`, or `x` itself."""
        if isinstance(self.weight, torch.Tensor):
            y = unquantized_grouped_gemm(
                x if token_of_row is None else x[token_of_row], self.weight, group_sizes
            )
        else:
            rows = x if token_of_row is None else self._gather(x, token_of_row, self.weight)
            # Quantized rows do not say which dtype is wanted back.
            out = None if isinstance(rows, torch.Tensor) else x.new_empty(rows.shape[0], self.weight.shape[1])
            y = grouped_gemm(
                rows, self.weight, group_sizes, out, activations=self.activations, kernel=self.kernel
            )
        if self.bias is None:
            return y
        row = torch.arange(len(y), device=y.device)
        expert_of_row = torch.searchsorted(group_sizes.cumsum(0), row, right=True).clamp_(
            max=len(group_sizes) - 1
        )
        return y + self.bias.to(y.dtype)[expert_of_row]

    def _gather(
        self, x: torch.Tensor, token_of_row: torch.Tensor, weight: QuantizedTensor
    ) -> torch.Tensor | QuantizedTensor:
        choice = select_kernel(
            weight, x.dtype, rows=len(token_of_row), activations=self.activations, kernel=self.kernel
        )
        if choice.activations != "fp8" or (torch.is_grad_enabled() and x.requires_grad):
            return x.index_select(0, token_of_row)
        # Quantize each token once, not once per expert, and copy half the bytes.
        q = quantize(x, "fp8_e4m3", "row")
        codes, scales = q.codes.index_select(0, token_of_row), q.scales.index_select(0, token_of_row)
        return QuantizedTensor(codes, scales, q.format, codes.shape, q.group_size)


def run_experts(
    x: torch.Tensor,
    up: Projection,
    down: Projection,
    gate: Gate,
    expert_ids: torch.Tensor,
    routing_weights: torch.Tensor,
) -> torch.Tensor:
    check_tensor("x", x, FLOAT_DTYPES, up.weight.device)
    check_tensor("expert_ids", expert_ids, INDEX_DTYPES, x.device)
    check_tensor("routing_weights", routing_weights, FLOAT_DTYPES, x.device)
    if (
        x.ndim != 2
        or expert_ids.ndim != 2
        or len(expert_ids) != len(x)
        or routing_weights.shape != expert_ids.shape
    ):
        raise ValueError(
            "x must be [tokens, hidden], and expert_ids and routing_weights both [tokens, top_k], "
            f"but they are {list(x.shape)}, {list(expert_ids.shape)} and {list(routing_weights.shape)}"
        )
    routes = sort_by_expert(expert_ids, up.weight.shape[0])
    hidden = gate(up(x, routes.group_sizes, routes.token_of_row))
    return combine(down(hidden, routes.group_sizes), routes.row_of_slot, routing_weights)
