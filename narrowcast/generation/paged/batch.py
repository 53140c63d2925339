"""A request, and the description of one forward pass that reaches the layers."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from ...ops.runtime import upload


class Request:
    """One sequence that is being generated."""

    def __init__(
        self, prompt: Sequence[int], max_length: int, position_offset: int = 0, padding: int = 0
    ) -> None:
        self.tokens = array("q", prompt)
        self.logprobs: list[float] = []
        self.prompt_length, self.max_length = len(prompt), max_length
        self.position_offset = position_offset  # of new tokens, after an image that took fewer positions
        self.padding = padding  # in `generate`, which the length of transformers' cache would count
        self.seed = 0  # of its random stream
        self.min_new_tokens = 0  # before which it gets no eos token
        self.length = len(prompt)  # counts a token as soon as it is scheduled, before the host knows it
        self.cached = 0  # tokens
        self.row = -1  # in the block table and every other tensor of requests; -1 while it has none
        self.pages: list[int] = []
        self.followers: list[Request] = []  # with the same prompt; they wait for this one's prefill
        self.is_finished = False


class Span(NamedTuple):
    """The tokens of a request that a pass computes."""

    request: Request
    start: int
    end: int


@dataclass
class ForwardBatch:
    """A pass over packed tokens, [1, tokens]: chunks of prompts, or one token for each of the first rows."""

    tokens: torch.Tensor
    positions: torch.Tensor  # what the model is told
    indices: torch.Tensor  # each token's place in its sequence
    seq_lens: torch.Tensor  # for each token, its sequence's length so far
    offsets: torch.Tensor  # `indices`, with any padding, less each token's place in the pass
    spans: Sequence[Span] = ()  # only in a prefill
    chunks: torch.Tensor | None = None  # the spans on the device, as ops.decode.delta_rule takes them
    shared: dict[Any, Any] = field(default_factory=dict)  # what one layer has worked out for the next


class StepInputs:
    """The positions and lengths of a decode step. Each step advances them for the next, on the device.

    The host keeps a copy, and so uploads them only when a request has come, gone or moved.
    """

    def __init__(self, rows: int, device: torch.device) -> None:
        # The four tensors of a ForwardBatch, the turn, and what a step adds to each: 0 in a row of padding.
        self._table = torch.zeros(6, rows, dtype=torch.int64, device=device)
        self._copy: np.ndarray | None = None
        self.turn, self.device_turn = 0, self._table[4, 0]  # the steps so far

    def set(self, spans: Sequence[Span]) -> None:
        table, count = np.zeros(self._table.shape, np.int64), len(spans)
        positions, indices, seq_lens, offsets, turn, increments = table
        indices[:count] = [start for _, start, _ in spans]
        positions[:count] = [start + request.position_offset for request, start, _ in spans]
        offsets[:count] = [start + request.padding for request, start, _ in spans]
        offsets -= np.arange(len(offsets))
        seq_lens[:], increments[:count] = indices + 1, 1
        turn[: max(count, 1)] = self.turn  # a step of only padding takes its turn too
        if self._copy is None or not np.array_equal(table, self._copy):
            upload(table, self._table)
            self._copy = table

    def batch(self, tokens: torch.Tensor) -> ForwardBatch:
        positions, indices, seq_lens, offsets = self._table[:4, : len(tokens)]
        return ForwardBatch(tokens, positions, indices, seq_lens, offsets)

    def advance(self) -> None:
        """The last part of a step."""
        self._table[:-1].add_(self._table[-1])

    def note_step(self) -> None:
        assert self._copy is not None
        self._copy[:-1] += self._copy[-1]
        self.turn += 1

    def forget(self) -> None:
        """The copy is wrong if the last call was interrupted."""
        self._copy = None


def to_device(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """Uploads a snapshot of `values`, without waiting for the work that is queued."""
    on_host = torch.tensor(values, dtype=dtype, device="cpu")
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host
