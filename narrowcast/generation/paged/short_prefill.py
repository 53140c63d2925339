"""Prefills of a few hundred tokens, whose launches would take longer than their kernels.

The tokens are padded to a power of two, and all but attention is replayed from CUDA graphs. Attention runs
between those as in any prefill, since it depends on where each prompt begins and on what it has cached.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ...ops.attention import AttentionInputs
from ..fused import Attend
from .attention import Attention
from .batch import ForwardBatch
from .graph import Graphs, PausingStep

MIN_TOKENS, MAX_TOKENS, MAX_SPANS = 16, 1024, 16

Forward = Callable[..., torch.Tensor]  # of the calls of attention, a batch, and `logits_to_keep`


class ShortPrefill:
    """Those of one padded size. The first runs without graphs, as the runner may have no second."""

    def __init__(
        self, forward: Forward, attentions: list[Attention], size: int, model: Any, graphs: Graphs
    ) -> None:
        self._forward, self._attentions, self._graphs = forward, attentions, graphs
        self._dtype = model.dtype
        self._inputs = torch.zeros(5, size, dtype=torch.int64, device=model.device)
        self._last = self._inputs.new_zeros(MAX_SPANS)
        self._chunks = self._inputs.new_zeros(MAX_SPANS, 4, dtype=torch.int32)
        self._buffers: dict[tuple[object, ...], torch.Tensor] = {}  # which layers of the same sizes share
        self._calls: dict[Attention, tuple[list[torch.Tensor], Any, torch.Tensor]] = {}
        self._replay: PausingStep | None = None

    @staticmethod
    def size_for(tokens: int, spans: int) -> int | None:
        is_short = tokens <= MAX_TOKENS and spans <= MAX_SPANS
        return max(1 << (tokens - 1).bit_length(), MIN_TOKENS) if is_short else None

    def __call__(self, batch: ForwardBatch, last: torch.Tensor) -> torch.Tensor:
        # A capture's trial then changes no recurrent state, and the padding all goes to the same experts.
        for tensor in (self._chunks, self._inputs, *self._buffers.values()):
            tensor.zero_()
        if self._calls and self._replay is None and self._inputs.is_cuda:
            self._replay = self._graphs.capture_in_pieces(self._run)
        count, waiting = len(batch.tokens), iter(self._attentions)
        columns = batch.tokens, batch.positions, batch.indices, batch.seq_lens, batch.offsets
        self._inputs[:, :count], self._last[: len(last)] = torch.stack(columns), last
        assert batch.chunks is not None
        self._chunks[: len(last)] = batch.chunks

        def attend() -> None:
            states, sinks, output = self._calls[attention := next(waiting)]
            query, key, value = (each[:count] for each in states)
            output[:count] = attention(batch, AttentionInputs(query, key, value, sinks))

        return (self._replay or self._run)(attend)[: len(last)].clone()

    def _run(self, between: Callable[[], None]) -> torch.Tensor:
        def attend(attention: Attention, inputs: AttentionInputs) -> torch.Tensor:
            query, key, value, sinks, _ = inputs.with_rope_applied()
            states = [self._buffer(i, each.shape).copy_(each) for i, each in enumerate((query, key, value))]
            output = self._buffer(len(states), (*states[0].shape[:2], states[2].shape[2]))
            self._calls[attention] = states, sinks, output
            between()
            return output

        calls: Iterator[Attend] = (partial(attend, attention) for attention in self._attentions)
        tokens, positions, indices, seq_lens, offsets = self._inputs
        batch = ForwardBatch(tokens, positions, indices, seq_lens, offsets, chunks=self._chunks)
        return self._forward(calls, batch, logits_to_keep=self._last)

    def _buffer(self, index: int, shape: tuple[int, ...]) -> torch.Tensor:
        if (key := (index, *shape)) not in self._buffers:
            self._buffers[key] = self._inputs.new_zeros(shape, dtype=self._dtype)
        return self._buffers[key]
