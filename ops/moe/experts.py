"""The experts of a layer, as a function of rows that are sorted by expert."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..gemm import Activation, Input, PackedWeight, Weight
from .permute import combine, dispatch, sort_by_expert


@dataclass
class Experts:
    """Two weights [experts, N, K] of any kind, their biases [experts, N], and the activation between them."""

    up: Weight
    down: Weight
    activation: Activation
    up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None

    def forward(self, rows: Input, group_sizes: torch.Tensor, fused: bool = False) -> torch.Tensor:
        """Sends each group of `rows` through its expert. This is the one path for every kind of weight.

        `fused` is for packed weights, right after `dispatch`. Otherwise the biases and the activation are
        steps of their own, so that a pass without gradients gives the same bits as one with them.
        """
        matmul: Any = partial(PackedWeight.matmul, starts_early=True) if fused else Weight.matmul
        hidden: torch.Tensor = matmul(
            self.up, rows, group_sizes, bias=self.up_bias, activation=self.activation
        )
        del rows  # which frees them, unless the caller holds them too
        if hidden.shape[-1] != self.down.shape[2]:
            raise ValueError(
                f"the gate makes {hidden.shape[-1]} values of gate_up's {self.up.shape[1]} outputs, "
                f"but down takes {self.down.shape[2]}"
            )
        y: torch.Tensor = matmul(self.down, hidden, group_sizes, bias=self.down_bias)
        return y


def run_sorted(
    x: Input, experts: Experts, ids: torch.Tensor, weights: torch.Tensor, fused: bool = False
) -> torch.Tensor:
    """Dispatch, experts, combine. `x` has a row for each token, or for each slot."""
    group_sizes, _, row_of_slot = sort_by_expert(ids, experts.up.shape[0])
    if fused and isinstance(experts.up, PackedWeight):  # each token is quantized once, and not each copy
        x = experts.up.prepare_input(x, ids.numel())
    return combine(experts.forward(dispatch(x, row_of_slot), group_sizes, fused), row_of_slot, weights)
