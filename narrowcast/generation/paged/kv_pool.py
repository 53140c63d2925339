"""The keys and values of all running requests, in pages of 16 bits, FP8 or INT4.

Layers that see the whole past share one block table. A layer with a window holds a ring of pages for each
row instead, in which a token takes the slot of one that has left the window.
"""

from dataclasses import replace
from typing import Any

import torch

from ... import ops
from ...ops.attention import PAGE_TOKENS, AttentionParams, copy_tokens, paged_attention
from ..hf_cache import QuantizedCacheLayer
from ..pages import Pages
from .batch import ForwardBatch, to_device
from .layout import KVSpec
from .scheduler import pages_for

Pair = tuple[torch.Tensor, torch.Tensor]  # keys and values, each [tokens, heads, size]


class UnquantizedLayer:
    def __init__(self, spec: KVSpec, pages: int, block_table: torch.Tensor) -> None:
        self.spec, self.block_table = spec, block_table
        self.keys, self.values = (
            block_table.new_empty(pages, PAGE_TOKENS, spec.heads, size, dtype=spec.dtype)
            for size in (spec.key_size, spec.value_size)
        )
        self.paged, self.per_row = [self.keys, self.values], list[torch.Tensor]()

    def write(self, batch: ForwardBatch, keys: torch.Tensor, values: torch.Tensor) -> None:
        if (name := ("slots", self.spec.window)) not in batch.shared:
            batch.shared[name] = self._slot_mapping(batch)
        kept, slots = batch.shared[name]
        for pool, given in ((self.keys, keys), (self.values, values)):
            pool.flatten(0, 1)[slots] = given[kept] if self.spec.window else given

    def _slot_mapping(self, batch: ForwardBatch) -> Pair:
        """The tokens that are stored, and their slots. Those before a window would race for a ring's."""
        kept, rows, stop = list[int](), list[int](), 0
        for request, start, end in batch.spans:
            count, stop = min(end - start, self.spec.window or end), stop + end - start
            kept += range(stop - count, stop)
            rows += [request.row] * count
        chosen, row = to_device([kept, rows], self.keys.device)
        indices = batch.indices[chosen]
        return chosen, self.block_table[
            row, indices // PAGE_TOKENS
        ].long() * PAGE_TOKENS + indices % PAGE_TOKENS

    def read(self, row: int, first: int, end: int) -> Pair:
        indices = torch.arange(first, end, device=self.keys.device)
        where = self.block_table[row, indices // PAGE_TOKENS], indices % PAGE_TOKENS
        return self.keys[where], self.values[where]

    def decode(
        self,
        batch: ForwardBatch,
        query: torch.Tensor,
        new: Pair,
        sinks: Any,
        params: AttentionParams,
        latent: bool,
    ) -> torch.Tensor:
        pages = self.keys, self.values, self.block_table[: len(query)]
        return paged_attention(query, *new, *pages, batch.indices, sinks, params, latent)

    def copy_to(self, empty: Any, columns: dict[int, torch.Tensor], length: int) -> None:
        """Fills a layer of transformers' cache. `columns` has the places there of each row's tokens."""
        sides = [t.new_zeros(len(columns), t.shape[2], length, t.shape[3]) for t in self.paged]
        for index, (row, places) in enumerate(columns.items()):
            first = _first_held(self.spec.window, len(places))
            for side, tokens in zip(sides, self.read(row, first, len(places)), strict=True):
                side[index, :, places[first:]] = tokens.transpose(0, 1)
        empty.update(*sides)


class QuantizedLayer:
    def __init__(
        self, spec: KVSpec, pages: int, block_table: torch.Tensor, format: str, head_size: int
    ) -> None:
        cache = ops.KVCache.paged(format, pages, spec.heads, head_size, block_table)
        self.spec, self.pages = spec, Pages(cache, spec.window, spec.key_size, spec.value_size)
        self.paged, self.per_row = [cache.pool], [cache.recent]

    def write(self, batch: ForwardBatch, keys: torch.Tensor, values: torch.Tensor) -> None:
        first = 0
        for request, start, end in batch.spans:
            k, v = (t[first : first + end - start].transpose(0, 1)[None] for t in (keys, values))
            self._rows(request.row, request.row + 1).append(k, v, batch.indices[first : first + 1])
            first += end - start

    def read(self, row: int, first: int, end: int) -> Pair:
        keys, values = self._rows(row, row + 1).read(first, end, self.spec.dtype)
        return keys[0].transpose(0, 1), values[0].transpose(0, 1)

    def decode(
        self,
        batch: ForwardBatch,
        query: torch.Tensor,
        new: Pair,
        sinks: Any,
        params: AttentionParams,
        latent: bool,
    ) -> torch.Tensor:
        pages, visible = replace(self._rows(0, len(query)), window=params.window), None
        pages.append(new[0][:, :, None], new[1][:, :, None], batch.indices)
        if params.chunked:
            visible = params.visible(batch.indices, torch.arange(pages.cache.capacity, device=query.device))
        return pages.attend(query, batch.seq_lens, visible, sinks, params.scale)

    def copy_to(self, empty: QuantizedCacheLayer, columns: dict[int, torch.Tensor], length: int) -> None:
        heads, key_size, value_size, *_ = self.spec
        like = (self.paged[0].new_empty(len(columns), heads, 0, size) for size in (key_size, value_size))
        target = empty.allocate(next(like), next(like), length).cache
        for index, (row, places) in enumerate(columns.items()):
            held = torch.arange(_first_held(empty.window, len(places)), len(places))
            copy_tokens(self.pages.cache[row : row + 1], target[index : index + 1], held, places[held])

    def _rows(self, first: int, end: int) -> Pages:
        return replace(self.pages, cache=self.pages.cache[first:end])


def _first_held(window: int | None, length: int) -> int:
    """The first token that the next one attends to, or the last one."""
    return max(length - max(window - 1, 1), 0) if window else 0


class KVPool:
    def __init__(
        self,
        specs: dict[int, KVSpec],
        formats: dict[int, tuple[str, int]],  # of the quantized layers, with the size of a padded head
        rows: int,
        pages: int,
        width: int,
        device: torch.device,
    ) -> None:
        self.block_table = torch.zeros(rows, width, dtype=torch.int32, device=device)
        self.layers: dict[int, UnquantizedLayer | QuantizedLayer] = {}
        self.paged: list[torch.Tensor] = []  # each [pages, ...]
        self.per_row: list[torch.Tensor] = []  # each [rows, ...]
        for index, spec in specs.items():
            ring = pages_for(spec.window) if spec.window and pages_for(spec.window) < width else 0
            table, count = self.block_table, pages + 1  # with the scratch page
            if ring:
                row, page = (torch.arange(size, dtype=torch.int32, device=device) for size in table.shape)
                table, count = row[:, None] * ring + page % ring, rows * ring
            sizes = spec if ring else spec._replace(window=None), count, table
            layer = QuantizedLayer(*sizes, *formats[index]) if index in formats else UnquantizedLayer(*sizes)
            self.layers[index] = layer
            self.paged += [] if ring else layer.paged
            self.per_row += layer.per_row + [t.unflatten(0, (rows, ring)) for t in layer.paged if ring]
