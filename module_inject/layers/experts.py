"""The quantized experts of an MoE layer."""

from typing import Any

import torch
from torch import nn

from ...ops.gemm import Activation, DenseWeight, GatedActivation, LoraWeight, Weight
from ...ops.moe import Experts, run_experts
from .activations import recognise_activation
from .base import Adapters, MixedIn, QuantizedLayer, autocast_input


class QuantizedExperts(QuantizedLayer, MixedIn):
    """A layer's experts, with packed weights.

    The model's own experts class supplies the activation. A weight may stay unquantized.
    """

    act_fn: Activation
    _apply_gate: Activation
    fused_activation: GatedActivation | None  # the same function, if the kernels have it
    weight_names: tuple[str, ...]
    up_outputs: int  # the width of the activation's input
    activation_attributes: frozenset[str] = frozenset()  # the names of what the activation may depend on

    @classmethod
    def weight_names_of(cls, module: nn.Module) -> tuple[str, ...]:
        return expert_weight_names(module)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self.activation_attributes:
            self.fused_activation = recognise_activation(self, self._activation, self.up_outputs)

    def as_experts(self, expert_ids: torch.Tensor | None = None, adapters: Adapters = None) -> Experts:
        """Offloaded weights stay on the host, unless the ids say which experts to fetch."""
        held = None if self.on_host is None or expert_ids is None else self.on_host.fetch(expert_ids)
        up, down = self.weight_names
        first, second = self._weight(up, held), self._weight(down, held)
        if adapters:
            first = LoraWeight(first, *adapters[up]) if up in adapters else first
            second = LoraWeight(second, *adapters[down]) if down in adapters else second
        biases = self._parameters.get(f"{up}_bias"), self._parameters.get(f"{down}_bias")
        return Experts(first, second, self.fused_activation or self._activation, *biases)

    def _weight(self, name: str, held: dict[str, torch.Tensor] | None) -> Weight:
        if name in self.storage:
            return self.packed_weight(name, held)
        values = getattr(self, name)
        return DenseWeight(values.mT if self.is_transposed else values)

    def _activation(self, projected: torch.Tensor) -> torch.Tensor:
        if self.weight_names[0] == "up_proj":
            return self.act_fn(projected)
        if hasattr(self, "_apply_gate"):
            return self._apply_gate(projected)
        gate, up = projected.chunk(2, dim=-1)
        return self.act_fn(gate) * up

    def _route(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        adapters: Adapters,
        scale_inputs: bool,
    ) -> torch.Tensor:
        if x.ndim != 2 or ids.ndim != 2:
            x_rows, ids, weights = (t.reshape(-1, t.shape[-1]) for t in (x, ids, weights))
            return self._route(x_rows, ids, weights, adapters, scale_inputs).view(x.shape)
        y = self._run(autocast_input(x), self.as_experts(ids, adapters), ids, weights, scale_inputs)
        return y if y.dtype == x.dtype else y.to(x.dtype)

    def _run(
        self, x: torch.Tensor, experts: Experts, ids: torch.Tensor, weights: torch.Tensor, scale_inputs: bool
    ) -> torch.Tensor:
        return run_experts(x, experts, ids, weights, scale_inputs)


class RoutedExperts(QuantizedExperts):
    """Experts that are called with the tokens and the router's choices."""

    def forward(
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
        adapters: Adapters = None,
    ) -> torch.Tensor:
        return self._route(hidden_states, top_k_index, top_k_weights, adapters, scale_inputs=False)


class BatchedExperts(QuantizedExperts):
    """Experts that get equally many rows each, in order, as in Llama 4; or that a SparseBlock calls."""

    is_routed = False

    def forward(
        self,
        hidden_states: torch.Tensor,
        ids: torch.Tensor | None = None,
        weights: torch.Tensor | None = None,
        adapters: Adapters = None,
    ) -> torch.Tensor:
        if ids is not None and weights is not None:
            return self._route(hidden_states, ids, weights, adapters, scale_inputs=True)
        x = autocast_input(hidden_states).reshape(-1, hidden_states.shape[-1])
        every = None if self.on_host is None else torch.arange(self.on_host.experts, device=x.device)
        experts = self.as_experts(every, adapters)
        count = experts.up.shape[0]
        return experts.forward(x, torch.full((count,), x.shape[0] // count, device=x.device))


def expert_weight_names(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"
