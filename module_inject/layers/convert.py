"""Converts a layer to a quantized one in place, and back.

Only its class changes, so its hooks, its other parameters and every reference to it live on.
"""

from torch import nn

from ..sharding import DTYPE_ANCHOR, whole_shape
from .activations import recognise_activation
from .base import MixedIn, Original, QuantizedLayer, mix_in
from .experts import QuantizedExperts
from .storage import CODES

PROBE_WIDTH = 64  # for an activation that works on any width
STORED_UNQUANTIZED = "narrowcast_unquantized"  # on a module: the weights that a quantized checkpoint left so
DEQUANTIZED = "narrowcast_dequantized"  # on a layer whose weights keep their quantization error


def convert(module: nn.Module, kind: type[QuantizedLayer], transposed: bool) -> QuantizedLayer:
    """Makes `module` a layer of `kind` in place. It holds nothing quantized yet."""
    if not isinstance(module, QuantizedLayer):
        original = Original(tuple(module._parameters), bool(getattr(module, "is_transposed", False)))
        if issubclass(kind, MixedIn):
            mix_in(module, kind)
        else:
            module.__class__ = kind
        module.__dict__.update(storage={}, is_transposed=transposed, original=original)
        if isinstance(module, QuantizedExperts):
            module.weight_names = module.weight_names_of(module)
            up = whole_shape(module.get_parameter(module.weight_names[0]))
            module.up_outputs = up[2 if transposed else 1] if len(up) == 3 else PROBE_WIDTH
            module.fused_activation = recognise_activation(module, module._activation, module.up_outputs)
            numbers = (name for name, value in vars(module).items() if type(value) in (int, float))
            module.activation_attributes = frozenset(("act_fn", "_apply_gate", *numbers))
    assert isinstance(module, QuantizedLayer)
    return module


def dequantize_model(model: nn.Module) -> None:
    """Gives the model its own classes back, with the values that its codes stood for, a weight at a time."""
    tied: dict[int, nn.Parameter] = {}  # by the id of the codes
    for module in model.modules():
        vars(module).pop(STORED_UNQUANTIZED, None)
        module._parameters.pop(DTYPE_ANCHOR, None)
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
            tied[key] = nn.Parameter(layer.dequantized(name).contiguous(), False)
        held[name] = tied[key]
    layer._parameters = {name: held[name] for name in layer.original.parameter_names}  # type: ignore[misc]
    vars(layer)[DEQUANTIZED] = True
    if layer.is_transposed != layer.original.says_transposed:
        del layer.is_transposed
    for name in ("storage", "original", "on_host"):
        vars(layer).pop(name, None)
