"""One layer's quantized keys and values, in pages."""

from dataclasses import dataclass

import torch

from ..quant import ceil_div
from ..runtime import INDEX_DTYPES, check_tensor, suggestion
from .layout import BITS, HEAD_SIZES, PAGE_TOKENS, RECENT_TOKENS, SPAN_BYTES, TAG_BYTES, TILE_TOKENS, Tile


@dataclass(frozen=True, eq=False)
class KVCache:
    """One layer's quantized KV cache.

    Made by `contiguous` or `paged`. It holds no lengths, since all of a model's layers share them.
    """

    format: str
    head_size: int
    pool: torch.Tensor  # uint8 [pages, heads, bytes]
    block_table: torch.Tensor  # [batch, pages of a sequence]: each one's place in the pool
    recent: torch.Tensor  # uint8 [batch, heads, bytes]: each row's last tokens in bf16, and where they lie

    @classmethod
    def contiguous(
        cls, format: str, batch: int, heads: int, tokens: int, head_size: int, device: torch.device | str
    ) -> "KVCache":
        """Room for at least `tokens` in each sequence."""
        _check_sizes(batch=batch, tokens=tokens)
        pages = ceil_div(tokens, PAGE_TOKENS)
        table = torch.arange(batch * pages, dtype=torch.int32, device=device).view(batch, pages)
        return cls.paged(format, batch * pages, heads, head_size, table)

    @classmethod
    def paged(
        cls, format: str, pages: int, heads: int, head_size: int, block_table: torch.Tensor
    ) -> "KVCache":
        """A pool of `pages` of 64 tokens. The table is not copied, so it may be filled in later."""
        if format not in BITS:
            raise ValueError(f"a KV cache cannot be {format!r}; {suggestion(format, BITS)}")
        if head_size not in HEAD_SIZES:
            raise ValueError(
                f"head_size is {head_size}, but must be 64, 128 or 256; pad the heads with zeros"
            )
        _check_sizes(pages=pages, heads=heads)
        check_tensor("block_table", block_table, INDEX_DTYPES, batch=None, pages=None)
        page_bytes, recent_bytes = _bytes_of_head(format, head_size)
        pool = block_table.new_zeros(pages, heads, page_bytes, dtype=torch.uint8)
        return cls(
            format, head_size, pool, block_table, pool.new_zeros(len(block_table), heads, recent_bytes)
        )

    @property
    def batch(self) -> int:
        return self.block_table.shape[0]

    @property
    def heads(self) -> int:
        return self.pool.shape[1]

    @property
    def capacity(self) -> int:
        """The most tokens that a sequence can hold."""
        return self.block_table.shape[1] * PAGE_TOKENS

    @property
    def device(self) -> torch.device:
        return self.pool.device

    @property
    def nbytes(self) -> int:
        return self.pool.nbytes + self.block_table.nbytes + self.recent.nbytes

    def __getitem__(self, sequences: slice) -> "KVCache":
        """Some neighbouring sequences, over the same memory."""
        if not isinstance(sequences, slice) or sequences.step not in (None, 1):
            raise TypeError(f"a KVCache takes a slice such as [2:3], not {sequences!r}")
        return KVCache(
            self.format, self.head_size, self.pool, self.block_table[sequences], self.recent[sequences]
        )

    def __repr__(self) -> str:
        shape = [self.batch, self.heads, self.capacity, self.head_size]
        return f"KVCache({self.format}, {shape}, {self.device})"


def check_cache(cache: KVCache) -> None:
    """Checks the cache's sizes, which the kernels trust."""
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache, not a {type(cache).__name__}")
    page_bytes, recent_bytes = _bytes_of_head(cache.format, cache.head_size)
    check_tensor("block_table", cache.block_table, INDEX_DTYPES, cache.device)
    for tensor, shape in (
        (cache.pool, (max(cache.pool.shape[0], 1), cache.heads, page_bytes)),
        (cache.recent, (cache.batch, cache.heads, recent_bytes)),
    ):
        check_tensor("the cache", tensor, (torch.uint8,), cache.device)
        if tensor.shape != shape or not tensor.is_contiguous():
            raise ValueError("the cache's tensors do not fit together; make it with contiguous or paged")


def _bytes_of_head(format: str, head_size: int) -> tuple[int, int]:
    page, recent = Tile(BITS[format], head_size), Tile(16, head_size)
    recent_bytes = recent.nbytes * (RECENT_TOKENS // TILE_TOKENS) + TAG_BYTES + SPAN_BYTES
    return page.nbytes * (PAGE_TOKENS // TILE_TOKENS), recent_bytes


def _check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} is {size}, but must be at least 1")
