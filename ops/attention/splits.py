"""How many blocks of decode attention share a sequence. csrc/common/attention/splits.cuh has their grid."""

from typing import NamedTuple

import torch

from ..quant import ceil_div
from ..runtime import DTYPE_CODES, address, multiprocessors
from .layout import HEAD_SIZES, PAGE_TOKENS

BLOCK_HEADS = 8  # query heads that a block takes
CLUSTER, MAX_SPLITS = 8, 64  # a cluster merges its splits without a second launch
LONG_SPLIT = 8192  # tokens, from which more blocks on an SM gain more than their merging costs


class Splits(NamedTuple):
    number: int
    partials: torch.Tensor
    sinks: torch.Tensor | None
    out: torch.Tensor

    @classmethod
    def of(cls, query: torch.Tensor, sinks: torch.Tensor | None, kv_heads: int, tokens: int) -> "Splits":
        """For `query` [batch, heads, head size], and sequences of up to `tokens`."""
        batch, heads, size = query.shape
        blocks = batch * kv_heads * ceil_div(heads // kv_heads, BLOCK_HEADS)
        number = choose_splits(blocks, tokens, multiprocessors(query.device))
        padded = min(each for each in HEAD_SIZES if each >= size)
        partials = query.new_empty(batch, heads, number, padded + 4, dtype=torch.float32)
        return cls(
            number, partials, None if sinks is None else sinks.contiguous(), query.new_empty(query.shape)
        )

    def fields(self) -> tuple[int, ...]:
        number, partials, sinks, out = self
        dtypes = DTYPE_CODES[(out if sinks is None else sinks).dtype], DTYPE_CODES[out.dtype]
        return number, *map(address, (partials, sinks, out)), *dtypes, *out.shape


def choose_splits(blocks: int, tokens: int, multiprocessors: int) -> int:
    """Two blocks for each SM, or four if they would be long, and at least two pages for each block.

    Only twice a cluster is worth a second launch.
    """
    room, wanted = max(2 * multiprocessors // blocks, 1), ceil_div(tokens, 2 * PAGE_TOKENS)
    if min(room, wanted) >= 2 * CLUSTER:
        return min(room, wanted, MAX_SPLITS)
    splits = min(1 << (room.bit_length() - 1), 1 << (wanted - 1).bit_length())
    if tokens >= splits * LONG_SPLIT and blocks <= 2 * multiprocessors:
        splits *= 2
    return min(splits, CLUSTER)
