"""The padded batch of `generate` on the pools. All of its rows get a token in each step."""

from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F

from ...integrations.transformers import generation as hf
from ..hf_cache import Fill
from ..support import UnsupportedError, media_inputs
from ..waiting import PoolFullError
from .batch import Request, Span, to_device
from .pool import PaddedTokens
from .runner import Runner
from .scheduler import Scheduler


class PaddedPrompts:
    """The rows of `generate` as requests, which leave out the tokens that the mask hides."""

    def __init__(self, input_ids: torch.Tensor, new_tokens: int, inputs: dict[str, Any]) -> None:
        mask, given = inputs["attention_mask"], inputs["position_ids"].cpu()
        # transformers may drop a mask that hides nothing.
        self.mask = mask = (torch.ones_like(input_ids) if mask is None else mask).cpu().bool()
        if mask.shape != input_ids.shape or not mask.numel() or not mask.any(1).all():
            raise UnsupportedError("the mask has another shape than the prompts, or leaves one no token")
        # Multimodal RoPE has a position for each of time, height and width. Text has the same in all three.
        positions = (given[-3:] if given.ndim == 3 else given[None]).expand(-1, *mask.shape)
        if (positions[:, :, -1] != positions[0, :, -1]).any():
            raise UnsupportedError("a prompt ends in an image")
        self.has_holes = bool((mask[:, :-1] > mask[:, 1:]).any())  # padding elsewhere than on the left
        counts_up = bool((positions == mask.cumsum(1) - 1)[:, mask].all())
        self.is_packed = counts_up and not self.has_holes and not media_inputs(inputs)  # only their tokens
        self.requests = []
        rows = zip(input_ids.cpu(), mask, positions[0, :, -1].tolist(), strict=True)
        for index, (row, kept, last) in enumerate(rows):
            # Unless they are packed, equal tokens must share no pages: they may have other images.
            prompt = row[kept].tolist() if self.is_packed else [index] * int(kept.sum())
            count = len(prompt)
            self.requests.append(Request(prompt, count + new_tokens, last + 1 - count, len(row) - count))


class Lockstep:
    def __init__(
        self, runner: Runner, scheduler: Scheduler, prompts: PaddedPrompts, runs_ahead: bool
    ) -> None:
        self.runs_ahead = runs_ahead  # whether a step that was not needed does no harm
        self._runner, self._scheduler = runner, scheduler
        self._requests, self._mask = prompts.requests, prompts.mask
        self._index = places = {request: index for index, request in enumerate(self._requests)}
        self._new_tokens: list[torch.Tensor] = []  # which the host reads only to recompute a request
        self._indices = lru_cache(1)(lambda *some: to_device([places[each] for each in some], runner.device))
        scheduler.waiting.extend(self._requests)

    def prefill(self) -> torch.Tensor:
        """Runs the prompts, packed, and returns their last logits."""
        return self._by_index(self._catch_up())

    def load(self, prefilled: Any) -> None:
        """Takes the prompts from the cache of the model's own pass, in which they are padded."""
        runner, scheduler = self._runner, self._scheduler
        self._admit()
        spans = [Span(request, 0, request.length) for request in self._requests]
        batch = runner.prefill_batch(spans, scheduler.block_table)
        rows, columns = self._mask.nonzero().T.to(runner.device)
        for index, layer in runner.kv.layers.items():
            given = prefilled.layers[index].keys, prefilled.layers[index].values
            # A sliding layer has kept only its last tokens, and no step reads the others.
            kept = (columns - self._mask.shape[1] + given[0].shape[2]).clamp(min=0)
            layer.write(batch, *(t[rows, :, kept].to(layer.spec.dtype) for t in given))
        for index in runner.layout.states:
            for mine, theirs in zip(
                runner.states.tensors(index), hf.states_of(prefilled.layers[index]), strict=True
            ):
                mine[: len(theirs)] = theirs
        scheduler.advance(spans)

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        """Queues a step, and returns logits [batch, vocabulary] that the next one may overwrite."""
        runner, scheduler = self._runner, self._scheduler
        self._new_tokens.append(tokens)
        if self._requests[0].prompt_length + len(self._new_tokens) >= self._requests[0].max_length:
            raise self._full(f"the text is past the model's positions and {len(self._new_tokens)} new tokens")
        results = []
        if spans := scheduler.next_decode():
            requests = list(scheduler.running)
            runner.tokens[: len(spans)] = (
                tokens if requests == self._requests else tokens[self._indices(*requests)]
            )
            results.append((requests, runner.decode(spans, scheduler.block_table)))
            scheduler.advance(spans)
        for request in scheduler.waiting:
            del request.tokens[request.prompt_length :]
            request.tokens.extend(torch.stack(self._new_tokens)[:, self._index[request]].tolist())
        return self._by_index(results + self._catch_up())

    def finish(self, is_finished: list[bool]) -> None:
        """Frees the rows that will only get pads from now on."""
        for request, has_ended in zip(self._requests, is_finished, strict=True):
            if has_ended and not request.is_finished:
                self._scheduler.finish(request)

    def fills(self, length: int) -> dict[int, Fill]:
        """For each layer of a cache of `length` tokens, what reads it from the pool. Padding is zeros."""
        runner = self._runner
        rows = to_device([request.row for request in self._requests], runner.device)
        tokens = PaddedTokens.of(F.pad(self._mask, (0, length - self._mask.shape[1]), value=True), rows)
        fills: dict[int, Fill] = {i: partial(layer.copy_to, tokens) for i, layer in runner.kv.layers.items()}
        for index in runner.layout.states:
            fills[index] = partial(_replace, runner.states.copy(index, rows, length))
        return fills

    def _admit(self) -> None:
        self._scheduler.admit(leaves_room=False)
        if self._scheduler.waiting:
            raise self._full("the batch's KV cache has outgrown memory")

    def _full(self, message: str) -> PoolFullError:
        return PoolFullError(message, self._new_tokens, [request.is_finished for request in self._requests])

    def _catch_up(self) -> list[tuple[list[Request], torch.Tensor]]:
        """Prefills the requests that have no row."""
        results, scheduler = [], self._scheduler
        if scheduler.waiting:
            self._admit()
        while spans := scheduler.next_prefill():
            logits, ready = self._runner.prefill(spans, scheduler.block_table), scheduler.advance(spans)
            chosen = to_device([span for _, span in ready], logits.device)
            results.append(([request for request, _ in ready], logits[chosen]))
        return results

    def _by_index(self, results: list[tuple[list[Request], torch.Tensor]]) -> torch.Tensor:
        if results[0][0] == self._requests:
            return results[0][1]
        whole = results[0][1].new_zeros(len(self._requests), results[0][1].shape[1])
        for requests, logits in results:
            whole[self._indices(*requests)] = logits
        return whole


def _replace(layer: Any, _empty: Any) -> Any:
    return layer
