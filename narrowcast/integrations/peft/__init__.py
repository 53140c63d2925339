"""PEFT's LoRA on quantized layers. Only its modules import PEFT, which is optional."""

from typing import Any

from ...module_inject.layers import is_injected
from ...module_inject.parallel import parallel_group
from ...module_inject.sharding import is_sharded
from ...ops.decode import Adapter
from ..deepspeed.moe import split_layers


def base_model(model: Any) -> Any:
    """The model inside a PEFT model. Any other is returned as it is."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_split_over_ranks(model: Any) -> bool:
    """Whether it is an injected PEFT model of which a rank holds only a part."""
    is_ours = base_model(model) is not model and is_injected(model)
    return is_ours and (is_sharded(*model.parameters()) or bool(split_layers(model) or parallel_group(model)))


def make_traceable(module: Any) -> None:
    """Changes a module of a decode copy that is PEFT's adapter on one matrix which no Linear holds."""
    is_stock = (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "ParamWrapper")
    if is_stock and module.get_param().ndim == 2 and module.base_layer is module.get_base_layer():
        from .lora import TraceableParamWrapper

        module.__class__ = TraceableParamWrapper


def lora_factors(model: Any) -> list[Any]:
    """The Linear layers that hold an A or a B."""
    return [
        module for name, module in model.named_modules() if name.split(".")[-2:-1] in (["lora_A"], ["lora_B"])
    ]


def unwrap_adapters(module: Any) -> tuple[Any, dict[str, Adapter]]:
    """The module under PEFT's wrappers, and views of the active adapters, by the weight that each adds to."""
    adapters = {}
    while hasattr(type(module), "get_base_layer"):
        from .factors import active_adapter

        if adapter := active_adapter(module):
            adapters[getattr(module, "parameter_name", "weight")] = adapter
        module = module.base_layer
    return module, adapters
