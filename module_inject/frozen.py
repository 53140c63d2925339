"""Refuses to train a quantized model that has no adapters, of which little but the norms would learn."""

import sys
import traceback

from torch import nn

from .config import BLOCK, ConfigError


def check_has_adapters(model: nn.Module) -> None:
    if not any(hasattr(m, "peft_config") or hasattr(m, "adapter_layer_names") for m in model.modules()):
        raise ConfigError(
            "quantized weights are frozen, so only the other parameters would be trained. Add adapters with "
            f'narrowcast.get_peft_model, or train the weights with "training": "fp8" in the {BLOCK} block, '
            'or say that this is meant with "training": "frozen"'
        )


def check_trainers_model(layer: nn.Module) -> None:
    """Checks the model that transformers' Trainer is now training, if any, and if `layer` is part of it.

    The Trainer tells a model nothing but to enter training mode, as any caller may, so the stack must tell.
    """
    if (loaded := sys.modules.get("transformers.trainer")) is None:
        return
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is loaded.Trainer.train.__code__:
            model = frame.f_locals["self"].model
            if layer in model.modules():
                check_has_adapters(model)
