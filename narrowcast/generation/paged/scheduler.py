"""Decides what each forward pass computes, and which row and pages each request holds.

Prompts go first, packed and in chunks; then every running request decodes. The running requests are kept in
the first rows, so a decode step reads its state in place and needs a graph only for each count of rows.
"""

from collections import deque
from typing import Protocol

import numpy as np

from ...ops.attention import PAGE_TOKENS
from ...ops.quant import ceil_div
from .batch import Request, Span

SCRATCH_PAGE = 0  # where the rows that pad a decode step write
GROWTH_PAGES = 4  # that admission leaves for each request, so that few are preempted
ADMISSION_SHARE = (
    8  # a prefill costs as much as many decode steps, so it waits until 1/8 of the rows are free
)


class Memory(Protocol):
    """The device's side of the rows and the pages."""

    def copy_row(self, source: int, target: int) -> None: ...

    def copy_page(self, source: int, target: int) -> None: ...


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_TOKENS)


class Scheduler:
    def __init__(
        self, memory: Memory, rows: int, pages: int, width: int, chunk: int | None, rescale_at: int | None
    ) -> None:
        """`chunk` is the tokens of a prefill; None keeps prompts whole, one in each pass.

        A sequence that outgrows `rescale_at` gets other frequencies under long RoPE, and is recomputed.
        """
        self.block_table = np.full((rows, width), SCRATCH_PAGE, dtype=np.int32)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # by row
        self.free_pages = list(range(pages, SCRATCH_PAGE, -1))
        self._memory, self._chunk, self._rescale_at = memory, chunk, rescale_at
        self._references = [0] * (pages + 1)
        self._prefilling: deque[Request] = deque()
        self._admit_at = 0  # running requests

    def schedule(self) -> tuple[list[Span], bool]:
        """The next pass, and whether it is a prefill. It may be empty, after a preemption."""
        if len(self.running) <= self._admit_at:
            self.admit()
        return (spans, True) if (spans := self.next_prefill()) else (self.next_decode(), False)

    def admit(self, leaves_room: bool = True) -> None:
        """Gives waiting requests a row and their prompt's pages, in order, while both last."""
        spare = len(self.free_pages) - sum(map(_growth, self.running)) * leaves_room
        leader: Request | None = None
        while self.waiting and len(self.running) < len(self.block_table):
            request = self.waiting[0]
            leader = leader if leader and leader.tokens == request.tokens else None
            shared = leader.pages[: request.length // PAGE_TOKENS] if leader else []
            needed = pages_for(request.length) - len(shared)
            spare -= needed + _growth(request) * leaves_room
            if needed > len(self.free_pages) or (spare < 0 and self.running):
                break
            request.row = len(self.running)
            self.running.append(self.waiting.popleft())
            for page in shared:
                self._give(request, page)
            while len(request.pages) < pages_for(request.length):
                self._give(request, self.free_pages.pop())
            (leader.followers if leader else self._prefilling).append(request)
            leader = leader or request
            self._admit_at = len(self.running) - ceil_div(len(self.running), ADMISSION_SHARE)

    def next_prefill(self) -> list[Span]:
        spans: list[Span] = []
        room = self._chunk or (self._prefilling and self._prefilling[0].length)
        for request in self._prefilling:
            if not room:
                break
            spans.append(Span(request, request.cached, min(request.length, request.cached + room)))
            room -= spans[-1].end - spans[-1].start
        return spans

    def next_decode(self) -> list[Span]:
        """A token of each running request, by row. To find pages it preempts those with the least to redo."""
        for request in list(self.running):
            if request.cached == self._rescale_at:
                self._preempt(request)
        for request in [r for r in self.running if len(r.pages) * PAGE_TOKENS < r.length]:
            while request.row >= 0 and not self.free_pages:
                self._preempt(min(self.running, key=lambda other: other.cached))
            if request.row >= 0:
                self._give(request, self.free_pages.pop())
        return [Span(request, request.cached, request.length) for request in self.running]

    def advance(self, spans: list[Span]) -> list[tuple[Request, int]]:
        """Records a pass. Returns the requests that now get a token, each with the span of its logits."""
        ready = []
        for index, (request, _, end) in enumerate(spans):
            request.cached = end
            if end < request.length:
                continue
            if self._prefilling:
                self._prefilling.popleft()
            for follower in request.followers:
                self._fork(request, follower)
            ready += [(each, index) for each in (request, *request.followers)]
            request.followers = []
        for request, _ in ready:
            request.length += 1
        return ready

    def finish(self, request: Request) -> None:
        request.is_finished = True
        if request.row >= 0:
            self._release(request)
        elif request in self.waiting:  # preempted before the host saw its last token
            self.waiting.remove(request)

    def _give(self, request: Request, page: int) -> None:
        self.block_table[request.row, len(request.pages)] = page
        request.pages.append(page)
        self._references[page] += 1

    def _fork(self, leader: Request, follower: Request) -> None:
        if follower.pages[-1] != leader.pages[-1]:
            self._memory.copy_page(leader.pages[-1], follower.pages[-1])
        self._memory.copy_row(leader.row, follower.row)
        follower.cached = leader.cached

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self.waiting.appendleft(request)

    def _release(self, request: Request) -> None:
        for page in request.pages:
            self._references[page] -= 1
            if not self._references[page]:
                self.free_pages.append(page)
        if (last := self.running.pop()) is not request:
            self._memory.copy_row(last.row, request.row)
            self.block_table[request.row] = self.block_table[last.row]
            self.running[request.row], last.row = last, request.row
        self.block_table[len(self.running)] = SCRATCH_PAGE
        request.row, request.pages, request.cached = -1, [], 0


def _growth(request: Request) -> int:
    return min(pages_for(request.max_length - 1) - pages_for(request.length), GROWTH_PAGES)
