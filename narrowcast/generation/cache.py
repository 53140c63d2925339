"""A KV cache at fixed addresses, whose length is on the device. Token i lies in slot i of every layer."""

from typing import Any

import torch
import torch.nn.functional as F
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation.utils import GenerateDecoderOnlyOutput

# The cache's name among transformers' inputs and outputs. Since 5.24 the older one is only an alias.
CACHE_KEY = "cache" if "cache" in GenerateDecoderOnlyOutput.__annotations__ else "past_key_values"


class LayerCache:
    """What one layer gets in place of the whole cache, so that its compiled code serves every layer."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, slot: torch.Tensor) -> None:
        self.keys, self.values = keys, values  # [batch, heads, capacity, dim]
        self.slot = slot  # [1]: where this step's token goes

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, ...]:
        return self.keys.index_copy_(2, self.slot, keys), self.values.index_copy_(2, self.slot, values)

    def get_seq_length(self, layer_idx: int = 0) -> torch.Tensor:
        return self.slot[0]


class FixedCache:
    """It has only the methods that it can answer exactly: a model that needs another fails its first step."""

    def __init__(self, batch: int, capacity: int, device: torch.device) -> None:
        self.layers: list[LayerCache] = []
        self.slot = torch.zeros(1, dtype=torch.int64, device=device)
        self.unpadded = torch.ones(batch, capacity, dtype=torch.bool, device=device)

    @property
    def capacity(self) -> int:
        return self.unpadded.shape[1]

    @property
    def nbytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self.layers)

    def take(self, prefilled: Any, attention_mask: torch.Tensor) -> None:
        """Empties a DynamicCache into this one, a layer at a time so that the two are never both whole."""
        length = attention_mask.shape[1]
        self.slot.fill_(length)
        self.unpadded.fill_(True)[:, :length] = attention_mask
        for index in range(len(prefilled.layers)):
            source = prefilled.layers.pop(0)
            if index == len(self.layers):
                keys, values = (
                    t.new_empty(*t.shape[:2], self.capacity, t.shape[3]) for t in (source.keys, source.values)
                )
                self.layers.append(LayerCache(keys, values, self.slot))
            layer = self.layers[index]
            for mine, theirs in ((layer.keys, source.keys), (layer.values, source.values)):
                # A sliding layer has kept only its last tokens. A hidden NaN would survive its zero weight.
                mine.zero_()[:, :, length - theirs.shape[2] : length] = theirs

    def advance(self) -> None:
        self.slot += 1

    def copy_to(self, empty: Any, length: int) -> None:
        for index, layer in enumerate(self.layers):
            empty.update(layer.keys[:, :, :length], layer.values[:, :, :length], index)

    def grow(self, capacity: int) -> None:
        more = capacity - self.capacity
        self.unpadded = F.pad(self.unpadded, (0, more), value=True)
        for layer in self.layers:
            layer.keys, layer.values = (F.pad(t, (0, 0, 0, more)) for t in (layer.keys, layer.values))

    def get_seq_length(self, layer_idx: int = 0) -> torch.Tensor:
        return self.slot[0]

    get_query_offset = get_seq_length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.capacity, 0


def caches_only_keys_and_values(model: Any) -> bool:
    kinds = {type(layer) for layer in DynamicCache(config=model.config).layers}
    is_plain = kinds <= {DynamicLayer, DynamicSlidingWindowLayer} and model._supports_default_dynamic_cache()
    # Older transformers lets a model keep state outside its cache, and marks it so.
    return is_plain and not getattr(model, "_is_stateful", False)
