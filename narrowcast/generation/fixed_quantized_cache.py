"""The quantized cache of a replayed step: at fixed addresses, with its length on the device."""

from typing import Any

import torch
import torch.nn.functional as F

from .cache import FixedCache
from .pages import Pages
from .quantized_cache import Packed


class QuantizedLayerCache:
    def __init__(self, pages: Pages, starts: torch.Tensor, lengths: torch.Tensor) -> None:
        self.pages = pages
        self.starts, self.lengths = starts, lengths  # [batch]: without this step's token, and with it

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Packed, ...]:
        self.pages.append(keys, values, self.starts)
        return (Packed(self.pages, self.lengths, mask_start=0),) * 2

    def get_seq_length(self, layer_idx: int = 0) -> torch.Tensor:
        return self.starts[0]


class FixedQuantizedCache(FixedCache):
    layers: list[Any]

    def __init__(self, batch: int, capacity: int, device: torch.device) -> None:
        super().__init__(batch, capacity, device)
        self._starts, self._lengths = (torch.zeros(batch, dtype=torch.int32, device=device) for _ in range(2))

    @property
    def nbytes(self) -> int:
        return sum(layer.pages.cache.nbytes for layer in self.layers)

    def take(self, prefilled: Any, attention_mask: torch.Tensor) -> None:
        """Empties a QuantizedCache into this one."""
        length = attention_mask.shape[1]
        self.slot.fill_(length)
        self._starts.fill_(length)
        self._lengths.fill_(length + 1)
        self.unpadded.fill_(True)[:, :length] = attention_mask
        for index in range(len(prefilled.layers)):
            source = prefilled.layers.pop(0).pages
            if index < len(self.layers):
                self.layers[index].pages.load(source)
            else:
                pages = source.resized(self.capacity)
                self.layers.append(QuantizedLayerCache(pages, self._starts, self._lengths))

    def advance(self) -> None:
        super().advance()
        self._starts += 1
        self._lengths += 1

    def copy_to(self, empty: Any, length: int) -> None:
        for mine, theirs in zip(self.layers, empty.layers, strict=True):
            theirs.pages, theirs.length, theirs.is_initialized = mine.pages.resized(length), length, True

    def grow(self, capacity: int) -> None:
        self.unpadded = F.pad(self.unpadded, (0, capacity - self.capacity), value=True)
        for layer in self.layers:
            layer.pages = layer.pages.resized(capacity)
