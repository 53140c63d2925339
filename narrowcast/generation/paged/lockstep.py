"""The padded batch of `generate` on the pools. All of its rows get a token in each step."""

from collections import deque
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F

from ...integrations.transformers import generation as hf
from ...ops.sampling import Chosen, Download, Warpers
from ..hf_cache import Fill
from ..support import UnsupportedError, media_inputs
from ..waiting import PoolFullError
from .batch import Request, Span, to_device
from .pool import PaddedTokens
from .runner import Runner
from .sampler import draw_seeds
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
        self._new_tokens: list[list[int]] = []  # of each step that the host has waited for
        self._is_finished = [False] * len(self._requests)  # after the last of those
        self._queued: deque[tuple[list[Request], Download]] = deque()  # the later ones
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

    def set_sampling(
        self, warpers: Warpers | None, eos: list[int], pad: int | None, min_new: int, seeds_on: torch.device
    ) -> None:
        self._runner.sampler.params.set(warpers, eos, pad)
        for request in self._requests:
            request.min_new_tokens = min_new
        if warpers:
            draw_seeds(self._requests, seeds_on)

    def choose(self, scores: torch.Tensor, stops: Callable[[torch.Tensor], torch.Tensor] | None) -> None:
        """Queues the choice of tokens from `scores`. Given those, `stops` says which other rows end."""
        sampler = self._runner.sampler
        state = sampler.state_of(self._requests, self._is_finished)
        sampler.choose(scores.to(self._runner.device), state)
        if stops:
            state.is_finished |= stops(state.tokens).bool().to(self._runner.device)
        self._queued.append((self._requests, sampler.place(self._requests, state)))

    def __call__(self, may_choose: bool) -> torch.Tensor | None:
        """Queues a step. Unless it chooses its tokens, returns logits that the next one may overwrite."""
        runner, scheduler, count = self._runner, self._scheduler, len(self._new_tokens) + len(self._queued)
        if self._requests[0].prompt_length + count >= self._requests[0].max_length:
            raise self._full(f"the text is past the model's positions and {count} new tokens")
        results = []
        if spans := scheduler.next_decode():
            requests = list(scheduler.running)
            results.append((requests, runner.decode(spans, scheduler.block_table)))
            scheduler.advance(spans)
            if may_choose and not scheduler.waiting and (download := runner.chosen(len(spans))):
                self._queued.append((requests, download))
                return None
        steps = self._all_new_tokens() if scheduler.waiting else []
        for request in scheduler.waiting:  # which are recomputed
            del request.tokens[request.prompt_length :]
            request.tokens.extend(tokens[self._index[request]] for tokens in steps)
        return self._by_index(results + self._catch_up())

    def wait(self) -> Chosen:
        """The tokens of the oldest choice that is queued."""
        chosen = self._read(*self._queued.popleft())
        self._new_tokens.append(chosen.tokens)
        self._is_finished = chosen.is_finished
        return chosen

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

    def _read(self, requests: list[Request], download: Download) -> Chosen:
        """In the batch's order. A request that has left the step gets the pad token."""
        chosen = download.wait()
        if requests == self._requests:
            return chosen
        pad, places = self._runner.sampler.params.pad_token or 0, {r: i for i, r in enumerate(requests)}
        padded = Chosen([*chosen.tokens, pad], [*chosen.logprobs, 0.0], [*chosen.is_finished, True])
        return padded.at([places.get(request, -1) for request in self._requests])

    def _all_new_tokens(self) -> list[list[int]]:
        return self._new_tokens + [self._read(*each).tokens for each in self._queued]

    def _admit(self) -> None:
        self._scheduler.admit(leaves_room=False)
        if self._scheduler.waiting:
            raise self._full("the batch's KV cache has outgrown memory")

    def _full(self, message: str) -> PoolFullError:
        return PoolFullError(message, self._all_new_tokens(), [r.is_finished for r in self._requests])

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
