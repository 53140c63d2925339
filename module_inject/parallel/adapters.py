"""Splits the LoRA factors of experts as their layer is split.

PEFT makes and loads them whole, so a seed or a file gives the same adapter on any number of ranks.
"""

from typing import Any

from torch import nn

from ...ops.quant import Slicing
from .layers import ExpertParallelExperts
from .shards import CUT, Cut, cut_of, mark_shards, shard_index
from .splitter import split_module


def split_adapters(model: nn.Module) -> None:
    """Splits those that are still whole."""
    wrappers: list[Any] = [module for module in model.modules() if "lora_A" in module._modules]
    for wrapper in wrappers:
        if isinstance(experts := wrapper.get_base_layer(), ExpertParallelExperts):
            group = experts.parallel_group
            for name in wrapper.lora_A:
                # A is [experts x rank, in], and B is [out, rank x experts].
                _split(wrapper.lora_A[name], Cut({"weight": Slicing(0, group.size)}, group=group))
                _split(
                    wrapper.lora_B[name],
                    Cut({"weight": Slicing(1, group.size, wrapper.r[name])}, group=group),
                )
            mark_shards(wrapper)


def _split(factor: nn.Module, cut: Cut) -> None:
    if cut_of(factor) is None:
        split_module(factor, cut)
        factor.register_load_state_dict_pre_hook(_take_own_shard)


def _take_own_shard(factor: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    cut, key = vars(factor)[CUT], f"{prefix}weight"
    slicing = cut.slicings["weight"]
    if key in state_dict and state_dict[key].shape == slicing.whole_shape(factor.weight.shape):
        state_dict[key] = slicing.take(state_dict[key], shard_index(slicing, cut.group))
