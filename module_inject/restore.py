"""Turns a quantized model back into one of its own classes, holding the values that its codes stood for."""

from torch import nn

from .. import ops
from .discovery import STORED_UNQUANTIZED
from .layers import MixedIn, QuantizedLayer
from .storage import CODES

DEQUANTIZED = (
    "narrowcast_dequantized"  # marks a layer whose weights keep their rounding, so saving is careful
)


def dequantize_model(model: nn.Module) -> None:
    """In place, and a weight at a time."""
    tied: dict[int, nn.Parameter] = {}  # by the id of the codes
    for module in model.modules():
        vars(module).pop(STORED_UNQUANTIZED, None)
        module._parameters.pop("narrowcast_dtype", None)  # put there for ZeRO-3
        if isinstance(module, QuantizedLayer):
            _dequantize_layer(module, tied)
        if isinstance(module, MixedIn):
            module.__class__ = type(module).__bases__[-1]
        elif isinstance(module, QuantizedLayer):
            module.__class__ = nn.Linear  # type: ignore[assignment]


def _dequantize_layer(layer: QuantizedLayer, tied: dict[int, nn.Parameter]) -> None:
    held = layer._parameters | layer.host_tensors()
    for name in layer.storage:
        if (key := id(held[name + CODES])) not in tied:
            weight = ops.dequantize(layer.quantized(name).to(getattr(layer, name).device), layer.read_dtype)
            tied[key] = nn.Parameter(weight.mT.contiguous() if layer.is_transposed else weight, False)
        held[name] = tied[key]
    layer._parameters = {name: held[name] for name in layer.original.parameter_names}  # type: ignore[misc]
    vars(layer)[DEQUANTIZED] = True
    if layer.is_transposed != layer.original.says_transposed:
        del layer.is_transposed
    for name in ("storage", "original", "on_host"):
        vars(layer).pop(name, None)
