"""The interface of every kind of weight."""

from abc import ABC, abstractmethod

import torch

from .activations import Activation, activate
from .groups import add_bias
from .inputs import Input


class Weight(ABC):
    """A view of a layer's parameters as a weight [N, K] or [groups, N, K]. It is made anew for each call."""

    @property
    @abstractmethod
    def shape(self) -> torch.Size: ...

    @abstractmethod
    def gemm(self, x: Input, group_sizes: torch.Tensor | None) -> torch.Tensor:
        """`x @ weight.T` for `x` [M, K], or with sizes each group of its rows by that group's weight."""

    def matmul(
        self,
        x: Input,
        group_sizes: torch.Tensor | None = None,
        *,
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
    ) -> torch.Tensor:
        """`activation(gemm(x, group_sizes) + bias)`."""
        y = self.gemm(x, group_sizes)
        y = y if bias is None else add_bias(y, bias, group_sizes)
        return y if activation is None else activate(y, activation)
