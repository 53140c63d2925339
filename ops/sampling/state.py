"""What `sample` is told, and what it keeps on the device for each row."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch


@dataclass(frozen=True)
class Warpers:
    """They apply in this order, and keep the tokens that transformers' do. A `top_k` of 0 keeps all."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        if not (self.temperature > 0 and self.top_k >= 0 and 0 <= self.top_p <= 1 and 0 <= self.min_p <= 1):
            raise ValueError(f"{self} needs temperature > 0, top_k >= 0, and top_p and min_p from 0 to 1")


class SamplingState:
    """One table, so that one copy brings it to the device or to the host."""

    FIELDS = 6

    def __init__(self, table: torch.Tensor) -> None:
        if table.dtype != torch.int64 or table.shape[:-1] != (self.FIELDS,) or not table.is_contiguous():
            raise ValueError(f"the table must be contiguous int64 [{self.FIELDS}, rows]; call start")
        self.table = table
        self.seeds = table[0]
        self.counts = table[1]  # of tokens so far, which is also the place in the row's random stream
        self.min_counts = table[2]  # before which no eos token is chosen
        self.is_finished = table[3]
        self.tokens = table[4]  # the last call's, as are the log-probabilities
        self.logprobs = table[5].view(torch.float64)

    @classmethod
    def start(cls, seeds: torch.Tensor) -> "SamplingState":
        state = cls(seeds.new_zeros(cls.FIELDS, len(seeds)))
        state.seeds.copy_(seeds)
        return state


class Chosen(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    is_finished: list[bool]

    def check(self) -> None:
        if math.isnan(sum(self.logprobs)):
            raise RuntimeError(
                "a row's scores are NaN or infinite, or leave no token to choose; check the model's dtype"
            )


class Download:
    """A call's results on their way to the host, which waits for them and not for what is queued later."""

    def __init__(self, state: SamplingState) -> None:
        table = state.table
        self._table = table.to("cpu", non_blocking=table.is_cuda, copy=True)
        self._arrived = torch.cuda.current_stream(table.device).record_event() if table.is_cuda else None

    def wait(self) -> Chosen:
        if self._arrived is not None:
            self._arrived.synchronize()
        *_, is_finished, tokens, logprobs = self._table.numpy()
        return Chosen(tokens.tolist(), logprobs.view("float64").tolist(), is_finished.astype(bool).tolist())
