"""Our forms of transformers' Cache: one in FP8 or INT4 that grows by pages, and a view of the pool."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin

from .pages import PackedKV, Pages

Fill = Callable[[Any], Any]  # takes an empty layer of a cache, and returns it filled from the pool

_view_lock = threading.RLock()


class QuantizedCacheLayer(CacheLayerMixin):
    def __init__(self, format: str, head_size: int, window: int | None) -> None:
        super().__init__()
        self.format, self.head_size, self.window = format, head_size, window
        self.is_sliding = window is not None
        self.pages: Pages | None = None
        self.length = 0

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.is_initialized = True
        self.pages = Pages.like(key_states, value_states, self.format, self.head_size, self.window)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Appends, and returns the dequantized past followed by the new tokens as they were given."""
        pages, start, first = self._make_room(key_states, value_states), self.length, self._first_seen
        result, starts = (key_states, value_states), pages.for_each_sequence(start)
        if start:
            # One token first: it replaces whatever a discarded decode step left among the recent ones, and
            # more could push the past out of a window.
            pages.append(key_states[:, :, :1], value_states[:, :, :1], starts)
            past = pages.read(first, start + 1, key_states.dtype)
            keys, values = (
                torch.cat([old[:, :, :-1], new], 2) for old, new in zip(past, result, strict=True)
            )
            result = keys, values
        pages.append(key_states, value_states, starts)
        self.length += key_states.shape[2]
        return result

    def update_packed(self, keys: torch.Tensor, values: torch.Tensor) -> PackedKV:
        """Appends a single token."""
        pages, first = self._make_room(keys, values), self._first_seen
        pages.append(keys, values, pages.for_each_sequence(self.length))
        self.length += 1
        return PackedKV(pages, pages.for_each_sequence(self.length), first)

    def allocate(self, keys: torch.Tensor, values: torch.Tensor, length: int) -> Pages:
        """Makes it hold `length` tokens of zeros, to be filled in. `keys` and `values` have no tokens."""
        self.length = length
        return self._make_room(keys, values)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length - self._first_seen, self._first_seen

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.window or -1

    def reset(self) -> None:
        self.pages, self.length, self.is_initialized = None, 0, False

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.pages is not None:
            self.pages = self.pages.selected(torch.as_tensor(indices))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.pages is not None:
            self.batch_select_indices(torch.arange(self.pages.cache.batch).repeat_interleave(repeats))

    @property
    def _first_seen(self) -> int:
        """The first token that the next one attends to."""
        return max(self.length + 1 - self.window, 0) if self.window else 0

    def _make_room(self, keys: torch.Tensor, values: torch.Tensor) -> Pages:
        if self.pages is None:
            self.lazy_initialization(keys, values)
        assert self.pages is not None
        if (needed := self.length + keys.shape[2]) > self.pages.cache.capacity:
            self.pages = self.pages.resized(needed)
        return self.pages


class QuantizedCache(Cache):
    """A cache for any attention. It gives dequantized tensors, except while ours reads it packed."""

    is_read_packed = False

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        layer = self.layers[layer_idx]
        if self.is_read_packed and isinstance(layer, QuantizedCacheLayer):
            return (layer.update_packed(key_states, value_states),) * 2
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise NotImplementedError(
                "a quantized KV cache cannot be cropped, since a sliding layer overwrites its past; "
                "start from an empty cache, or from a copy.deepcopy that was made earlier"
            )


class PoolView:
    """Mixed into a cache whose tokens still lie in the pool. It copies them out when its layers are read."""

    _layers: list[Any]
    _fills: dict[int, Fill]
    _origin: tuple[type, bool]  # the cache's own class, and whether it was made in inference mode

    def __getattr__(self, name: str) -> Any:
        if name == "layers":
            detach(self)
        return object.__getattribute__(self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        detach(self)
        return self.__reduce_ex__(protocol)


def as_view(empty: Any, fills: dict[int, Fill]) -> None:
    state, kind = vars(empty), empty.__class__
    state.update(_layers=state.pop("layers"), _fills=fills, _origin=(kind, torch.is_inference_mode_enabled()))
    empty.__class__ = _view_class(kind)


def detach(view: Any) -> None:
    """Makes a view an ordinary cache. It lets go of each layer of the pool as soon as it has copied it."""
    with _view_lock:
        if not isinstance(view, PoolView):
            return
        (kind, is_inference), layers, fills = view._origin, view._layers, view._fills
        with torch.inference_mode(is_inference), torch.no_grad():
            for index in list(fills):
                layers[index] = fills[index](layers[index])
                del fills[index]
        if torch.cuda.is_initialized():  # the next call may write the pool on another stream
            torch.cuda.current_stream().synchronize()
        vars(view)["layers"], view.__class__ = layers, kind
        for name in ("_layers", "_fills", "_origin"):
            del vars(view)[name]


@cache
def _view_class(kind: Any) -> type:
    return type(kind.__name__, (PoolView, kind), {})
