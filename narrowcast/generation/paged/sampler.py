"""Chooses the next token of the running requests, and keeps what that needs in their rows.

A decode step ends with the choice, inside its graph. The host chooses only after a prefill, or after logits
processors of its own, and then replaces the rows. Each request draws from a random stream of its own, so its
text depends neither on who chooses nor on what runs beside it.
"""

from collections.abc import Sequence

import numpy as np
import torch

from ...module_inject.parallel import Group
from ...ops.runtime import FLOAT_DTYPES, capture_lock
from ...ops.sampling import Download, Mailbox, SamplingParams, SamplingState, has_kernel, sample
from .batch import Request, to_device


def draw_seeds(requests: Sequence[Request], device: torch.device) -> None:
    """From the default generator of that device."""
    with capture_lock:
        seeds = torch.randint(2**62, (len(requests),), device=device)
    for request, seed in zip(requests, seeds.tolist(), strict=True):
        request.seed = seed


class Sampler:
    def __init__(self, rows: int, vocabulary: int, device: torch.device, group: Group | None) -> None:
        """The ranks of `group` take the first one's tokens, since their logits may differ in the last bit."""
        self.params, self.is_in_step = SamplingParams(vocabulary, device), has_kernel(vocabulary)
        self.tokens = torch.zeros(rows, dtype=torch.int64, device=device)  # each row's newest
        self.table = SamplingState.start(self.tokens).table
        self._slots = torch.zeros(2, *self.table.shape, dtype=torch.int64, device="cpu")
        self._slots = self._slots.pin_memory() if self.table.is_cuda else self._slots
        self._device, self._group = device, group

    def end_step(self, logits: torch.Tensor, turn: torch.Tensor) -> None:
        """What a decode step of the first rows does last. `turn` counts the steps."""
        if self.is_in_step:
            state, tokens = SamplingState(self.table[: len(logits)]), self.tokens[: len(logits)]
            sample(_readable(logits), state, self.params, tokens, Mailbox(self._slots, turn))

    def download(self, rows: int, turn: int) -> Download:
        """What the step that was just queued chooses. It holds until the step after the next."""
        if self._group is None:
            return Download(self._slots[turn % 2, :rows], self._device)
        state = SamplingState(self._group.broadcast(self.table[:rows]))
        self.tokens[:rows] = state.tokens
        return Download.of(state.table)

    def state_of(self, requests: Sequence[Request], is_finished: Sequence[bool] | bool) -> SamplingState:
        """Before the token that each request is scheduled to get."""
        table = np.zeros((len(requests), SamplingState.FIELDS), np.int64)
        table[:, :3] = [(r.seed, r.length - 1 - r.prompt_length, r.min_new_tokens) for r in requests]
        table[:, 3] = is_finished
        return SamplingState(to_device(table, self._device))

    def choose(self, scores: torch.Tensor, state: SamplingState) -> None:
        sample(_readable(scores), state, self.params)
        if self._group:
            self._group.broadcast(state.table)

    def place(self, requests: Sequence[Request], state: SamplingState) -> Download:
        """Hands the host's choice to the next step, for the requests that have a row."""
        pairs = [(request.row, index) for index, request in enumerate(requests) if request.row >= 0]
        if all(row == index for row, index in pairs) and len(pairs) == len(requests):
            self.table[: len(pairs)], self.tokens[: len(pairs)] = state.table, state.tokens
        else:
            rows, indices = to_device(pairs, self._device).view(-1, 2).T
            self.table[rows], self.tokens[rows] = state.table[indices], state.tokens[indices]
        return Download.of(state.table)


def _readable(scores: torch.Tensor) -> torch.Tensor:
    return scores if scores.dtype in FLOAT_DTYPES else scores.float()
