"""Models the time that the ranks of a split model spend in collectives, from their number and their bytes."""

from collections.abc import Iterator
from typing import NamedTuple

from ..parallel import Style
from .discovery import Site
from .memory import routed_experts
from .plan import Step
from .split import Split

SCALE_BYTES = 4  # for each token that crosses in FP8


class Link(NamedTuple):
    """What connects the ranks."""

    bytes_per_second: float  # out of each rank
    latency: float  # of a collective, in seconds


class Exchanges(NamedTuple):
    """The collectives of one step, none of which overlaps other work."""

    collectives: int
    bytes_sent: int  # by each rank

    def seconds(self, link: Link) -> float:
        return self.collectives * link.latency + self.bytes_sent / link.bytes_per_second


def count_exchanges(split: Split, tokens: int, forward_passes: int = 1, backward: bool = False) -> Exchanges:
    """For so many `tokens` on each rank. Routing is taken to be uniform, and an all-reduce to be a ring."""
    steps, sites = split.plan.step_of, filter(split.slicing_of, split.plan.sites.values())
    first_sites = {site.module: site for site in reversed(list(sites))}  # of experts, the up projection's
    sizes: list[float] = []
    for site in first_sites.values():
        sizes += forward_passes * list(_messages(split, site, tokens, steps.get(site.name)))
        sizes += list(_messages(split, site, tokens, None))[1:] if backward else []
    ranks = split.parallelism.size
    return Exchanges(len(sizes), round(sum(sizes) * (ranks - 1) / ranks))


def _messages(split: Split, site: Site, tokens: int, step: Step | None) -> Iterator[float]:
    """The bytes of a layer's collectives, with the rank's own part. Without a step, none is in FP8."""
    weight, style = site.stored_view(), split.cuts[site.module].style
    itemsize, (n, k) = (split.plan.settings.dtype or weight.dtype).itemsize, weight.shape[-2:]
    if style in (Style.ROWWISE, Style.ROWWISE_SPLIT_INPUT):
        yield 2 * tokens * n * itemsize
    if style in (Style.EXPERTS_BY_INDEX, Style.EXPERTS_BY_INTERMEDIATE):
        yield 2 * tokens * k * itemsize
    if style is Style.GATHER_INPUT_AND_OUTPUT:
        yield tokens * k * itemsize
    if style in (Style.COLWISE_GATHER_OUTPUT, Style.GATHER_INPUT_AND_OUTPUT):
        yield tokens * n * itemsize
    if style is Style.EXPERT_PARALLEL:
        rows = tokens * min(routed_experts(split.plan.model), len(weight))
        choice = next((c for c in step.kernels if rows <= (c.most_rows or rows)), None) if step else None
        yield 4 * len(weight) * split.parallelism.size  # every rank's count for each expert
        yield from (
            (rows * k, rows * SCALE_BYTES)
            if choice and choice.activations == "fp8"
            else [rows * k * itemsize]
        )
        yield rows * k * itemsize
