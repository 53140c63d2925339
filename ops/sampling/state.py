"""What `sample` is told, and what it keeps on the device for each row."""

import math
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..runtime import upload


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


class SamplingParams:
    """What holds for all rows. The kernels read it from the device, so a graph follows a later `set`."""

    LAYOUT = struct.Struct("?fidfq?0q")  # of SamplingParams in csrc/sampling/sampling.h

    def __init__(self, vocabulary: int, device: torch.device) -> None:
        self.packed = torch.empty(self.LAYOUT.size, dtype=torch.uint8, device=device)
        self.is_eos = torch.empty(vocabulary, dtype=torch.bool, device=device)
        self.set(None)

    def set(self, warpers: Warpers | None, eos: Sequence[int] = (), pad_token: int | None = None) -> None:
        """Without `warpers`, a row gets its likeliest token. After one of `eos`, it gets any `pad_token`."""
        self.warpers, self.pad_token = warpers, pad_token
        given, vocabulary = warpers or Warpers(), len(self.is_eos)
        scale = min(max(math.log2(math.e) / given.temperature, 1e-30), 1e30)  # or 0 x inf would give NaN
        top_k = given.top_k if given.top_k < vocabulary else 0
        packed = self.LAYOUT.pack(
            warpers is None, scale, top_k, given.top_p, given.min_p, pad_token or 0, pad_token is not None
        )
        is_eos = np.zeros(vocabulary, bool)
        is_eos[[token for token in eos if 0 <= token < vocabulary]] = True  # one such as -1 ends nothing
        upload(np.frombuffer(bytearray(packed), np.uint8), self.packed)
        upload(is_eos, self.is_eos)


class SamplingState:
    """One table, so that one copy brings it to the device or to the host."""

    FIELDS = 6

    def __init__(self, table: torch.Tensor) -> None:
        if table.dtype != torch.int64 or table.shape[1:] != (self.FIELDS,) or not table.is_contiguous():
            raise ValueError(f"the table must be contiguous int64 [rows, {self.FIELDS}]; call start")
        self.table = table
        self.seeds = table[:, 0]
        self.counts = table[:, 1]  # of tokens so far, which is also the place in the row's random stream
        self.min_counts = table[:, 2]  # before which no eos token is chosen
        self.is_finished = table[:, 3]
        self.tokens = table[:, 4]  # the last call's, as are the log-probabilities
        self.logprobs = table[:, 5].view(torch.float64)

    @classmethod
    def start(cls, seeds: torch.Tensor) -> "SamplingState":
        state = cls(seeds.new_zeros(len(seeds), cls.FIELDS))
        state.seeds.copy_(seeds)
        return state


class Mailbox(NamedTuple):
    """Host memory to which `sample` itself writes the new state, so that no copy has to follow it.

    Calls take its two slots by turns, so the host can read one while the next call runs.
    """

    slots: torch.Tensor  # [2, rows or more, fields], pinned. It must outlive the calls
    turn: torch.Tensor  # an int64 beside the logits, whose last bit picks the slot


class Chosen(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    is_finished: list[bool]

    def at(self, rows: Collection[int]) -> "Chosen":
        tokens, logprobs, is_finished = self
        return Chosen([tokens[i] for i in rows], [logprobs[i] for i in rows], [is_finished[i] for i in rows])

    def check(self) -> None:
        if math.isnan(sum(self.logprobs)):
            raise RuntimeError(
                "a row's scores are NaN or infinite, or leave no token to choose; check the model's dtype"
            )


class Download:
    """A state on its way to the host, which waits for it and not for what is queued later."""

    def __init__(self, table: torch.Tensor, device: torch.device) -> None:
        """`table` is on the host, and is filled by the work that is queued on `device`."""
        self._table = table
        self._arrived = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    @classmethod
    def of(cls, table: torch.Tensor) -> "Download":
        return cls(table.to("cpu", non_blocking=table.is_cuda, copy=True), table.device)

    def wait(self) -> Chosen:
        if self._arrived is not None:
            self._arrived.synchronize()
        *_, is_finished, tokens, logprobs = self._table.numpy().T
        return Chosen(tokens.tolist(), logprobs.view("float64").tolist(), is_finished.astype(bool).tolist())
