"""Loads a split model: a weight is read and quantized by one rank, which sends the others their shards.

A shard alone cannot be read: a row's scale depends on the whole row, and a digest on the whole tensor.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from ..ops import QuantizedTensor
from .apply import Source
from .layers import quantized_layers
from .parallel import Group, shard_index
from .planning import Split, Step
from .quantizers import quantize_weight, relative_error


class _Outcome(NamedTuple):
    """What a rank tells the others of the weight that it has read."""

    shard: QuantizedTensor | None = None  # on the meta device
    relative_error: float | None = None
    failure: Exception | None = None


class ScatteringSource:
    """The pipeline's source, whose packed weights are this rank's shards.

    It works in rounds of weights of one kind, from successive layers, with one weight for each rank.
    """

    def __init__(self, source: Source, split: Split, group: Group) -> None:
        self._source, self._split, self._group = source, split, group
        self.peek, self.skip = source.peek, source.skip
        kinds = defaultdict(list)
        for step in split.plan.steps:
            if slicing := split.slicing_of(step.site):
                kinds[step.site.shape, step.scheme, slicing].append(step)
        rounds = [
            steps[i : i + group.size] for steps in kinds.values() for i in range(0, len(steps), group.size)
        ]
        self._round_of = {step.site: steps for steps in rounds for step in steps}
        self._received: dict[object, QuantizedTensor] = {}  # by site
        self._errors: dict[tuple[nn.Module, str], float | None] = {}

    def load_weight(self, step: Step) -> QuantizedTensor | None:
        if (site := step.site) not in self._round_of:
            return self._source.load_weight(step)
        if site not in self._received:
            self._run_round(self._round_of[site])
        return self._received.pop(site)

    def load_rest(self, layer: nn.Module) -> None:
        self._source.load_rest(layer)
        for module in quantized_layers(layer):
            for name, held in module.storage.items():
                error = self._errors.pop((module, name), held.relative_error)
                module.storage[name] = held._replace(relative_error=error)

    def _run_round(self, steps: list[Step]) -> None:
        group, shards, own = self._group, list[QuantizedTensor](), _Outcome()
        if group.rank < len(steps):
            try:
                shards, error = self._read_and_cut(steps[group.rank])
                own = _Outcome(shards[0].to("meta"), error)
            except (ValueError, OSError) as failure:  # of the checkpoint, so every rank reports it
                own = _Outcome(failure=failure)
        outcomes: list[_Outcome] = group.all_gather_object(own)
        if first_failure := next((each.failure for each in (own, *outcomes) if each.failure), None):
            raise first_failure

        blank: Any = outcomes[0].shard
        fields = {
            name: self._exchange([getattr(shard, name) for shard in shards], like, len(steps))
            for name, like in vars(blank).items()
            if torch.is_tensor(like)
        }
        for rank, step in enumerate(steps):
            site = step.site
            self._source.skip(step)
            self._received[site] = replace(blank, **{name: each[rank] for name, each in fields.items()})
            self._errors[site.module, site.attribute] = outcomes[rank].relative_error

    def _read_and_cut(self, step: Step) -> tuple[list[QuantizedTensor], float | None]:
        """Each rank's shard, and the error of quantizing if that was done here."""
        site, group = step.site, self._group
        blank, error = site.parameter, None
        if (q := self._source.load_weight(step)) is None:
            weight = site.stored_view().to(self._split.plan.device).contiguous()
            setattr(site.module, site.attribute, blank)
            q = quantize_weight(weight, step.scheme)
            error = relative_error(weight, q)
            del weight
        slicing: Any = self._split.slicing_of(site)
        indexes = (shard_index(slicing, replace(group, rank=rank)) for rank in range(group.size))
        q = q.to(group.device)
        return [slicing.take_quantized(q, index) for index in indexes], error

    def _exchange(self, tensors: list[torch.Tensor], like: torch.Tensor, senders: int) -> list[Any]:
        """Sends each rank one of `tensors`, if there are any, and returns those of the first `senders`."""
        group = self._group
        rows = torch.stack(tensors) if tensors else like.new_empty(0, *like.shape, device=group.device)
        sent, received = (
            [int(bool(tensors))] * group.size,
            [int(rank < senders) for rank in range(group.size)],
        )
        return [row.to("cpu", copy=True) for row in group.all_to_all(rows, sent, received)]
