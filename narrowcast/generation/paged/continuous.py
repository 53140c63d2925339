"""Continuous batching: a request starts when there is room, and leaves when it ends."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...module_inject.parallel import Group, expert_parallel_group
from .batch import Request, to_device
from .runner import Runner
from .sampler import Sampler
from .scheduler import Scheduler


class Download(NamedTuple):
    """Tokens on their way to the host."""

    requests: list[Request]
    tokens: torch.Tensor
    logprobs: torch.Tensor
    arrived: Any  # an event, on a GPU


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
            yield from _receive(pending, scheduler, sampler)
        ready, pending = [(request, span) for request, span in ready if not request.is_finished], None
        if not ready:
            continue
        requests = [request for request, _ in ready]
        rows, chosen = to_device(
            [[request.row for request in requests], [span for _, span in ready]], runner.device
        )
        tokens, logprobs = sampler(logits[chosen], requests)
        runner.tokens[rows] = tokens
        copies = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in (tokens, logprobs)]
        event = torch.cuda.current_stream(runner.device).record_event() if tokens.is_cuda else None
        pending = Download(requests, copies[0], copies[1], event)
        for request in requests:
            if request.length == request.max_length:
                scheduler.finish(request)


def _any_rank(has_work: bool, peers: Group | None, device: torch.device) -> bool:
    return bool(peers.all_reduce(torch.tensor([int(has_work)], device=device))) if peers else has_work


def _receive(download: Download, scheduler: Scheduler, sampler: Sampler) -> Iterator[Request]:
    if download.arrived is not None:
        download.arrived.synchronize()
    values = download.tokens.tolist(), download.logprobs.tolist()
    for request, token, logprob in zip(download.requests, *values, strict=True):
        if math.isnan(logprob):
            raise RuntimeError(
                "a request's scores are NaN, or leave no token to choose; check the model's dtype"
            )
        request.tokens.append(token)
        request.logprobs.append(logprob)
        if token in sampler.eos_tokens and not request.is_finished:
            scheduler.finish(request)
        if request.is_finished:
            sampler.forget(request)
            yield request
