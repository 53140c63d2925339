"""Keeps this rank's part of each layer, as soon as the pipeline has finished the whole of it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...ops.quant import Slicing
from ..config import ConfigError
from ..layers import BatchedExperts, QuantizedExperts, QuantizedLayer, make_sparse, mix_in, packed_tensors
from .group import Group
from .layers import ExpertParallelExperts, ParallelLinear, QuantizedParallelLinear, TensorParallelExperts
from .shards import CUT, Cut, Style, cut_of, mark_shards, shard_index


def split_layer(
    cuts: Mapping[nn.Module, Cut], group: Group, has_packed_shards: bool, layer: nn.Module
) -> None:
    """The pipeline's sink. A weight is quantized whole and then cut, so its codes are one process's.

    If the layer `has_packed_shards`, those have been cut already, and only the rest is left.
    """
    make_sparse(layer)  # which tries a block out on all its experts
    for module in layer.modules():
        if module in cuts and cut_of(module) is None:
            split_module(module, replace(cuts[module], group=group), has_packed_shards)
    mark_shards(layer)


def split_module(module: Any, cut: Cut, has_packed_shards: bool = False) -> None:
    """Cuts the parameters in place, since an optimizer may hold them."""
    needs_ids = cut.style in (Style.EXPERTS_BY_INDEX, Style.EXPERT_PARALLEL)
    if needs_ids and isinstance(module, BatchedExperts) and not module.is_routed:
        raise ConfigError(f"{type(module).__name__} is not told its tokens' experts; shard it with ZeRO-3")
    for name, slicing in cut.slicings.items():
        if slicing and isinstance(module, QuantizedLayer) and name in module.storage:
            if not has_packed_shards:
                _keep_packed_shard(module, name, slicing, shard_index(slicing, cut.group))
        elif slicing:
            tensor = getattr(module, name)
            tensor.data = slicing.take(tensor.data, shard_index(slicing, cut.group))
        elif cut.group.rank:
            getattr(module, name).data = torch.zeros_like(getattr(module, name))
    vars(module).update(cut.attributes, **{CUT: cut})
    if cut.style is None:
        return
    if isinstance(module, QuantizedExperts):
        mix_in(module, ExpertParallelExperts if cut.style is Style.EXPERT_PARALLEL else TensorParallelExperts)
    else:
        module.__class__ = QuantizedParallelLinear if isinstance(module, QuantizedLayer) else ParallelLinear
    vars(module).update(parallel_group=cut.group, parallel_style=cut.style)


def _keep_packed_shard(layer: QuantizedLayer, name: str, slicing: Slicing, index: int) -> None:
    shard = slicing.take_quantized(layer.quantized(name), index)
    for suffix, tensor in packed_tensors(shard).items():
        getattr(layer, name + suffix).data = tensor
    layer.storage[name] = layer.storage[name]._replace(shape=shard.shape, scales_dtype=shard.scales.dtype)
