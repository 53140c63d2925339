"""Keeps PyTorch's running average of a model (EMA, SWA) from averaging codes and scales as numbers."""

from torch import nn
from torch.optim.swa_utils import AveragedModel

from ..module_inject.layers import quantized_layers
from .patching import Stock, wrap


@wrap(AveragedModel, "update_parameters", when=lambda averaged: bool(quantized_layers(averaged)))
def _update_parameters(stock: Stock, averaged: AveragedModel, model: nn.Module) -> None:
    """Packed weights are frozen, so each is its own average. They are hidden from the update."""
    layers = {layer: layer._parameters for layer in (*quantized_layers(averaged), *quantized_layers(model))}
    try:
        for layer, held in layers.items():
            layer._parameters = {name: p for name, p in held.items() if p is None or p.is_floating_point()}
        stock(averaged, model)
    finally:
        for layer, held in layers.items():
            layer._parameters = held
