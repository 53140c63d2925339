"""Says why a graph could differ from a layer's own code."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.utils import output_capturing

from ...module_inject.layers import TrainedLayer
from ...module_inject.parallel import cut_of
from ...module_inject.sharding import is_sharded
from ...module_inject.walk import HOOKS
from .layer_call import LayerCall, Nest
from .pool import Tensors

CONSTANTS = (type(None), bool, int, float, str)


def unsupported_reason(call: LayerCall, inputs: Tensors) -> str | None:
    """What can change between calls without changing the layer's fingerprint."""
    if call.parameters and is_sharded(call.parameters[0]):
        return "ZeRO-3 moves its parameters"
    if recorded := output_capturing._active_collector.get():
        return f"the model records its {' and '.join(recorded)}"
    if any(map(_has_hook, call.modules)) or any(getattr(nn.modules.module, f"_global{k}") for k in HOOKS):
        return "it has a hook, or a forward of its own, which a replay would skip"
    if torch._C._autograd._top_saved_tensors_default_hooks(True):
        return "a hook takes its saved tensors"
    if torch._C._len_torch_dispatch_stack() or torch.is_anomaly_enabled():
        return "a dispatch mode or anomaly detection watches its ops"
    return _unsupported_values("takes", call.arguments, inputs, call.device)


def _has_hook(module: nn.Module) -> bool:
    """transformers leaves its recorders' hooks on, idle, once a call has asked for their outputs."""
    held = vars(module)
    hooks = (hook for kind in HOOKS for hook in held[kind].values())
    is_replaced = "forward" in held or held.get("_compiled_call_impl") is not None
    return is_replaced or any(getattr(hook, "__module__", "") != output_capturing.__name__ for hook in hooks)


def _unsupported_values(verb: str, nest: Nest, tensors: Tensors, device: torch.device) -> str | None:
    others = [value for value in nest.constants.values() if type(value) not in CONSTANTS]
    if others := others + [tensor for tensor in tensors if type(tensor) is not torch.Tensor]:
        return f"it {verb} a {type(others[0]).__name__}"
    return f"it {verb} a tensor on another device" if any(t.device != device for t in tensors) else None


def probe(call: LayerCall, inputs: Tensors) -> tuple[Nest, Tensors, list[bool]]:
    """Runs the layer, and returns its outputs and which operands they depend on. Raises if no graph can."""
    for module in call.modules:
        if cut_of(module) or getattr(module, "on_host", None) or isinstance(module, TrainedLayer):
            raise NotImplementedError("its weights are split, offloaded or trained in FP8")
    state = [*call.layer.parameters(), *call.layer.buffers()]
    if any(type(tensor) not in (torch.Tensor, nn.Parameter) for tensor in state):
        raise NotImplementedError("it holds a subclass of Tensor")
    operands = call.operands(inputs)
    with _SideEffects(call.device, [*state, *inputs]):
        nest, outputs = call.run(operands)
    if reason := _unsupported_values("returns", nest, outputs, call.device):
        raise NotImplementedError(reason)
    leaves = set(_leaves(outputs))
    if leaves - set(operands):
        raise NotImplementedError("it trains a tensor that is neither its input nor its parameter")
    return nest, outputs, [operand in leaves for operand in operands]


def _leaves(outputs: Tensors) -> Iterator[torch.Tensor]:
    nodes = [torch.autograd.graph.get_gradient_edge(t).node for t in outputs if t.requires_grad]
    seen: set[Any] = {None}
    for node in nodes:
        if node not in seen:
            seen.add(node)
            nodes += (following for following, _ in node.next_functions)  # type: ignore[misc]
            if hasattr(node, "variable"):
                yield node.variable


class _SideEffects(TorchDispatchMode):
    """Raises ahead of an op that a trial must not run, or that a replay would not repeat."""

    def __init__(self, device: torch.device, state: Tensors) -> None:
        super().__init__()
        self._device, self._state = device, {tensor.untyped_storage() for tensor in state}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in op.namespace:
            raise NotImplementedError("it communicates with other ranks")
        if any(tensor.untyped_storage() in self._state for tensor in _written(op, args, kwargs)):
            raise NotImplementedError("it writes to its inputs, parameters or buffers")
        devices = {t.device for t in tree_leaves(args) if isinstance(t, torch.Tensor) and t.ndim}
        kinds = {device.type for device in (*devices, kwargs.get("device")) if device}
        if {"cpu", "cuda"} <= kinds:
            raise NotImplementedError("it copies between the host and the GPU")
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if is_random and (self._device.type not in kinds or kwargs.get("generator")):
            raise NotImplementedError("it draws from another generator than its GPU's")
        return op(*args, **kwargs)


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> Tensors:
    if op.overloadpacket is torch.ops.aten.set_:  # as in PEFT's adapter on a router; no value changes
        return []
    schema = op._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    written = tree_leaves(
        [given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]
    )
    return [tensor for tensor in written if tensor is not None]
