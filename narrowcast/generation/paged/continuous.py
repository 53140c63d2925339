"""Continuous batching: a request starts when there is room, and leaves when it ends."""

from collections.abc import Iterator

import torch

from ...module_inject.parallel import Group, expert_parallel_group
from ...ops.sampling import Download
from .batch import Request, to_device
from .processors import Processors
from .runner import Runner
from .sampler import Sampler
from .scheduler import Scheduler


def run_requests(runner: Runner, scheduler: Scheduler, processors: Processors) -> Iterator[Request]:
    """Yields each of the scheduler's requests as it ends.

    A pass is queued before the host reads the last one's tokens, so the GPU never waits for the scheduler. A
    request that has ended by then computes one token in vain.
    """
    sampler, peers = runner.sampler, expert_parallel_group(runner.model)
    sampler.params.set(processors.warpers, processors.eos)
    pending: tuple[dict[Request, int], Download] | None = None  # with each request's place in the download
    while _any_rank(bool(scheduler.waiting or scheduler.running or pending), peers, runner.device):
        (spans, is_prefill), download = scheduler.schedule(), None
        if spans or peers:  # whose tokens need this rank's experts
            logits = (runner.prefill if is_prefill else runner.decode)(spans, scheduler.block_table)
            download = None if is_prefill or processors.ahead else runner.chosen(len(spans))
        scheduled = scheduler.advance(spans)
        if pending:
            yield from _receive(*pending, scheduler, processors)
        ready, pending = {request: span for request, span in scheduled if not request.is_finished}, None
        if ready:
            pending = (ready, download) if download else _choose(logits, ready, sampler, processors)
        for request in ready:
            if request.length == request.max_length:
                scheduler.finish(request)


def _choose(
    logits: torch.Tensor, spans: dict[Request, int], sampler: Sampler, processors: Processors
) -> tuple[dict[Request, int], Download]:
    requests, state = list(spans), sampler.state_of(list(spans), is_finished=False)
    logits = logits[to_device(list(spans.values()), logits.device)]
    sampler.choose(processors(logits, requests, state), state)
    return {request: place for place, request in enumerate(requests)}, sampler.place(requests, state)


def _any_rank(has_work: bool, peers: Group | None, device: torch.device) -> bool:
    return bool(peers.all_reduce(torch.tensor([int(has_work)], device=device))) if peers else has_work


def _receive(
    places: dict[Request, int], download: Download, scheduler: Scheduler, processors: Processors
) -> Iterator[Request]:
    chosen = download.wait().at(places.values())
    chosen.check()
    for request, token, logprob, is_eos in zip(places, *chosen, strict=True):
        request.tokens.append(token)
        request.logprobs.append(logprob)
        if is_eos and not request.is_finished:
            scheduler.finish(request)
        if request.is_finished:
            processors.forget(request)
            yield request
