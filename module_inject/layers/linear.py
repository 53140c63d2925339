"""The quantized Linear layers."""

from collections.abc import Sequence

import torch
from torch import nn

from ... import ops
from ...ops.gemm import LoraWeight, Weight
from .base import Adapters, MixedIn, QuantizedLayer, autocast_input


class LinearLayer(QuantizedLayer):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        q, scheme = self.quantized("weight"), self.storage["weight"].scheme
        x, bias = autocast_input(input), getattr(self, "bias", None)
        return ops.linear(x, q, bias, activations=scheme.activations, kernel=scheme.kernel)


class QuantizedLinear(LinearLayer, nn.Linear):
    pass


class LinearLike(LinearLayer, MixedIn):
    """A layer of another class that computes what a Linear does, such as GPT-2's Conv1D."""


class GroupedLinear(QuantizedLayer, MixedIn):
    """One weight of experts, called with rows sorted by expert and their counts, as in JetMoE and Aria."""

    def forward(
        self, inputs: torch.Tensor, expert_size: Sequence[int] | torch.Tensor, adapters: Adapters = None
    ) -> torch.Tensor:
        weight: Weight = self.packed_weight("weight")
        if adapters:
            weight = LoraWeight(weight, *adapters["weight"])
        return weight.matmul(autocast_input(inputs), torch.as_tensor(expert_size, device=inputs.device))
