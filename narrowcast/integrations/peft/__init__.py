"""PEFT's LoRA on quantized layers. Only its modules import PEFT, which is optional."""

from typing import Any


def base_model(model: Any) -> Any:
    """The model inside a PEFT model. Any other is returned as it is."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model
