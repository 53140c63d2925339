"""One decode step over fixed buffers: a CUDA graph on a GPU, and the same calls one by one elsewhere."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...integrations.transformers.generation import CACHE_KEY
from .. import graph
from .cache import FixedCache

CAPACITY_MULTIPLE = 256  # tokens
HEADROOM = 512  # the least room for new tokens, if that many may come


def capacity_for(length: int, max_length: int) -> int:
    """The tokens that a cache makes room for. It grows by half, so an unreached limit takes no memory."""
    wanted = min(length + max(length // 2, HEADROOM), max(max_length, length + 1))
    return -(-wanted // CAPACITY_MULTIPLE) * CAPACITY_MULTIPLE


class DecodeStep:
    runs_ahead = True

    def __init__(self, cache: FixedCache) -> None:
        self.cache = cache
        self.tokens, self.positions = (cache.slot.new_zeros(len(cache.attention_mask), 1) for _ in range(2))
        self.model: Any = None  # a decode copy
        self._run: Callable[[], torch.Tensor] | None = None
        self._length = self._max_length = 0
        self._stream = _stream_of(self.tokens)  # where its memory is, and its last replay may still run

    def suits(self, batch: int, length: int, max_length: int) -> bool:
        """Whether reusing it beats a new capture. Even empty slots cost a little time."""
        fits = length < self.cache.capacity <= 8 * capacity_for(length, max_length)
        return fits and batch == len(self.tokens) and self._stream == _stream_of(self.tokens)

    def start(self, prefilled: Any, mask: torch.Tensor, positions: torch.Tensor, max_length: int) -> None:
        self.cache.take(prefilled, mask)
        self.positions.copy_(positions[:, -1:] + 1)
        self._length, self._max_length = mask.shape[1], max_length

    def prepare(self, model: Any) -> None:
        """Captures the step, or raises. The trial run writes only the slot that the next step writes."""
        self.model = self._run = None
        run = partial(_forward, model, self.tokens, self.positions, self.cache)
        if self.tokens.is_cuda:
            (self._run,) = graph.capture([run], model)
        else:
            run()
            self._run = run
        self.model = model

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        """Queues the step, and returns logits [batch, vocabulary] that the next one overwrites."""
        if self._length == self.cache.capacity:
            self.cache.grow(capacity_for(self._length, self._max_length))
            self.prepare(self.model)
        assert self._run is not None
        self.tokens.copy_(tokens[:, None])
        logits = self._run()
        self.cache.advance()
        self.positions += 1
        self._length += 1
        return logits

    def finish(self, is_finished: list[bool]) -> None:
        """Rows that have ended go on, since the batch has one size."""

    def copy_to(self, empty: Any, length: int) -> None:
        self.cache.copy_to(empty, length)


def _stream_of(tensor: torch.Tensor) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None


def _forward(model: Any, tokens: torch.Tensor, positions: torch.Tensor, cache: FixedCache) -> torch.Tensor:
    inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": cache.attention_mask}
    logits: torch.Tensor = model(**inputs, **{CACHE_KEY: cache}, use_cache=True, return_dict=True).logits
    return logits[:, -1]
