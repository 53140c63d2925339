"""The keys and values of all running requests, in pages of 16 bits, FP8 or INT4.

Layers that see the whole past share one block table. A layer with a window holds a ring of pages for each
row instead, in which a token takes the slot of one that has left the window.
"""

from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from .... import ops
from ....ops.attention import PAGE_TOKENS, AttentionInputs, copy_tokens, paged_attention
from ...hf_cache import QuantizedCacheLayer
from ...pages import Pages
from ..batch import ForwardBatch, to_device
from ..layout import AttentionCall, KVSpec
from ..scheduler import pages_for

Pair = tuple[torch.Tensor, torch.Tensor]  # keys and values, each [tokens, heads, size]


class PaddedTokens(NamedTuple):
    """Where the pool's tokens belong in a cache of transformers'."""

    shape: torch.Size  # of its mask
    # [5, tokens]: each one's row and position in the pool, its sequence and column there, and its age
    places: torch.Tensor
    by_window: dict[int | None, torch.Tensor]

    @classmethod
    def of(cls, mask: torch.Tensor, rows: torch.Tensor) -> "PaddedTokens":
        mask = mask.to(rows.device)
        (sequences, columns), positions = mask.nonzero().T, mask.cumsum(1)[mask] - 1
        ages = mask.sum(1)[sequences] - positions
        return cls(mask.shape, torch.stack([rows[sequences], positions, sequences, columns, ages]), {})

    def within(self, window: int | None) -> torch.Tensor:
        """The places of those that the next token attends to, and at least of the last."""
        if window not in self.by_window:
            kept = self.places[4] < max(window or self.shape[1] + 1, 2)
            self.by_window[window] = self.places[:4, kept]
        return self.by_window[window]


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

    def decode(self, batch: ForwardBatch, inputs: AttentionInputs, call: AttentionCall) -> torch.Tensor:
        pages = self.keys, self.values, self.block_table[: len(inputs.query)]
        return paged_attention(inputs, *pages, batch.indices, call.params, call.is_latent)

    def copy_to(self, tokens: PaddedTokens, empty: Any) -> Any:
        """Fills a layer of transformers' cache, and returns it."""
        (batch, length), (rows, positions, sequences, columns) = tokens.shape, tokens.within(self.spec.window)
        where = self.block_table[rows, positions // PAGE_TOKENS], positions % PAGE_TOKENS
        sides = [pool.new_zeros(batch, pool.shape[2], length, pool.shape[3]) for pool in self.paged]
        for side, pool in zip(sides, self.paged, strict=True):
            side[sequences, :, columns] = pool[where]
        empty.update(*sides)
        return empty


class QuantizedLayer:
    def __init__(
        self, spec: KVSpec, pages: int, block_table: torch.Tensor, format: str, head_size: int
    ) -> None:
        cache = ops.KVCache.paged(format, pages, spec.heads, head_size, block_table)
        self.spec, self.pages = spec, Pages(cache, spec.window, spec.key_size, spec.value_size)
        self.paged, self.per_row = [cache.pool], [cache.recent]

    def write(self, batch: ForwardBatch, keys: torch.Tensor, values: torch.Tensor) -> None:
        if "packing" not in batch.shared:
            bounds = [0, *accumulate(end - start for _, start, end in batch.spans)]
            lists = [span.start for span in batch.spans], bounds, [span.request.row for span in batch.spans]
            batch.shared["packing"] = [to_device(numbers, keys.device) for numbers in lists]
        starts, cu_seqlens, rows = batch.shared["packing"]
        keys, values = (t.transpose(0, 1)[None] for t in (keys, values))
        self.pages.append(keys, values, starts, cu_seqlens=cu_seqlens, rows=rows)

    def read(self, row: int, first: int, end: int) -> Pair:
        keys, values = self._rows(row, row + 1).read(first, end, self.spec.dtype)
        return keys[0].transpose(0, 1), values[0].transpose(0, 1)

    def decode(self, batch: ForwardBatch, inputs: AttentionInputs, call: AttentionCall) -> torch.Tensor:
        (query, key, value, sinks, _), params = inputs.with_rope_applied(), call.params
        pages, visible = replace(self._rows(0, len(query)), window=params.window), None
        pages.append(key[:, :, None], value[:, :, None], batch.indices)
        if params.chunked:
            visible = params.visible(batch.indices, torch.arange(pages.cache.capacity, device=query.device))
        return pages.attend(query, batch.seq_lens, visible, sinks, params.scale)

    def copy_to(self, tokens: PaddedTokens, empty: QuantizedCacheLayer) -> QuantizedCacheLayer:
        (batch, length), (heads, key_size, value_size, *_) = tokens.shape, self.spec
        keys, values = (self.paged[0].new_empty(batch, heads, 0, size) for size in (key_size, value_size))
        target = empty.allocate(keys, values, length).cache
        copy_tokens(self.pages.cache, target, tokens.within(empty.window), length)
        return empty

    def _rows(self, first: int, end: int) -> Pages:
        return replace(self.pages, cache=self.pages.cache[first:end])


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
