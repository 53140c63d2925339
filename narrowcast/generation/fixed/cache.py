"""The KV caches of a replayed step: at fixed addresses, with their length on the device.

Token i lies in slot i of every layer.
"""

from typing import Any

import torch
import torch.nn.functional as F

from ..pages import PackedKV, Pages


class FixedLayer:
    """One layer's 16-bit keys and values. A layer gets only this, so its compiled code serves every layer."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, slot: torch.Tensor) -> None:
        self.keys, self.values = keys, values  # [batch, heads, capacity, dim]
        self.slot = slot  # [1]: where this step's token goes

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.keys.index_copy_(2, self.slot, keys), self.values.index_copy_(2, self.slot, values)

    def get_seq_length(self, layer_idx: int = 0) -> torch.Tensor:
        return self.slot[0]


class FixedQuantizedLayer:
    """One layer's quantized keys and values."""

    def __init__(self, pages: Pages, starts: torch.Tensor, lengths: torch.Tensor) -> None:
        self.pages = pages
        self.starts, self.lengths = starts, lengths  # [batch]: without this step's token, and with it

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.pages.append(keys, values, self.starts)
        return (PackedKV(self.pages, self.lengths, mask_start=0),) * 2

    def get_seq_length(self, layer_idx: int = 0) -> torch.Tensor:
        return self.starts[0]


class FixedCache:
    """A 16-bit cache. A model that needs a method which it cannot answer exactly fails its first step."""

    def __init__(self, batch: int, capacity: int, device: torch.device) -> None:
        self.layers: list[Any] = []
        self.slot = torch.zeros(1, dtype=torch.int64, device=device)
        self.attention_mask = torch.ones(batch, capacity, dtype=torch.bool, device=device)

    @property
    def capacity(self) -> int:
        return self.attention_mask.shape[1]

    @property
    def nbytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self.layers)

    def take(self, prefilled: Any, attention_mask: torch.Tensor) -> None:
        """Empties the prompt's cache into this one, a layer at a time so that both are never whole."""
        length = attention_mask.shape[1]
        self.slot.fill_(length)
        self.attention_mask.fill_(True)[:, :length] = attention_mask
        for index in range(len(prefilled.layers)):
            self._take_layer(index, prefilled.layers.pop(0), length)

    def _take_layer(self, index: int, source: Any, length: int) -> None:
        given = source.keys, source.values
        if index == len(self.layers):
            keys, values = (t.new_empty(*t.shape[:2], self.capacity, t.shape[3]) for t in given)
            self.layers.append(FixedLayer(keys, values, self.slot))
        for mine, theirs in zip((self.layers[index].keys, self.layers[index].values), given, strict=True):
            # A sliding layer has kept only its last tokens. A hidden NaN would survive its zero weight.
            mine.zero_()[:, :, length - theirs.shape[2] : length] = theirs

    def advance(self) -> None:
        self.slot += 1

    def copy_to(self, empty: Any, length: int) -> None:
        for index, layer in enumerate(self.layers):
            empty.update(layer.keys[:, :, :length], layer.values[:, :, :length], index)

    def grow(self, capacity: int) -> None:
        more = capacity - self.capacity
        self.attention_mask = F.pad(self.attention_mask, (0, more), value=True)
        for layer in self.layers:
            layer.keys, layer.values = (F.pad(t, (0, 0, 0, more)) for t in (layer.keys, layer.values))

    def get_seq_length(self, layer_idx: int = 0) -> torch.Tensor:
        return self.slot[0]

    get_query_offset = get_seq_length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.capacity, 0


class FixedQuantizedCache(FixedCache):
    """A cache in FP8 or INT4."""

    def __init__(self, batch: int, capacity: int, device: torch.device) -> None:
        super().__init__(batch, capacity, device)
        self._starts, self._lengths = (torch.zeros(batch, dtype=torch.int32, device=device) for _ in range(2))

    @property
    def nbytes(self) -> int:
        return sum(layer.pages.cache.nbytes for layer in self.layers)

    def take(self, prefilled: Any, attention_mask: torch.Tensor) -> None:
        super().take(prefilled, attention_mask)
        self._starts.fill_(attention_mask.shape[1])
        self._lengths.fill_(attention_mask.shape[1] + 1)

    def _take_layer(self, index: int, source: Any, length: int) -> None:
        if index < len(self.layers):
            self.layers[index].pages.load(source.pages)
        else:
            pages = source.pages.resized(self.capacity)
            self.layers.append(FixedQuantizedLayer(pages, self._starts, self._lengths))

    def advance(self) -> None:
        super().advance()
        self._starts += 1
        self._lengths += 1

    def copy_to(self, empty: Any, length: int) -> None:
        for mine, theirs in zip(self.layers, empty.layers, strict=True):
            theirs.pages, theirs.length, theirs.is_initialized = mine.pages.resized(length), length, True

    def grow(self, capacity: int) -> None:
        self.attention_mask = F.pad(self.attention_mask, (0, capacity - self.capacity), value=True)
        for layer in self.layers:
            layer.pages = layer.pages.resized(capacity)
