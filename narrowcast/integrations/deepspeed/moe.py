"""Packed experts and adapters in `deepspeed.moe`, which splits a layer's experts over ranks.

Each rank numbers its own experts from 0, and an adapter's file numbers them all.
"""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import distributed, nn

from ...module_inject.config import ConfigError
from ...module_inject.planning import planned_steps
from ...module_inject.settings import Settings
from ..ranks import from_each_rank, start_alone_if_not_launched

Tensors = dict[str, torch.Tensor]
EXPERTS = ".deepspeed_moe.experts.deepspeed_experts."
EXPERT_KEY = re.compile(rf"(.*?){re.escape(EXPERTS)}(\d+)(\..*)")  # the layer, the expert and the rest
LOADED_AS = "narrowcast_ep_rank"  # on a layer: the rank for which adapters were picked from a file


def check_packed_experts(model: nn.Module, settings: Settings) -> None:
    """Refuses the ZeRO stages that cannot train around experts which are packed, or are about to be."""
    from deepspeed.moe.utils import is_moe_param

    if not (stage := settings.stage) or settings.block.training == "fp8" or not moe_layers(model):
        return
    sites = [site for step in planned_steps(model, settings) for site in step.sites]
    if not (sites := [site for site in sites if EXPERTS in f".{site.name}"]):
        return
    replaced = {id(site.module._parameters.get(site.attribute)) for site in sites}  # if not yet packed
    if not any(is_moe_param(p) and p.requires_grad and id(p) not in replaced for p in model.parameters()):
        problem, stages = "needs something to train in the experts, such as biases or adapters", "0"
    elif stage == 3:
        problem, stages = "does not take deepspeed.moe", "0 or 1"
    elif stage == 2 and split_layers(model):
        problem, stages = "would load the first rank's frozen experts into every rank on resuming", "0 or 1"
    else:
        return
    raise ConfigError(f'ZeRO stage {stage} {problem}; use stage {stages}, or "training": "fp8" up to stage 2')


def moe_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if "deepspeed_moe" in module._modules}


def split_layers(model: nn.Module) -> dict[str, Any]:
    """The MoE layers whose experts are split over ranks, by name."""
    return {name: layer for name, layer in moe_layers(model).items() if getattr(layer, "ep_size", 1) > 1}


def has_experts_elsewhere(model: nn.Module) -> bool:
    """Whether `deepspeed.moe` or AutoEP sends tokens to other ranks in each forward pass."""
    layers = (module for module in model.modules() if type(module).__module__.startswith("deepspeed."))
    return any(getattr(layer, "ep_size", 1) > 1 for layer in layers)


def all_experts(model: nn.Module, tensors: Tensors) -> Tensors:
    """This rank's `tensors`, and the other ranks' for their experts. Every rank must make the call."""
    result = dict(tensors)
    for (name, layer), own in take_experts(model, result).items():
        first, group = _ep_rank(layer) * layer.num_local_experts, layer.deepspeed_moe.ep_group
        parts = from_each_rank({(first + i, rest): t for (i, rest), t in own.items()}, group)
        result |= {f"{name}{EXPERTS}{i}{rest}": t for part in parts for (i, rest), t in part.items()}
    return result


def own_experts(model: nn.Module, tensors: Tensors) -> Tensors:
    """A file's `tensors` without the other ranks' experts."""
    result = dict(tensors)
    for (name, layer), saved in take_experts(model, result).items():
        count, first = layer.num_local_experts, 0
        if any(i >= count for i, _ in saved):  # or else the file is one rank's, as PEFT by itself saves it
            vars(layer)[LOADED_AS] = _ep_rank(layer)
            first = _ep_rank(layer) * count
        others = set(range(layer.num_experts)) - set(range(first, first + count))
        result |= {
            f"{name}{EXPERTS}{i - first}{rest}": t for (i, rest), t in saved.items() if i not in others
        }
    return result


def check_loaded_for_these_ranks(model: nn.Module) -> None:
    """Refuses adapters that were loaded for other experts than the engine's groups give this rank."""
    for name, layer in split_layers(model).items():
        if vars(layer).get(LOADED_AS, _ep_rank(layer)) != _ep_rank(layer):
            raise ConfigError(
                f"the config gives this rank other experts of {name} than those whose adapters were loaded; "
                "before loading, call set_deepspeed_parallelism(True) on each MoE layer"
            )


def take_experts(model: nn.Module, tensors: Tensors) -> dict[tuple[str, Any], dict[tuple[int, str], Any]]:
    """Removes those of split experts from `tensors`, and returns them by layer."""
    layers, taken = split_layers(model), defaultdict[Any, Any](dict)
    for key in list(tensors):
        if (match := EXPERT_KEY.fullmatch(key)) and (name := match[1]) in layers:
            taken[name, layers[name]][int(match[2]), match[3]] = tensors.pop(key)
    return taken


def _ep_rank(layer: Any) -> int:
    if (group := layer.deepspeed_moe.ep_group) is not None:
        return distributed.get_rank(group)
    start_alone_if_not_launched()
    import deepspeed

    deepspeed.init_distributed()
    return int(distributed.get_rank() % layer.ep_size)  # DeepSpeed's order, unless the config reverses it
