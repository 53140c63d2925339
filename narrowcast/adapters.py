"""`get_peft_model` and `load_adapter`: PEFT's LoRA on a quantized model."""

import os
from typing import Any

from torch import nn

from .injection import quantized_layers


def get_peft_model(model: nn.Module, lora_config: Any, adapter_name: str = "default") -> Any:
    """`peft.get_peft_model` for a quantized model, experts included. On an error the model is unchanged."""
    import peft  # which is optional

    _check_adaptable(model)
    return peft.get_peft_model(model, lora_config, adapter_name)


def load_adapter(
    model: nn.Module,
    directory: str | os.PathLike[str],
    adapter_name: str = "default",
    is_trainable: bool = False,
) -> Any:
    """`peft.PeftModel.from_pretrained` for a quantized model. An adapter that does not fit it is an error."""
    import peft

    from .integrations.peft.lora import undone_on_error

    directory = os.fspath(directory)
    if directory.startswith((".", "/")) and not os.path.isdir(directory):  # no name on the Hub starts so
        raise FileNotFoundError(f"there is no directory {directory}")
    _check_adaptable(model)
    with undone_on_error(model):
        return peft.PeftModel.from_pretrained(
            model, directory, adapter_name, is_trainable, strict_adapter_check="error"
        )


def _check_adaptable(model: nn.Module) -> None:
    if hasattr(model, "peft_config"):
        raise ValueError("this model has an adapter already; add others by its add_adapter or load_adapter")
    if not quantized_layers(model):
        raise ValueError(
            'this model has no packed weights; call narrowcast.inject first, without "training": "fp8"'
        )
