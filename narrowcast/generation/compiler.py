"""Runs a decoder layer through torch.compile. Layers of one kind share their code."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import fx, nn

from ..module_inject.layers import TrainedLayer
from ..module_inject.walk import all_modules

MAX_FUSED_SORT = 512
# Each kind of layer, in each model of the process, compiles for a few batch sizes before the batch turns
# symbolic. A symbolic float would be a tensor on the host.
DYNAMO_SETTINGS = {"recompile_limit": 64, "specialize_float": True}


def is_enabled_on(device: torch.device) -> bool:
    return device.type == "cuda"


def compiles(model: Any, warn: Callable[[str, str], None]) -> bool:
    if not is_enabled_on(model.device):
        return False
    if is_trained := any(isinstance(module, TrainedLayer) for module in all_modules(model)):
        warn("torch.compile", "each matmul of a layer that trains in FP8 would break its graph")
    return not is_trained


def run_layer(layer: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def run_compiled_layer(layer: nn.Module, args: list[Any], kwargs: dict[str, Any], whole: bool = True) -> Any:
    """Unless it must trace `whole`, code that cannot be traced runs as it is, such as fla's kernels."""
    with torch._dynamo.config.patch(DYNAMO_SETTINGS):
        return _compiled(whole)(layer, args, kwargs)


@cache
def _compiled(whole: bool) -> Callable[..., Any]:
    return torch.compile(run_layer, backend=_backend, fullgraph=whole)


def _backend(graph: fx.GraphModule, inputs: list[Any]) -> Any:
    for node in graph.graph.nodes:
        if node.target is torch.topk or (node.op, node.target) == ("call_method", "topk"):
            node.op, node.target = "call_function", _topk
    graph.recompile()
    return _lower(graph, inputs)


def _lower(graph: fx.GraphModule, inputs: list[Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx  # slow to import

    return compile_fx(graph, inputs)


def _topk(
    input: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """`torch.topk` as a sort, which Inductor fuses with the router's softmax where topk takes two kernels."""
    if input.shape[dim] > MAX_FUSED_SORT:
        return torch.topk(input, k, dim, largest, sorted)
    values, indices = input.sort(dim=dim, descending=largest, stable=True)
    return values.narrow(dim, 0, k).contiguous(), indices.narrow(dim, 0, k).contiguous()
