"""Copies of a model's modules that share its tensors and are set up for decoding. The model never changes."""

import copy
from collections import OrderedDict
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import GradientCheckpointingLayer, PreTrainedConfig

from ..integrations.peft import base_model, lora_factors, make_traceable
from ..integrations.transformers import GENERATOR
from ..integrations.transformers import generation as hf
from ..module_inject.layers import GroupedLinear
from ..module_inject.walk import FORWARD_HOOKS, HOOKS
from ..ops import runtime
from . import attention
from .hf_cache import QuantizedCache


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def make_decode_copy(model: Any, attention_name: str) -> Any:
    """A copy without hooks, which uses the attention that is registered under that name."""
    result = _with_attention(model, attention_name)
    for module in result.modules():
        vars(module).pop("forward", None)  # which is bound to the original
        vars(module)["_parameters"] = dict(module._parameters.items())  # ZeRO-3's own class cannot be traced
        vars(module).update({kind: OrderedDict() for kind in HOOKS})
        make_traceable(module)
    for config in _configs(result):
        if vars(config).get("output_router_logits"):
            vars(config)["output_router_logits"] = False
    return result


class CastAdapters:
    """LoRA's factors in the model's 16 bits, which the decode GEMM needs. PEFT keeps them in fp32."""

    def __init__(self) -> None:
        self._casts: dict[torch.Tensor, torch.Tensor] = {}  # by the parameter

    def put_into(self, copy: Any) -> None:
        for factor in lora_factors(copy) if copy.device.type == "cuda" else ():
            for name, parameter in factor._parameters.items():
                if parameter is not None and parameter.dtype != copy.dtype:
                    if parameter not in self._casts:
                        self._casts[parameter] = parameter.detach().to(copy.dtype)
                    factor._parameters[name] = self._casts[parameter]

    def refresh(self) -> None:
        """Catches up with training."""
        if self._casts:
            torch._foreach_copy_(list(self._casts.values()), [each.detach() for each in self._casts])


def keep_experts_on_device(copy: Any) -> None:
    """Sets up a copy's experts for a graph. Only in one case does 16-bit grouped_mm not wait for the host."""
    if not (runtime.is_hopper(copy.device) and copy.dtype == torch.bfloat16):
        for config in _configs(copy):
            hf.avoid_grouped_mm(config)
    for block in copy.modules():
        if isinstance(router := getattr(block, "router", None), nn.Module) and _takes_counts_on_device(block):
            router.__class__ = _routing_on_device(type(router))  # type: ignore[arg-type]


def _takes_counts_on_device(block: nn.Module) -> bool:
    """Whether its experts are all GroupedLinear. One that is left in 16 bits splits its rows by a list."""
    others = [module for module in block.modules() if not isinstance(module, GroupedLinear)]
    is_mixed = any(getattr(module._parameters.get("weight"), "ndim", 0) == 3 for module in others)
    return not is_mixed and any(isinstance(module, GroupedLinear) for module in block.modules())


class _KeepTensors(TorchFunctionMode):
    """Makes `tolist` return the tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.tolist else func(*args, **kwargs or {})


@cache
def _routing_on_device(kind: Any) -> Any:
    """A router's class that leaves its experts' counts in a tensor, which GroupedLinear takes too.

    With a `forward` on each instance, each layer would compile anew.
    """

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _KeepTensors():
            return kind.forward(self, *args, **kwargs)

    return type(kind.__name__, (kind,), {"forward": forward})


def with_packed_attention(model: Any) -> Any:
    """A proxy for `model`, or for a PEFT model around it, for one call of `generate`.

    A pass of one token over a QuantizedCache runs on a copy that reads it packed, and any other pass on the
    model. So the model's config never changes, and other threads may use it meanwhile.
    """
    base = base_model(model)
    # Made at the first step, so that it has what PEFT and the prompt's pass have set up.
    packed = cache(partial(_with_attention, base, attention.UNCHECKED))

    def call(*args: Any, **kwargs: Any) -> Any:
        past, tokens = kwargs.get(hf.CACHE_KEY), kwargs.get("input_ids")
        if not isinstance(past, QuantizedCache) or tokens is None or tokens.shape[1] != 1:
            return base(*args, **kwargs)
        with patch.object(past, "is_read_packed", True):
            return packed()(*args, **kwargs)

    def proxy(module: nn.Module) -> Any:
        result = shallow_copy(module)
        if module is base:
            vars(result)["_call_impl"] = call
        for name, child in module.named_children():
            if base in child.modules():
                result._modules[name] = proxy(child)
        return result

    return proxy(model)


def _configs(model: nn.Module) -> list[PreTrainedConfig]:
    """The modules' configs, and the configs inside those."""
    found, holders = {}, list[Any](model.modules())
    for holder in holders:
        for value in vars(holder).values():
            if isinstance(value, PreTrainedConfig) and id(value) not in found:
                found[id(value)] = value
                holders.append(value)
    return list(found.values())


def _with_attention(model: Any, name: str) -> Any:
    result = _copy_modules(model, {})
    for config in _configs(result):
        hf.set_attention(config, name)
    return result


def _copy_modules(module: nn.Module, configs: dict[int, Any]) -> Any:
    result = shallow_copy(module)
    for name, value in vars(module).items():
        if isinstance(value, PreTrainedConfig):
            vars(result)[name] = copy.deepcopy(value, configs)
    for name, child in module._modules.items():
        result._modules[name] = None if child is None else _copy_modules(child, configs)
    return result


def shallow_copy(module: nn.Module) -> Any:
    """A copy with attributes of its own. It shares parameters and children, and its hooks get `module`."""
    result = object.__new__(type(module))
    vars(result).update(vars(module), _modules=dict(module._modules), _buffers=dict(module._buffers))
    vars(result).pop("_compiled_call_impl", None)  # which `module.compile()` binds to the original
    vars(result).pop(GENERATOR, None)  # which would then keep itself alive
    for kind in FORWARD_HOOKS:
        hooks = vars(module)[kind].items()
        vars(result)[kind] = OrderedDict((key, partial(_call_hook, hook, module)) for key, hook in hooks)
    return result


def _call_hook(hook: Any, module: nn.Module, _copy: nn.Module, *args: Any) -> Any:
    return hook(module, *args)
