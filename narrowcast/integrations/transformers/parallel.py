"""Keeps the ranks of a split model in step during `generate`, whoever calls it and whichever loop runs."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from transformers.generation.stopping_criteria import StoppingCriteriaList
from transformers.generation.utils import GenerationMixin

from ...module_inject.parallel import Group, expert_parallel_group, parallel_group, tensor_parallel_group
from ..patching import Stock, wrap


def _when(group_of: Callable[[Any], Group | None]) -> Callable[[Any], bool]:
    """A process without peers is spared the walk over the model, which every call would make."""
    return lambda model: dist.is_initialized() and dist.get_world_size() > 1 and group_of(model) is not None


@wrap(GenerationMixin, "generate", when=_when(parallel_group))
def _generate(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(stock).bind(model, *args, **kwargs)
    if expert_parallel_group(model):  # a rank that has finished must go on serving its experts
        call.arguments["synced_gpus"] = True
        return stock(*call.args, **call.kwargs)
    group: Any = tensor_parallel_group(model)
    _check_same_inputs(group, [value for value in (*args, *kwargs.values()) if torch.is_tensor(value)])
    with _first_ranks_random_numbers(group, model.device):
        return stock(model, *args, **kwargs)


@wrap(GenerationMixin, "_get_stopping_criteria", when=_when(tensor_parallel_group))
def _stopping_criteria(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    criteria = _FirstRanksCriteria(stock(model, *args, **kwargs))
    criteria.group = tensor_parallel_group(model)
    return criteria


class _FirstRanksCriteria(StoppingCriteriaList):
    """The first rank decides when to stop, since a criterion may read a clock or a flag."""

    group: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.group.broadcast(super().__call__(*args, **kwargs).to(torch.uint8)).bool()


@contextmanager
def _first_ranks_random_numbers(group: Group, device: torch.device) -> Iterator[None]:
    """Lends the other ranks the state of the first one's generator, so that all sample what it does."""
    generator = (
        torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    )
    own = generator.get_state()
    generator.set_state(group.broadcast(own.to(group.device, copy=True)).cpu())
    try:
        yield
    finally:
        if group.rank:
            generator.set_state(own)


def _check_same_inputs(group: Group, tensors: list[torch.Tensor]) -> None:
    """Compares the tokens and the masks, and the shapes of the rest."""
    own = [hash((*t.shape, *([] if t.is_floating_point() else t.flatten().tolist()))) for t in tensors]
    given = group.all_gather_object(sorted(own))
    if any(other != given[0] for other in given):
        raise ValueError(
            f"the {group.size} ranks of a tensor-parallel model got different prompts; give each the same"
        )
