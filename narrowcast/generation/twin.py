"""A second tree of modules over a model's own tensors, set up for decoding. The model is never changed."""

import copy
from collections import OrderedDict
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from ..ops import runtime
from . import compiler
from .cache import FixedCache

PLAIN = (bool, int, float, str, list, tuple, set, dict, torch.dtype)
CONTAINERS = frozenset(vars(nn.Module())) - {"training"}


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def make_twin(model: Any, compiled: bool, attention: str) -> Any:
    twin = with_attention(model, attention)
    # transformers also decodes with batched_mm. Only in this one case does grouped_mm stay on the device.
    can_group = runtime.is_hopper(model.device) and model.dtype == torch.bfloat16
    for module in twin.modules():
        module._forward_hooks.clear()  # only idle ones get here
        module._forward_pre_hooks.clear()
    for settings in map(vars, _configs(twin)):
        if settings.get("_experts_implementation_internal") == "grouped_mm" and not can_group:
            settings["_experts_implementation_internal"] = "batched_mm"
        if settings.get("output_router_logits"):
            settings["output_router_logits"] = False
    run = compiler.run_compiled_layer if compiled else compiler.run_layer
    for index, layer in enumerate(decoder_layers(twin)):
        vars(layer)["forward"] = partial(_with_its_own_cache, run, layer, index)
    return twin


def with_attention(model: Any, attention: str) -> Any:
    """A copy with configs of its own that name `attention`. Its hooks are given the model's own modules."""
    twin = _copy_modules(model, {})
    for config in _configs(twin):
        vars(config)["_attn_implementation_internal"] = attention
    return twin


def shallow_copy(module: nn.Module) -> Any:
    """The copy shares the parameters and the children. Changing its attributes leaves `module` as it is."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=dict(module._modules), _buffers=dict(module._buffers))
    vars(twin).pop("_compiled_call_impl", None)  # which `module.compile()` binds to the original
    for kind in ("_forward_pre_hooks", "_forward_hooks"):
        hooks = vars(module)[kind].items()
        vars(twin)[kind] = OrderedDict((key, partial(_call_hook, hook, module)) for key, hook in hooks)
    return twin


def fingerprint(model: Any) -> list[Any]:
    """What a twin or a graph holds fixed: modules, addresses, and settings such as the active adapter."""
    facts: list[Any] = [torch.is_inference_mode_enabled(), *(repr(vars(c)) for c in _configs(model))]
    for module in model.modules():
        held = chain(vars(module).items(), module._parameters.items(), module._buffers.items())
        facts += id(module), type(module), type(module).forward
        facts += [(name, _fact(value)) for name, value in held if name not in CONTAINERS]
    return facts


def _fact(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        # A kernel takes a scalar on the host by value.
        scalar = repr(value) if value.is_cpu and value.ndim == 0 else None
        return value.data_ptr(), value.dtype, value.shape, value.stride(), scalar
    if isinstance(value, PLAIN):
        return repr(value)
    return value if callable(value) else id(value)  # a method is bound anew at each lookup


def _configs(model: nn.Module) -> list[PreTrainedConfig]:
    """The modules' configs, and the configs inside those."""
    found, holders = {}, list[Any](model.modules())
    for holder in holders:
        for value in vars(holder).values():
            if isinstance(value, PreTrainedConfig) and id(value) not in found:
                found[id(value)] = value
                holders.append(value)
    return list(found.values())


def _copy_modules(module: nn.Module, configs: dict[int, Any]) -> nn.Module:
    twin: nn.Module = shallow_copy(module)
    for name, value in vars(module).items():
        if isinstance(value, PreTrainedConfig):
            vars(twin)[name] = copy.deepcopy(value, configs)
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else _copy_modules(child, configs)
    return twin


def _call_hook(hook: Any, module: nn.Module, twin: nn.Module, *args: Any) -> Any:
    return hook(module, *args)


def _with_its_own_cache(run: Any, layer: nn.Module, index: int, /, *args: Any, **kwargs: Any) -> Any:
    def narrow(given: Any) -> Any:
        return given.layers[index] if isinstance(given, FixedCache) else given

    return run(layer, [narrow(given) for given in args], {name: narrow(v) for name, v in kwargs.items()})
