"""Experts whose weights do not fit the fused layer: LongCat's and DBRX's. They run as grouped GEMMs."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from ...ops.gemm import DenseWeight, Input, LoraWeight, LowRank, Weight
from ...ops.moe import Experts
from .base import Adapters, MixedIn, mix_in
from .experts import RoutedExperts


class UnfusedExperts(RoutedExperts):
    unfused_reason: str


class IdentityExperts(UnfusedExperts):
    """Experts of which the last few return their input. Those have unused rows in the first weight only."""

    unfused_reason = "some of its experts are the identity"

    def as_experts(self, expert_ids: torch.Tensor | None = None, adapters: Adapters = None) -> Experts:
        experts = super().as_experts(expert_ids, adapters)
        experts.up = _FirstGroups(experts.up, experts.down.shape[0])
        return experts

    def forward(
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
        adapters: Adapters = None,
    ) -> torch.Tensor:
        y = super().forward(hidden_states, top_k_index, top_k_weights, adapters)  # skips ids past the last
        is_identity = top_k_index >= self._weight(self.weight_names[-1], None).shape[0]
        return y + (hidden_states * (top_k_weights * is_identity).sum(-1, keepdim=True)).to(y.dtype)


class FlatExperts(UnfusedExperts):
    """Gate, up and down weights that are each [experts x intermediate, hidden]. They are stored in 3-D."""

    unfused_reason = "its gate and up weights are separate"

    @classmethod
    def weight_names_of(cls, module: nn.Module) -> tuple[str, ...]:
        return tuple(module._parameters)

    @property
    def expert_count(self) -> int:
        return next(iter(self.storage.values())).shape[0]

    def as_original(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        return (weight.mT if name == self.weight_names[-1] else weight).flatten(0, 1)

    def as_experts(self, expert_ids: torch.Tensor | None = None, adapters: Adapters = None) -> Experts:
        gate, up, down = (self._adapted(name, adapters) for name in self.weight_names)
        return Experts(_Concatenated(gate, up), down, self.fused_activation or self._activation)

    def _adapted(self, name: str, adapters: Adapters) -> Weight:
        count, is_down = self.expert_count, name == self.weight_names[-1]
        if name in self.storage:
            weight = self._weight(name, None)
        else:
            values = getattr(self, name).unflatten(0, (count, -1))
            weight = DenseWeight(values.mT if is_down else values)
        if not adapters or name not in adapters:
            return weight
        (a, b), scaling = adapters[name]
        # PEFT sees one matrix, so the experts share the factor along the hidden axis.
        shared = a.expand(count, -1, -1).contiguous()
        own = b[0].unflatten(1, (count, -1)).transpose(0, 1)
        return LoraWeight(weight, LowRank(own, shared) if is_down else LowRank(shared, own), scaling)

    def _activation(self, projected: torch.Tensor) -> torch.Tensor:
        (function,) = self.children()
        gate, up = projected.chunk(2, dim=-1)
        result: torch.Tensor = function(gate) * up
        return result


class FlatExpertsCaller(MixedIn):
    """The module around FlatExperts, whose own forward would slice their weights."""

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        (experts,) = self.children()
        result: torch.Tensor = experts(hidden_states, top_k_index, top_k_weights)
        return result


def call_flat_experts(model: nn.Module) -> None:
    for module in model.modules():
        if not isinstance(module, MixedIn) and any(isinstance(c, FlatExperts) for c in module.children()):
            mix_in(module, FlatExpertsCaller)


@dataclass
class _FirstGroups(Weight):
    """The first `count` groups of a weight. A slice would keep what ZeRO-3 has gathered alive."""

    base: Weight
    count: int

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.count, *self.base.shape[1:]))

    def gemm(self, x: Input, group_sizes: torch.Tensor | None) -> torch.Tensor:
        assert group_sizes is not None
        return self.base.gemm(x, F.pad(group_sizes, (0, self.base.shape[0] - self.count)))


@dataclass
class _Concatenated(Weight):
    """Two weights of one shape, joined along their outputs."""

    first: Weight
    second: Weight

    @property
    def shape(self) -> torch.Size:
        groups, n, k = self.first.shape
        return torch.Size((groups, 2 * n, k))

    def gemm(self, x: Input, group_sizes: torch.Tensor | None) -> torch.Tensor:
        return torch.cat([self.first.gemm(x, group_sizes), self.second.gemm(x, group_sizes)], -1)
