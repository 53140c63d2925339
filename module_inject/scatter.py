"""Loads a split model: a weight is read and quantized by one rank, which sends the others their shards.

A shard alone cannot be read: a row's scale depends on the whole row, and a digest on the whole tensor.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from ..ops import QuantizedTensor
from .apply import Source
from .parallel import Group, shard_index
from .planning import Site, Split, Step
from .quantizers import Quantized, quantize_step


class ScatteringSource:
    """The pipeline's source, whose packed weights are this rank's shards.

    It works in rounds of weights of one kind, from successive layers, with one weight for each rank.
    """

    def __init__(self, source: Source, split: Split, group: Group) -> None:
        self._source, self._split, self._group = source, split, group
        self.peek, self.load_rest = source.peek, source.load_rest
        kinds = defaultdict(list)
        for step in split.plan.steps:
            if slicing := split.slicing_of(step.site):
                kinds[step.site.shape, step.scheme, slicing].append(step)
        rounds = [
            steps[i : i + group.size] for steps in kinds.values() for i in range(0, len(steps), group.size)
        ]
        self._round_of = {step.site: steps for steps in rounds for step in steps}
        self._received: dict[Site, Quantized] = {}

    def load_weight(self, step: Step) -> Quantized | None:
        if (site := step.site) not in self._round_of:
            return self._source.load_weight(step)
        if site not in self._received:
            self._run_round(self._round_of[site])
        return self._received.pop(site)

    def _run_round(self, steps: list[Step]) -> None:
        group, shards = self._group, list[QuantizedTensor]()
        own: Any = None  # what this rank tells the others: a shard on the meta device, or what went wrong
        if group.rank < len(steps):
            try:
                shards, error = self._read_and_cut(steps[group.rank])
                own = Quantized(shards[0].to("meta"), error)
            except (ValueError, OSError) as failure:  # of the checkpoint, so every rank reports it
                own = failure
        told = group.all_gather_object(own)
        if first_failure := next((each for each in (own, *told) if isinstance(each, Exception)), None):
            raise first_failure

        fields = {
            name: self._exchange([getattr(shard, name) for shard in shards], like, len(steps))
            for name, like in vars(told[0].q).items()
            if torch.is_tensor(like)
        }
        for rank, step in enumerate(steps):
            shard = replace(told[0].q, **{name: each[rank] for name, each in fields.items()})
            self._received[step.site] = Quantized(shard, told[rank].relative_error)

    def _read_and_cut(self, step: Step) -> tuple[list[QuantizedTensor], float | None]:
        """Each rank's shard, and the error of quantizing if that was done here."""
        site, group, blank = step.site, self._group, step.site.parameter
        q, error = self._source.load_weight(step) or quantize_step(step, self._split.plan.device)
        setattr(site.module, site.attribute, blank)
        slicing: Any = self._split.slicing_of(site)
        indexes = (shard_index(slicing, replace(group, rank=rank)) for rank in range(group.size))
        q = q.to(group.device)
        return [slicing.take_quantized(q, index) for index in indexes], error

    def _exchange(self, tensors: list[torch.Tensor], like: torch.Tensor, senders: int) -> list[Any]:
        """Sends each rank one of `tensors`, if there are any, and returns those of the first `senders`."""
        group = self._group
        rows = torch.stack(tensors) if tensors else like.new_empty(0, *like.shape, device=group.device)
        sent, received = [int(bool(tensors))] * group.size, [int(r < senders) for r in range(group.size)]
        return [row.to("cpu", copy=True) for row in group.all_to_all(rows, sent, received)]
