"""The layers of `"training": "fp8"`. Their weights stay the ordinary parameters that they were."""

import torch
from torch import nn

from ...ops.gemm import Weight
from .base import QuantizedLayer, autocast_input
from .convert import convert
from .experts import BatchedExperts, QuantizedExperts, RoutedExperts
from .fp8_weight_cache import trained_weight


class TrainedLayer(nn.Module):
    """A layer that multiplies in FP8 by weights that are being trained."""


class TrainedLinear(TrainedLayer, nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight: Weight = trained_weight(self.weight, False, self.training)
        y = weight.matmul(autocast_input(input).reshape(-1, input.shape[-1]), bias=self.bias)
        return y.view(*input.shape[:-1], y.shape[-1])


class TrainedExperts(TrainedLayer, QuantizedExperts):
    trained: frozenset[str] = frozenset()  # the names of the weights that multiply in FP8

    def _weight(self, name: str, held: dict[str, torch.Tensor] | None) -> Weight:
        if name not in self.trained:
            return super()._weight(name, held)
        weight: Weight = trained_weight(getattr(self, name), self.is_transposed, self.training)
        return weight


class TrainedRoutedExperts(TrainedExperts, RoutedExperts):
    pass


class TrainedBatchedExperts(TrainedExperts, BatchedExperts):
    pass


def is_injected(model: nn.Module) -> bool:
    """Whether any of its layers is ours: packed, or trained in FP8."""
    return any(isinstance(module, QuantizedLayer | TrainedLayer) for module in model.modules())


def start_training(module: nn.Module, name: str, kind: type[QuantizedLayer], transposed: bool) -> None:
    """Makes `module`, which would be quantized as a `kind`, multiply by its weight `name` in FP8."""
    if isinstance(module, nn.Linear):
        module.__class__ = TrainedLinear
        return
    ours = TrainedBatchedExperts if issubclass(kind, BatchedExperts) else TrainedRoutedExperts
    layer = convert(module, ours, transposed)
    assert isinstance(layer, TrainedExperts)
    layer.trained |= {name}
    layer.read_dtype = getattr(layer, name).dtype


def stop_training(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is TrainedLinear:
            module.__class__ = nn.Linear  # type: ignore[assignment]
        elif isinstance(module, TrainedExperts):
            module.trained = frozenset()
