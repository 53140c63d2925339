"""One layer's `ops.KVCache` as generation uses it: it grows, pads its heads, and wraps around a window.

Page p of sequence b lies at p x batch + b in the pool, so that growing only adds to the pool's end.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .. import ops
from ..ops.attention import PAGE_TOKENS
from ..ops.quant import ceil_div


@dataclass(frozen=True, eq=False)
class Pages:
    cache: ops.KVCache
    window: int | None
    key_size: int  # before padding
    value_size: int

    @classmethod
    def like(
        cls, keys: torch.Tensor, values: torch.Tensor, format: str, head_size: int, window: int | None
    ) -> "Pages":
        """An empty pool for such keys and values, with a page for each sequence."""
        batch, heads, _, key_size = keys.shape
        if max(key_size, values.shape[3]) > head_size:
            raise ValueError(
                f"the model caches keys {list(keys.shape)} and values {list(values.shape)}, but its config "
                f'gives heads of at most {head_size}; remove "kv_cache"'
            )
        cache = ops.KVCache.contiguous(format, batch, heads, PAGE_TOKENS, head_size, keys.device)
        return cls(cache, window, key_size, values.shape[3])

    def resized(self, tokens: int) -> "Pages":
        """A copy with room for `tokens`."""
        old = self.cache
        table, held = _block_table(old.batch, ceil_div(tokens, PAGE_TOKENS), self.window, old.device)
        pool = old.pool.new_zeros(held * old.batch, *old.pool.shape[1:])
        pool[: len(old.pool)] = old.pool
        return replace(self, cache=replace(old, pool=pool, block_table=table, recent=old.recent.clone()))

    def selected(self, sequences: torch.Tensor) -> "Pages":
        old, sequences = self.cache, sequences.to(self.cache.device)
        pool, recent = old.pool.unflatten(0, (-1, old.batch))[:, sequences], old.recent[sequences]
        table, _ = _block_table(len(recent), old.block_table.shape[1], self.window, old.device)
        pool = pool.flatten(0, 1).contiguous()
        return replace(self, cache=replace(old, pool=pool, block_table=table, recent=recent))

    def append(self, keys: torch.Tensor, values: torch.Tensor, starts: torch.Tensor, **packing: Any) -> None:
        sides = self._padded(keys), self._padded(values.to(keys.dtype))
        # Tokens before the window would race for the same slots.
        ops.append_kv(self.cache, *sides, starts, window=self.window, **packing)

    def read(self, first: int, length: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """Dequantizes from token `first` to the last."""
        lengths = self.for_each_sequence(length)
        keys, values = ops.dequantize_kv(self.cache, lengths, length - first, dtype, first=first)
        return keys[..., : self.key_size], values[..., : self.value_size]

    def attend(
        self,
        query: torch.Tensor,
        lengths: torch.Tensor,
        visible: torch.Tensor | None,
        sinks: torch.Tensor | None,
        scale: float,
    ) -> torch.Tensor:
        query, window = self._padded(query), self.window
        result = ops.decode_attention(
            query, self.cache, lengths, scale=scale, window=window, visible=visible, sinks=sinks
        )
        return result[..., : self.value_size].contiguous()

    def for_each_sequence(self, tokens: int) -> torch.Tensor:
        return self.cache.block_table.new_full((self.cache.batch,), tokens)

    def _padded(self, heads: torch.Tensor) -> torch.Tensor:
        missing = self.cache.head_size - heads.shape[-1]
        return F.pad(heads, (0, missing)) if missing else heads


class PackedKV(NamedTuple):
    """A handle on a pool, which attention gets in place of both the keys and the values."""

    pages: Pages
    lengths: torch.Tensor  # [batch], with the new token
    mask_start: int  # the token at which the attention mask begins


def _block_table(
    batch: int, pages: int, window: int | None, device: torch.device
) -> tuple[torch.Tensor, int]:
    """The table, and the pages that a sequence holds: past a window, a token takes an old one's slot."""
    held = min(pages, ceil_div(window, PAGE_TOKENS)) if window else pages
    page, sequence = (torch.arange(count, dtype=torch.int32, device=device) for count in (pages, batch))
    return page % held * batch + sequence[:, None], held
