"""Reads the factors of a LoRA layer, for kernels that compute it themselves."""

from typing import Any

from peft.tuners.lora import layer as stock

from ...ops.decode import Adapter
from .lora import ParamWrapper, TraceableParamWrapper


def active_adapter(layer: Any) -> Adapter | None:
    """Views of the parameters, which follow their training. Raises if they are not all that it adds."""
    if type(layer) not in (stock.Linear, ParamWrapper, TraceableParamWrapper):
        raise NotImplementedError(f"does not know PEFT's {type(layer).__name__}")
    names = [] if layer.disable_adapters else [n for n in layer.active_adapters if n in layer.lora_A]
    if not names and not layer.merged:
        return None
    if layer.merged or len(names) > 1 or names[0] in layer.lora_variant or layer.lora_bias[names[0]]:
        raise NotImplementedError("takes one plain LoRA adapter at a time")
    (name,) = names
    a, b = layer.lora_A[name].weight, layer.lora_B[name].weight
    if isinstance(layer, ParamWrapper):
        a, b = layer.factors_of(name)
        b = b.mT
    return Adapter(a, b, layer.scaling[name])
