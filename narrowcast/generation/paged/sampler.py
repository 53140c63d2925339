"""Chooses the next token of requests that are each at a length of their own.

Each request draws from a random stream of its own, so its text does not depend on what runs beside it.
"""

from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np
import torch
import transformers

from ...integrations.transformers import generation as hf
from ...module_inject.parallel import tensor_parallel_group
from .batch import Request, to_device

# These look at nothing but the values of a row's scores, so after top-k they need only those k.
WARPERS = tuple(
    getattr(transformers, name)
    for name in (
        *("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper"),
        *("TypicalLogitsWarper", "EpsilonLogitsWarper", "EtaLogitsWarper", "LogitNormalization"),
    )
)
# With these, a sequence may be padded by repeating a token.
BATCHED = (
    *WARPERS,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
    transformers.InfNanRemoveLogitsProcessor,
)


class Sampler:
    def __init__(self, model: Any, config: Any, requests: Sequence[Request]) -> None:
        seed = int(torch.randint(2**62, (), device="cpu")) if config.do_sample else 0
        self._model, self._config, self._device = model, config, model.device
        self._seeds = {request: f"{seed} {index}" for index, request in enumerate(requests)}
        self._group = tensor_parallel_group(model)
        self._streams: dict[Request, Random] = {}
        self._own_processors: dict[Request, Any] = {}
        self._processors = self._make_processors(requests[0]) if requests else []
        self._is_batched = all(isinstance(processor, BATCHED) for processor in self._processors)
        self.eos_tokens = hf.eos_tokens(config)

    def __call__(self, logits: torch.Tensor, requests: list[Request]) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens, and their log-probabilities under the processed scores."""
        scores, candidates = self._hold_back_eos(logits.to(torch.float32, copy=True), requests), None
        if self._is_batched:
            scores, candidates = self._process_together(scores, requests)
        else:
            scores = torch.cat(
                [self._process(request, row[None]) for request, row in zip(requests, scores, strict=True)]
            )
        logprobs = scores.log_softmax(-1)
        chosen = self._draw(logprobs, requests) if self._config.do_sample else scores.argmax(-1, keepdim=True)
        tokens = chosen if candidates is None else candidates.gather(1, chosen)
        results = tokens[:, 0].contiguous(), logprobs.gather(1, chosen)[:, 0].contiguous()
        # The ranks of one model have seeds of their own, and their logits may differ in the last bit.
        return (
            (self._group.broadcast(results[0]), self._group.broadcast(results[1])) if self._group else results
        )

    def forget(self, request: Request) -> None:
        self._streams.pop(request, None)
        self._own_processors.pop(request, None)

    def _hold_back_eos(self, scores: torch.Tensor, requests: list[Request]) -> torch.Tensor:
        min_new, min_length = self._config.min_new_tokens, self._config.min_length or 0
        early = [
            len(r.tokens) < (min_length if min_new is None else r.prompt_length + min_new) for r in requests
        ]
        if any(early):
            is_early = to_device(early, self._device, torch.bool)
            for token in (token for token in self.eos_tokens if 0 <= token < scores.shape[1]):
                scores[:, token].masked_fill_(is_early, -torch.inf)
        return scores

    def _process_together(self, scores: torch.Tensor, requests: list[Request]) -> tuple[torch.Tensor, Any]:
        """After top-k it keeps only the candidates, so that top-p does not sort the vocabulary."""
        candidates = None
        for processor in self._processors:
            if isinstance(processor, transformers.TopKLogitsWarper):
                scores, candidates = scores.topk(min(processor.top_k, scores.shape[1]))
            else:
                needs_past = isinstance(processor, transformers.RepetitionPenaltyLogitsProcessor)
                scores = processor(self._sequences(requests) if needs_past else None, scores)
        return scores, candidates

    def _process(self, request: Request, scores: torch.Tensor) -> Any:
        if request not in self._own_processors:
            self._own_processors[request] = self._make_processors(request)
        return self._own_processors[request](self._sequences([request]), scores)

    def _make_processors(self, request: Request) -> Any:
        prompt = to_device([request.tokens[: request.prompt_length].tolist()], self._device)
        return hf.logits_processors(self._model, self._config, prompt, request.max_length)

    def _sequences(self, requests: list[Request]) -> torch.Tensor:
        padded = np.empty((len(requests), max(len(request.tokens) for request in requests)), np.int64)
        for row, request in zip(padded, requests, strict=True):
            row[: len(request.tokens)], row[len(request.tokens) :] = request.tokens, request.tokens[0]
        return to_device(padded, self._device)

    def _draw(self, logprobs: torch.Tensor, requests: list[Request]) -> torch.Tensor:
        for request in requests:
            if request not in self._streams:
                self._streams[request] = Random(self._seeds[request])
        draws = to_device(
            [[self._streams[request].random()] for request in requests], self._device, torch.float64
        )
        # In fp32 the sum's rounding would outweigh the rarest tokens, and could pick a masked one.
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        return torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True).clamp(
            max=logprobs.shape[1] - 1
        )
