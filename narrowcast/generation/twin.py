"""A second tree of modules over a model's own tensors, set up for decoding. The model is never changed."""

import copy
from collections import OrderedDict
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from ..ops import launch
from . import compiler
from .cache import FixedCache

PLAIN = (bool, int, float, str, list, tuple, dict, torch.dtype)
CONTAINERS = frozenset(vars(nn.Module())) - {"training"}


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def make_twin(model: Any, compiled: bool, attention: str) -> Any:
    configs: dict[int, Any] = {}
    twin = _copy_modules(model, configs)
    # transformers also decodes with batched_mm. Only in this one case does grouped_mm stay on the device.
    can_group = launch.is_hopper(model.device) and model.dtype == torch.bfloat16
    for config in configs.values():
        if isinstance(config, PreTrainedConfig):
            settings = vars(config)
            settings["_attn_implementation_internal"] = attention
            if settings.get("_experts_implementation_internal") == "grouped_mm" and not can_group:
                settings["_experts_implementation_internal"] = "batched_mm"
            if settings.get("output_router_logits"):
                settings["output_router_logits"] = False
    run = compiler.run_compiled_layer if compiled else compiler.run_layer
    for index, layer in enumerate(decoder_layers(twin)):
        vars(layer)["forward"] = partial(_with_its_own_cache, run, layer, index)
    return twin


def fingerprint(model: Any) -> list[Any]:
    """What a twin or a graph holds fixed: modules, addresses, and settings such as the active adapter."""
    facts: list[Any] = [repr(vars(model.config)), torch.is_inference_mode_enabled()]
    for module in model.modules():
        settings = [v for name, v in vars(module).items() if name not in CONTAINERS and isinstance(v, PLAIN)]
        tensors = [t for t in (*module._parameters.values(), *module._buffers.values()) if t is not None]
        facts += id(module), type(module), repr(settings), [(t.data_ptr(), t.dtype, t.shape) for t in tensors]
    return facts


def _copy_modules(module: nn.Module, configs: dict[int, Any]) -> nn.Module:
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.deepcopy(value, configs) if isinstance(value, PreTrainedConfig) else value
    twin._modules = {
        name: None if child is None else _copy_modules(child, configs)
        for name, child in module._modules.items()
    }
    twin._forward_hooks, twin._forward_pre_hooks = OrderedDict(), OrderedDict()  # only idle ones get here
    return twin


def _with_its_own_cache(run: Any, layer: nn.Module, index: int, /, *args: Any, **kwargs: Any) -> Any:
    def narrow(given: Any) -> Any:
        return given.layers[index] if isinstance(given, FixedCache) else given

    return run(layer, [narrow(given) for given in args], {name: narrow(v) for name, v in kwargs.items()})
