"""Sizes the pools for a job: as large as it can use, and no larger than memory allows."""

from heapq import nlargest
from typing import NamedTuple

import torch

from ...ops.attention import PAGE_TOKENS
from .kv_pool import KVPool
from .layout import Layout
from .scheduler import pages_for
from .state_pool import StatePool


class Capacity(NamedTuple):
    rows: int  # requests that run at once
    pages: int
    width: int  # pages of the longest request

    def suits(self, wanted: "Capacity") -> bool:
        """Whether pools of this size can stand in. Much more width would cost idle splits of attention."""
        return all(map(int.__ge__, self, wanted)) and self.width <= 8 * max(wanted.width, 4)


def plan_capacity(
    layout: Layout,
    formats: dict[int, tuple[str, int]],
    max_lengths: list[int],
    budget: int,
    rows: range,  # of which it takes the most that leave half of the budget to pages
    max_tokens: int | None = None,
) -> Capacity:
    """The result has fewer pages than its width if the longest request does not fit."""
    needs = [pages_for(length - 1) for length in max_lengths]  # the last token is never cached
    width, meta = max(needs), torch.device("meta")
    kv, states = KVPool(layout.kv, formats, 1, 0, width, meta), StatePool(layout.states, 1, meta)
    page_bytes = sum(tensor.nbytes for tensor in kv.paged)
    row_bytes = sum(tensor.nbytes for tensor in (kv.block_table, *kv.per_row, *states.tensors()))
    for_rows = min(budget // 2, budget - width * page_bytes) if page_bytes else budget
    count = max(min(rows[-1], len(needs), for_rows // row_bytes), rows[0])
    pages = sum(nlargest(count, needs))
    if page_bytes or count * row_bytes > budget:
        pages = max(min(pages, (budget - count * row_bytes) // max(page_bytes, 1)), 0)
    return Capacity(count, pages if max_tokens is None else min(pages, max_tokens // PAGE_TOKENS), width)
