"""The quantized Linear layer."""

import torch
from torch import nn

from ... import ops
from .base import (
    QuantizedLayer,
    autocast_input,
)


class QuantizedLinear(QuantizedLayer, nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        q, scheme = self.quantized("weight"), self.storage["weight"].scheme
        x = autocast_input(input)
        return ops.linear(x, q, self.bias, activations=scheme.activations, kernel=scheme.kernel)
