"""A request, and the description of one forward pass that reaches the layers."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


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


def to_device(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """Uploads a snapshot of `values`, without waiting for the work that is queued."""
    on_host = torch.tensor(values, dtype=dtype, device="cpu")
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host
