"""Sends PEFT's own functions through our checks and layers, and makes them save and load whole adapters."""

import inspect
from typing import Any

from peft import PeftModel, peft_model
from peft.tuners.tuners_utils import BaseTuner
from torch import nn

from ...module_inject.layers import is_injected, quantized_layers
from ..deepspeed.moe import own_experts
from ..patching import Stock, wrap
from . import is_split_over_ranks, saving


@wrap(BaseTuner, "inject_adapter")
def _inject_adapter(
    stock: Stock, tuner: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    if not quantized_layers(model):
        return stock(tuner, model, adapter_name, *args, **kwargs)
    from .lora import adapting  # only a quantized model needs a PEFT that is new enough for this

    with adapting(tuner, model, tuner.peft_config[adapter_name]):
        return stock(tuner, model, adapter_name, *args, **kwargs)


@wrap(PeftModel, "save_pretrained", when=is_split_over_ranks)
def _save_pretrained(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(stock).bind(model, *args, **kwargs)
    call.apply_defaults()
    return saving.save_whole(stock, call)


@wrap(peft_model, "get_peft_model_state_dict")
def _get_state_dict(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(gathered := kwargs.get("state_dict"), saving.Gathered):
        return dict(gathered[kwargs["adapter_name"]])
    return stock(model, *args, **kwargs)


@wrap(peft_model, "set_peft_model_state_dict")
def _set_state_dict(stock: Stock, model: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    return stock(model, own_experts(model, tensors) if is_injected(model) else tensors, *args, **kwargs)
