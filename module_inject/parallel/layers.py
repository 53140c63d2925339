"""The layers that hold a shard. Their collectives are in `forward`, so a copy without hooks has them too."""

from typing import Any

import torch
from torch import nn

from ...ops.moe import Experts
from ..layers import QuantizedExperts, QuantizedLinear
from ..walk import all_modules
from .all_to_all import run_remote_experts
from .group import Group
from .shards import Style


class ParallelLayer(nn.Module):
    parallel_group: Group
    parallel_style: Style


class ParallelLinear(ParallelLayer, nn.Linear):
    """Some of a Linear layer's outputs, or of its inputs."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        group, style = self.parallel_group, self.parallel_style
        if style is Style.ROWWISE_SPLIT_INPUT:
            input = input.chunk(group.size, -1)[group.rank].contiguous()
        elif style is Style.GATHER_INPUT_AND_OUTPUT:
            input = group.all_gather(input).movedim(0, -2).flatten(-2)
        y = super().forward(input)
        if style in (Style.ROWWISE, Style.ROWWISE_SPLIT_INPUT):
            return group.all_reduce(y)
        return y if style is Style.COLWISE else group.all_gather(y).movedim(0, -2).flatten(-2)


class QuantizedParallelLinear(ParallelLinear, QuantizedLinear):
    pass


class TensorParallelExperts(ParallelLayer, QuantizedExperts):
    """Some of the experts, or a part of each. Every rank has every token."""

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.parallel_group.all_reduce(super().forward(*args, **kwargs))

    def _run(
        self, x: torch.Tensor, experts: Experts, ids: torch.Tensor, weights: torch.Tensor, scale_inputs: bool
    ) -> torch.Tensor:
        if self.parallel_style is Style.EXPERTS_BY_INDEX:  # an id past the last expert adds nothing
            count = experts.up.shape[0]
            first = self.parallel_group.rank * count
            ids = torch.where(ids < first, count, ids - first)
        return super()._run(x, experts, ids, weights, scale_inputs)


class ExpertParallelExperts(ParallelLayer, QuantizedExperts):
    """Some of the experts. Each rank has tokens of its own, and sends them to the experts that they chose."""

    def _run(
        self, x: torch.Tensor, experts: Experts, ids: torch.Tensor, weights: torch.Tensor, scale_inputs: bool
    ) -> torch.Tensor:
        return run_remote_experts(x, experts, ids, weights, scale_inputs, self.parallel_group)


def parallel_group(model: nn.Module, kinds: Any = ParallelLayer) -> Group | None:
    """The ranks over which `model` is split; by default, in either way."""
    return next((module.parallel_group for module in all_modules(model) if isinstance(module, kinds)), None)


def tensor_parallel_group(model: nn.Module) -> Group | None:
    """The ranks that run `model` together on the same tokens, if it is split so."""
    return parallel_group(model, (ParallelLinear, TensorParallelExperts))


def expert_parallel_group(model: nn.Module) -> Group | None:
    """The ranks that send each other tokens, if `model` is split so. They must make equally many passes."""
    return parallel_group(model, ExpertParallelExperts)
