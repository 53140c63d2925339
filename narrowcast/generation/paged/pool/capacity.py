"""Sizes the pools for a job: as large as it can use, and no larger than memory allows."""

from collections.abc import Callable
from heapq import nlargest
from typing import NamedTuple

import torch

from ....ops.attention import PAGE_TOKENS
from ..layout import Layout
from ..scheduler import pages_for
from .kv import KVPool
from .states import StatePool

MIN_WIDTH = 8  # pages, of a runner that will be kept


class Capacity(NamedTuple):
    rows: int  # requests that run at once
    pages: int
    width: int  # pages of the longest request

    def suits(self, wanted: "Capacity") -> bool:
        """Whether pools of this size can stand in. Much more width would cost idle splits of attention."""
        return all(map(int.__ge__, self, wanted)) and self.width <= 8 * max(wanted.width, MIN_WIDTH // 2)

    def with_spare(self, earlier: "Capacity | None") -> "Capacity":
        """A size that also suits somewhat longer texts, and the batch of an earlier call."""
        rows = max(self.rows, earlier.rows if earlier else 0)
        width = max(1 << (self.width - 1).bit_length(), MIN_WIDTH)
        return Capacity(rows, rows * width, width)


def page_and_row_bytes(layout: Layout, formats: dict[int, tuple[str, int]], width: int) -> tuple[int, int]:
    meta = torch.device("meta")
    kv, states = KVPool(layout.kv, formats, 1, 0, width, meta), StatePool(layout.states, 1, meta)
    per_row = kv.block_table, *kv.per_row, *states.tensors()
    return sum(tensor.nbytes for tensor in kv.paged), sum(tensor.nbytes for tensor in per_row)


def plan_capacity(
    bytes_at: Callable[[int], tuple[int, int]],  # of a page and of a row, by width
    max_lengths: list[int],
    budget: int,
    rows: range,  # of which it takes the most that leave half of the budget to pages
    max_tokens: int | None = None,
) -> Capacity:
    """The result has fewer pages than its width if the longest request does not fit."""
    needs = [pages_for(length - 1) for length in max_lengths]  # the last token is never cached
    page_bytes, row_bytes = bytes_at(width := max(needs))
    for_rows = min(budget // 2, budget - width * page_bytes) if page_bytes else budget
    count = max(min(rows[-1], len(needs), for_rows // row_bytes), rows[0])
    pages = sum(nlargest(count, needs))
    if page_bytes or count * row_bytes > budget:
        pages = max(min(pages, (budget - count * row_bytes) // max(page_bytes, 1)), 0)
    return Capacity(count, pages if max_tokens is None else min(pages, max_tokens // PAGE_TOKENS), width)
