"""`get_peft_model` and `load_adapter`: PEFT's LoRA on a quantized model."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from .injection import quantized_layers
from .module_inject.sharding import is_sharded


def get_peft_model(model: nn.Module, lora_config: Any, adapter_name: str = "default") -> Any:
    """`peft.get_peft_model` for a quantized model, experts included. On an error the model is unchanged."""
    import peft  # which is optional

    return _adapt(model, lora_config, partial(peft.get_peft_model, model, lora_config, adapter_name))


def load_adapter(
    model: nn.Module,
    directory: str | os.PathLike[str],
    adapter_name: str = "default",
    is_trainable: bool = False,
) -> Any:
    """`peft.PeftModel.from_pretrained` for a quantized model. An adapter that does not fit it is an error."""
    import peft

    directory = os.fspath(directory)
    if directory.startswith((".", "/")) and not os.path.isdir(directory):  # no name on the Hub starts so
        raise FileNotFoundError(f"there is no directory {directory}")
    config = peft.PeftConfig.from_pretrained(directory)
    load = partial(peft.PeftModel.from_pretrained, model, directory, adapter_name, is_trainable, config)
    return _adapt(model, config, partial(load, strict_adapter_check="error"))


def _adapt(model: nn.Module, config: Any, wrap: Callable[..., Any]) -> Any:
    from .module_inject.lora import LoraModel, adapting

    if hasattr(model, "peft_config"):
        raise ValueError("this model has an adapter already; add others by its add_adapter or load_adapter")
    if not quantized_layers(model):
        raise ValueError(
            'this model has no packed weights; call narrowcast.inject first, without "training": "fp8"'
        )
    # PEFT keeps adapters in fp32, and the engine casts them unless the model is sharded already.
    in_fp32 = not is_sharded(*model.parameters())
    with _undone_on_error(model), adapting(model, config):
        adapted = wrap(autocast_adapter_dtype=in_fp32)
    adapted.base_model.__class__ = LoraModel
    return adapted


@contextmanager
def _undone_on_error(model: nn.Module) -> Iterator[None]:
    """PEFT finds some mistakes only after it has wrapped layers and frozen the rest."""
    children = [(module, dict(module._modules)) for module in model.modules()]
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        yield
    except Exception:
        for module, modules in children:
            module._modules = modules
        for parameter in trainable:
            parameter.requires_grad_()
        vars(model).pop("peft_config", None)
        raise
