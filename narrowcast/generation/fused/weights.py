"""Reads a module as the matrices of the decode GEMM.

If the module does more than they say, NotImplementedError says why the GEMM cannot take its place.
"""

from typing import Any, NamedTuple

import torch
from torch import nn

from ...integrations.peft import unwrap_adapters
from ...module_inject.layers import QuantizedExperts, QuantizedLayer, QuantizedLinear, RoutedExperts
from ...module_inject.parallel import (
    Group,
    ParallelLinear,
    QuantizedParallelLinear,
    Style,
    TensorParallelExperts,
)
from ...ops.decode import Adapter, Matrix, unsupported_reason
from ...ops.gemm import GatedActivation, PackedWeight

LINEARS = (nn.Linear, QuantizedLinear, ParallelLinear, QuantizedParallelLinear)


class ExpertMatrices(NamedTuple):
    up: Matrix
    down: Matrix
    activation: GatedActivation
    group: Group | None  # whose ranks' results add up
    first_expert: int


def base_of(module: nn.Module) -> Any:
    """The module under any adapters."""
    return module.get_base_layer() if hasattr(type(module), "get_base_layer") else module  # type: ignore[operator]


def shape_of(module: nn.Module) -> torch.Size:
    """[outputs, inputs] of a Linear layer, as its caller on this rank sees them."""
    layer = base_of(module)
    shape = layer.storage["weight"].shape if isinstance(layer, QuantizedLayer) else layer.weight.shape
    if not isinstance(layer, ParallelLinear):
        return shape
    (outputs, inputs), ranks = shape, layer.parallel_group.size
    exchanged = {
        Style.COLWISE_GATHER_OUTPUT: (outputs * ranks, inputs),
        Style.ROWWISE_SPLIT_INPUT: (outputs, inputs * ranks),
        Style.GATHER_INPUT_AND_OUTPUT: (outputs * ranks, inputs // ranks),
    }
    return torch.Size(exchanged.get(layer.parallel_style, shape))


def packed_weight(module: nn.Module) -> PackedWeight | None:
    """The weight, if the module does nothing but multiply its input by that and add its bias."""
    if type(module) is not QuantizedLinear or module.storage["weight"].scheme.act_order:
        return None
    return module.packed_weight("weight")


def read_linear(
    module: nn.Module, dtype: torch.dtype, is_router: bool = False
) -> tuple[Matrix, Group | None]:
    """The matrix, and the ranks whose results add up. A router is any module with a weight."""
    layer, adapters = _without_adapters(module)
    if type(layer) not in LINEARS and not is_router:
        raise NotImplementedError(f"does not know {type(layer).__name__}")
    style = getattr(layer, "parallel_style", Style.COLWISE)
    if style not in (Style.COLWISE, Style.ROWWISE):
        raise NotImplementedError("does not exchange inputs or outputs")
    matrix = _matrix(layer, "weight", getattr(layer, "bias", None), adapters, dtype)
    return matrix, layer.parallel_group if style is Style.ROWWISE else None


def read_experts(module: nn.Module, dtype: torch.dtype) -> ExpertMatrices:
    layer, adapters = _without_adapters(module)
    is_split = isinstance(layer, TensorParallelExperts)
    if not isinstance(layer, RoutedExperts) or not (is_split or type(layer)._run is QuantizedExperts._run):
        raise NotImplementedError(f"does not know {type(layer).__name__}")
    if layer.fused_activation is None or len(layer.storage) < 2:
        raise NotImplementedError("needs experts with a gated activation, and both weights packed")
    up, down = (
        _matrix(layer, name, layer._parameters.get(f"{name}_bias"), adapters, dtype)
        for name in layer.weight_names
    )
    group, first = None, 0
    if isinstance(layer, TensorParallelExperts):
        group = layer.parallel_group
        first = group.rank * up.values.shape[0] * (layer.parallel_style is Style.EXPERTS_BY_INDEX)
    return ExpertMatrices(up, down, layer.fused_activation, group, first)


def _without_adapters(module: nn.Module) -> tuple[Any, dict[str, Adapter]]:
    layer, adapters = unwrap_adapters(module)
    if adapters and hasattr(layer, "parallel_group"):
        raise NotImplementedError("takes no adapter on a layer that is split over ranks")
    return layer, adapters


def _matrix(layer: Any, name: str, bias: Any, adapters: dict[str, Adapter], dtype: torch.dtype) -> Matrix:
    if isinstance(layer, QuantizedLayer):
        if layer.on_host is not None or name not in layer.storage:
            raise NotImplementedError("needs packed weights on the device")
        scheme = layer.storage[name].scheme
        if scheme.activations == "fp8" or scheme.kernel != "auto":
            raise NotImplementedError("leaves a layer to the kernel and the activations that its rule names")
    values = layer.quantized(name) if isinstance(layer, QuantizedLayer) else getattr(layer, name)
    matrix = Matrix(values, bias, adapters.get(name))
    if reason := unsupported_reason(matrix, dtype):
        raise NotImplementedError(reason)
    return matrix
