"""Refuses to train a quantized model that has no adapters, of which little but the norms would learn."""

from torch import nn

from .config import BLOCK, ConfigError
from .layers import quantized_layers


def check_has_adapters(model: nn.Module) -> None:
    if not has_adapters(model):
        raise ConfigError(
            "quantized weights are frozen, so only the other parameters would be trained. Add adapters with "
            f'narrowcast.get_peft_model, or train the weights with "training": "fp8" in the {BLOCK} block, '
            'or say that this is meant with "training": "frozen"'
        )


def needs_adapters(model: nn.Module) -> bool:
    """Whether the model is packed, and no config has said how it is to be trained."""
    return any(layer.needs_adapters for layer in quantized_layers(model))


def has_adapters(model: nn.Module) -> bool:
    return any(hasattr(m, "peft_config") or hasattr(m, "adapter_layer_names") for m in model.modules())
