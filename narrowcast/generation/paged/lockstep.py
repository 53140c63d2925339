"""The padded batch of `generate` on the pools. All of its rows get a token in each step."""

from typing import Any

import torch
import torch.nn.functional as F

from ...integrations.transformers import generation as hf
from ..support import UnsupportedError, media_inputs
from .batch import Request, Span, to_device
from .runner import Runner
from .scheduler import Scheduler


def padded_requests(
    input_ids: torch.Tensor, new_tokens: int, inputs: dict[str, Any]
) -> tuple[list[Request], bool]:
    """A request for each row, and whether the prompts are only their tokens, so that they can be packed."""
    mask, given = inputs["attention_mask"], inputs["position_ids"].cpu()
    mask = torch.ones_like(input_ids, dtype=torch.bool, device="cpu") if mask is None else mask.cpu().bool()
    if mask.shape != input_ids.shape or not mask[:, -1].all() or (mask[:, :-1] > mask[:, 1:]).any():
        raise UnsupportedError("the prompts are padded elsewhere than on the left")
    # Multimodal RoPE has a position for each of time, height and width. Text has the same in all three.
    positions = (given[-3:] if given.ndim == 3 else given[None]).expand(-1, *mask.shape)
    if (positions[:, :, -1] != positions[0, :, -1]).any():
        raise UnsupportedError("a prompt ends in an image")
    is_packed = not media_inputs(inputs) and bool((positions == mask.cumsum(1) - 1)[:, mask].all())
    requests = []
    for index, (row, kept, last) in enumerate(
        zip(input_ids.cpu(), mask, positions[0, :, -1].tolist(), strict=True)
    ):
        prompt = row[kept].tolist() if is_packed else [index] * int(kept.sum())  # equal tokens, other images
        requests.append(Request(prompt, len(prompt) + new_tokens, last + 1 - len(prompt)))
    return requests, is_packed


class Lockstep:
    def __init__(
        self, runner: Runner, scheduler: Scheduler, requests: list[Request], runs_ahead: bool
    ) -> None:
        self.runs_ahead = runs_ahead
        self._runner, self._scheduler, self._requests = runner, scheduler, requests
        self._index = {request: index for index, request in enumerate(requests)}
        self._new_tokens: list[torch.Tensor] = []  # which the host reads only to recompute a request
        self._order: tuple[list[Request], torch.Tensor] = [], runner.tokens[:0]
        scheduler.add(requests)

    def prefill(self) -> torch.Tensor:
        """Runs the prompts, packed, and returns their last logits."""
        return self._by_index(self._catch_up())

    def load(self, prefilled: Any) -> None:
        """Takes the prompts from the cache of the model's own pass, in which they are padded on the left."""
        runner, scheduler = self._runner, self._scheduler
        self._admit()
        spans = [Span(request, 0, request.length) for request in self._requests]
        batch = runner.prefill_batch(spans, scheduler.block_table)
        for index, layer in runner.kv.layers.items():
            given = prefilled.layers[index].keys, prefilled.layers[index].values
            # A sliding layer has kept only its last tokens.
            packed = (
                torch.cat(
                    [
                        F.pad(row, (0, 0, end - row.shape[1], 0))
                        for row, (*_, end) in zip(t, spans, strict=True)
                    ],
                    1,
                )
                for t in given
            )
            layer.write(batch, *(t.transpose(0, 1).to(layer.spec.dtype) for t in packed))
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
            raise RuntimeError(
                f"the text is past {len(self._new_tokens)} new tokens and the model's positions"
            )
        results = []
        if spans := scheduler.next_decode():
            requests = list(scheduler.running)
            runner.tokens[: len(spans)] = (
                tokens if requests == self._requests else tokens[self._indices(requests)]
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

    def copy_to(self, empty: Any, length: int) -> None:
        """Fills a cache of transformers', padded on the left to `length` tokens."""
        runner = self._runner
        rows = to_device([request.row for request in self._requests], runner.device)
        for index in runner.layout.states:
            empty.layers[index] = runner.states.copy(index, rows, length)
        for index, layer in runner.kv.layers.items():
            kept = layer.spec.window or length
            pairs = (layer.read(r.row, max(r.cached - kept, 0), r.cached) for r in self._requests)
            keys, values = (
                torch.stack([F.pad(row.transpose(0, 1), (0, 0, length - len(row), 0)) for row in side])
                for side in zip(*pairs, strict=True)
            )
            empty.update(keys, values, index)

    def _admit(self) -> None:
        self._scheduler.admit(leaves_room=False)
        if self._scheduler.waiting:
            raise torch.OutOfMemoryError(
                "the batch's KV cache has outgrown memory; use a smaller batch, or generate_batch, "
                "in which requests wait for room"
            )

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
            whole[self._indices(requests)] = logits
        return whole

    def _indices(self, requests: list[Request]) -> torch.Tensor:
        if requests != self._order[0]:
            self._order = (
                requests,
                to_device([self._index[request] for request in requests], self._runner.device),
            )
        return self._order[1]
