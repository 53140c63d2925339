"""The scheduler alone, over a memory that stores each token's own value in place of its keys."""

import random

import numpy as np
import pytest

from narrowcast.generation.paged.batch import Request
from narrowcast.generation.paged.scheduler import Scheduler, pages_for


class Memory:
    def __init__(self, rows, pages):
        self.pages, self.sums = np.full((pages + 1, 64), -1), [0] * rows  # a sum stands for a recurrent state

    def copy_row(self, source, target):
        self.sums[target] = self.sums[source]

    def copy_page(self, source, target):
        self.pages[target] = self.pages[source]


def run(requests, rows, pages, chunk, ends_early=lambda: False, rescale_at=None):
    """Returns the tokens that were computed."""
    memory, computed = Memory(rows, pages), 0
    scheduler = Scheduler(memory, rows, pages, 8, chunk, rescale_at)
    scheduler.waiting.extend(requests)
    while scheduler.waiting or scheduler.running:
        spans, is_prefill = scheduler.schedule()
        if is_prefill:
            assert sum(end - start for _, start, end in spans) <= chunk if chunk else len(spans) == 1
            assert all(start == 0 for _, start, _ in spans[1:])
        else:
            assert [(r.row, end - start) for r, start, end in spans] == [
                (row, 1) for row in range(len(spans))
            ]
        for request, start, end in spans:
            at = np.arange(start, end)
            memory.pages[scheduler.block_table[request.row, at // 64], at % 64] = request.tokens[start:end]
            memory.sums[request.row] = memory.sums[request.row] * (start > 0) + sum(request.tokens[start:end])
            computed += end - start
        for request, _ in scheduler.advance(spans):
            cached = memory.pages[scheduler.block_table[request.row]].ravel()[: len(request.tokens)]
            assert cached.tolist() == request.tokens.tolist() and memory.sums[request.row] == sum(
                request.tokens
            )
            request.tokens.append(random.randrange(1000))
            if request.length == request.max_length or ends_early():
                scheduler.finish(request)
    assert all(request.is_finished for request in requests)
    assert sorted(scheduler.free_pages) == list(range(1, pages + 1)) and not scheduler.block_table.any()
    return computed


@pytest.mark.parametrize("seed", range(12))
def test_every_request_reads_its_own_tokens_and_no_page_leaks(seed):
    random.seed(seed)
    requests = []
    for _ in range(8):
        prompt = random.choices(range(1000), k=random.choice([1, 63, 64, 65, 128, random.randint(1, 150)]))
        requests += [
            Request(prompt, len(prompt) + random.randint(1, 350)) for _ in range(random.choice([1, 1, 4]))
        ]
    pages = max(pages_for(request.max_length - 1) for request in requests) + random.choice([0, 3, 10, 100])
    chunk, rescale_at = random.choice([None, 7, 64, 500]), random.choice([None, 100])
    run(requests, random.randint(1, 9), pages, chunk, lambda: random.random() < 0.005, rescale_at)


def test_the_samples_of_a_prompt_share_its_prefill_and_its_pages():
    requests = [Request(range(200), 203) for _ in range(8)]
    assert run(requests, rows=8, pages=3 + 8, chunk=64) == 200 + 8 * 2


def test_a_full_pool_makes_requests_recompute():
    requests = [Request([index], 500) for index in range(3)]
    assert run(requests, rows=3, pages=15, chunk=64) > 3 * 499
