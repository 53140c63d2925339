"""The logits processors of requests that are each at a length of their own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from ...integrations.transformers import generation as hf
from ...integrations.transformers.processors import WARPERS, SplitProcessors, split_processors
from ...ops.sampling import SamplingState
from .batch import Request, to_device
from .sampler import draw_seeds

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


class Processors:
    """Runs those that the sampler does not replace, and has the settings of those that it does."""

    def __init__(self, model: Any, config: Any, requests: Sequence[Request]) -> None:
        """It gives each request its seed, and the number of tokens before which it cannot end."""
        self._model, self._config, self._device = model, config, model.device
        self.eos = hf.eos_tokens(config)
        split = self._split_processors(requests[0]) if requests else SplitProcessors([], None, 0)
        self.ahead, self.warpers = split.ahead, split.warpers
        self._is_batched = all(isinstance(processor, BATCHED) for processor in self.ahead)
        self._own_processors: dict[Request, Any] = {}
        min_new, min_length = config.min_new_tokens, config.min_length or 0
        for request in requests:
            request.min_new_tokens = min_length - request.prompt_length if min_new is None else min_new
        if config.do_sample:
            draw_seeds(requests, torch.device("cpu"))

    def __call__(self, logits: torch.Tensor, requests: list[Request], state: SamplingState) -> Any:
        """The scores to choose from. It may overwrite `logits`."""
        if not self.ahead:
            return logits
        scores = logits.float()
        eos = to_device([token for token in self.eos if 0 <= token < logits.shape[1]], self._device)
        scores[:, eos] = scores[:, eos].masked_fill((state.counts < state.min_counts)[:, None], -torch.inf)
        state.min_counts.zero_()  # a processor may force the end
        if self._is_batched:
            needs_past = any(isinstance(p, transformers.RepetitionPenaltyLogitsProcessor) for p in self.ahead)
            sequences = self._sequences(requests) if needs_past else None
            for processor in self.ahead:
                scores = processor(sequences, scores)
            return scores
        for request in requests:
            if request not in self._own_processors:
                self._own_processors[request] = self._split_processors(request).ahead
        pairs = zip(requests, scores.split(1), strict=True)
        return torch.cat([self._own_processors[r](self._sequences([r]), row) for r, row in pairs])

    def forget(self, request: Request) -> None:
        self._own_processors.pop(request, None)

    def _split_processors(self, request: Request) -> SplitProcessors:
        prompt = to_device([request.tokens[: request.prompt_length].tolist()], self._device)
        processors = hf.logits_processors(self._model, self._config, prompt, request.max_length)
        return split_processors(processors, self._config.do_sample, self.eos)

    def _sequences(self, requests: list[Request]) -> torch.Tensor:
        padded = np.empty((len(requests), max(len(request.tokens) for request in requests)), np.int64)
        for row, request in zip(padded, requests, strict=True):
            row[: len(request.tokens)], row[len(request.tokens) :] = request.tokens, request.tokens[0]
        return to_device(padded, self._device)
