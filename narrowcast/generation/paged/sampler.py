"""Chooses the next token of requests that are each at a length of their own.

Each request draws from a random stream of its own, so its text does not depend on what runs beside it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from ...integrations.transformers import generation as hf
from ...integrations.transformers.processors import WARPERS, SplitProcessors, eos_mask, split_processors
from ...module_inject.parallel import tensor_parallel_group
from ...ops.runtime import FLOAT_DTYPES
from ...ops.sampling import Download, SamplingState, sample
from .batch import Request, to_device

# These run on the whole batch: they do not read a sequence, or allow it to be padded by repeating a token.
BATCHED = (
    *WARPERS.values(),
    transformers.TypicalLogitsWarper,
    transformers.EpsilonLogitsWarper,
    transformers.EtaLogitsWarper,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
    transformers.InfNanRemoveLogitsProcessor,
)


class Sampler:
    def __init__(self, model: Any, config: Any, requests: Sequence[Request]) -> None:
        self._model, self._config, self._device = model, config, model.device
        self._group, self._eos = tensor_parallel_group(model), hf.eos_tokens(config)
        seeds = torch.randint(2**62, (len(requests),), device="cpu").tolist() if config.do_sample else []
        self._seeds = dict(zip(requests, seeds, strict=False))
        split = self._split_processors(requests[0]) if requests else SplitProcessors([], None, 0)
        self._first, self._warpers = split.ahead, split.warpers
        self._is_batched = all(isinstance(processor, BATCHED) for processor in self._first)
        self._own_processors: dict[Request, Any] = {}
        self._is_eos: torch.Tensor | None = None
        self._last: tuple[list[Request], SamplingState] | None = None

    def __call__(
        self, logits: torch.Tensor, spans: list[int], requests: list[Request], newest: torch.Tensor
    ) -> Download:
        """Chooses each request's token from the logits of its span, and writes it to its row of `newest`."""
        rows = [request.row for request in requests]
        in_place = rows == spans == list(range(len(rows)))  # as in most decode steps
        indices = None if in_place else to_device([spans, rows], self._device)
        scores = logits[: len(rows)] if indices is None else logits[indices[0]]
        state = self._state_of(requests)
        if self._is_eos is None:
            self._is_eos = eos_mask(self._eos, logits)
        if self._first or scores.dtype not in FLOAT_DTYPES:
            is_banned = (state.counts < state.min_counts)[:, None] & self._is_eos
            scores = self._process(scores.float().masked_fill(is_banned, -torch.inf), requests)
            state.min_counts.zero_()  # a processor may force the end
            self._last = None
        tokens = sample(
            scores, state, self._warpers, self._is_eos, out=newest[: len(rows)] if in_place else None
        )
        if self._group:  # its ranks have seeds of their own, and their logits may differ in the last bit
            self._group.broadcast(state.table)
            tokens.copy_(state.tokens)
        if indices is not None:
            newest[indices[1]] = tokens
        return Download(state)

    def forget(self, request: Request) -> None:
        self._own_processors.pop(request, None)

    def _state_of(self, requests: list[Request]) -> SamplingState:
        """`sample` advances it, so it is uploaded only when the requests change."""
        if self._last is None or self._last[0] != requests:
            min_new, min_length = self._config.min_new_tokens, self._config.min_length or 0
            table = np.zeros((SamplingState.FIELDS, len(requests)), np.int64)
            table[:3] = (
                [self._seeds.get(request, 0) for request in requests],
                [len(request.tokens) - request.prompt_length for request in requests],
                [min_length - request.prompt_length if min_new is None else min_new for request in requests],
            )
            self._last = requests, SamplingState(to_device(table, self._device))
        return self._last[1]

    def _process(self, scores: torch.Tensor, requests: list[Request]) -> Any:
        """Runs the processors that `sample` does not replace."""
        if self._is_batched:
            needs_past = any(
                isinstance(p, transformers.RepetitionPenaltyLogitsProcessor) for p in self._first
            )
            sequences = self._sequences(requests) if needs_past else None
            for processor in self._first:
                scores = processor(sequences, scores)
            return scores
        for request in requests:
            if request not in self._own_processors:
                self._own_processors[request] = self._split_processors(request).ahead
        pairs = zip(requests, scores.split(1), strict=True)
        return torch.cat([self._own_processors[r](self._sequences([r]), row) for r, row in pairs])

    def _split_processors(self, request: Request) -> SplitProcessors:
        prompt = to_device([request.tokens[: request.prompt_length].tolist()], self._device)
        processors = hf.logits_processors(self._model, self._config, prompt, request.max_length)
        return split_processors(processors, self._config.do_sample, self._eos)

    def _sequences(self, requests: list[Request]) -> torch.Tensor:
        padded = np.empty((len(requests), max(len(request.tokens) for request in requests)), np.int64)
        for row, request in zip(padded, requests, strict=True):
            row[: len(request.tokens)], row[len(request.tokens) :] = request.tokens, request.tokens[0]
        return to_device(padded, self._device)
