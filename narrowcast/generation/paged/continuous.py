"""Continuous batching: a request starts when there is room, and leaves when it ends."""

from collections.abc import Iterator

import torch

from ...module_inject.parallel import Group, expert_parallel_group
from ...ops.sampling import Download
from .batch import Request
from .runner import Runner
from .sampler import Sampler
from .scheduler import Scheduler


def run_requests(runner: Runner, scheduler: Scheduler, sampler: Sampler) -> Iterator[Request]:
    """Yields each of the scheduler's requests as it ends.

    A pass is queued before the host reads the last one's tokens, so the GPU never waits for the scheduler. A
    request that has ended by then computes one token in vain.
    """
    pending, peers = None, expert_parallel_group(runner.model)
    while _any_rank(bool(scheduler.waiting or scheduler.running or pending), peers, runner.device):
        spans, is_prefill = scheduler.schedule()
        if spans or peers:  # whose tokens need this rank's experts
            logits = (runner.prefill if is_prefill else runner.decode)(spans, scheduler.block_table)
        ready = scheduler.advance(spans)
        if pending:
            yield from _receive(*pending, scheduler, sampler)
        ready, pending = [(request, span) for request, span in ready if not request.is_finished], None
        if not ready:
            continue
        requests = [request for request, _ in ready]
        pending = requests, sampler(logits, [span for _, span in ready], requests, runner.tokens)
        for request in requests:
            if request.length == request.max_length:
                scheduler.finish(request)


def _any_rank(has_work: bool, peers: Group | None, device: torch.device) -> bool:
    return bool(peers.all_reduce(torch.tensor([int(has_work)], device=device))) if peers else has_work


def _receive(
    requests: list[Request], download: Download, scheduler: Scheduler, sampler: Sampler
) -> Iterator[Request]:
    chosen = download.wait()
    chosen.check()
    for request, token, logprob, is_eos in zip(requests, *chosen, strict=True):
        request.tokens.append(token)
        request.logprobs.append(logprob)
        if is_eos and not request.is_finished:
            scheduler.finish(request)
        if request.is_finished:
            sampler.forget(request)
            yield request
