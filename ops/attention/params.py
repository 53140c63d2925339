"""What a layer's causal attention takes and computes, and the plain PyTorch form of it."""

from typing import NamedTuple, TypeVar

import torch

from ..decode import Rope

Position = TypeVar("Position", int, torch.Tensor)


class AttentionInputs(NamedTuple):
    query: torch.Tensor  # [tokens, heads, key dim]
    key: torch.Tensor  # [tokens, KV heads, key dim]
    value: torch.Tensor  # [tokens, KV heads, value dim]
    sinks: torch.Tensor | None = None
    rope: Rope | None = None  # that the query and the key still need

    def with_rope_applied(self) -> "AttentionInputs":
        query, key, value, sinks, rope = self
        return AttentionInputs(*rope(query, key), value, sinks) if rope else self


class AttentionParams(NamedTuple):
    scale: float
    window: int | None = None
    chunked: bool = False  # the window starts at a multiple of its size, and does not slide
    softcap: float | None = None

    def first_visible(self, position: Position) -> Position:
        """The first token that the one at `position` attends to. It may be negative."""
        if self.window is None:
            return position * 0
        return position // self.window * self.window if self.chunked else position + 1 - self.window

    def visible(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """[queries, keys], from the positions of each."""
        return (keys <= queries[:, None]) & (keys >= self.first_visible(queries)[:, None])


def masked_attention(
    query: torch.Tensor,  # [batch, queries, heads, key dim]
    keys: torch.Tensor,  # [batch, length, KV heads, key dim]
    values: torch.Tensor,  # [batch, length, KV heads, value dim]
    visible: torch.Tensor,  # [batch, queries, length]
    sinks: torch.Tensor | None,  # [heads]: a score that counts in the softmax, and has no value
    params: AttentionParams,
) -> torch.Tensor:
    grouped = query.unflatten(2, (keys.shape[2], -1)).float()
    scores = torch.einsum("bqhgd,bkhd->bqhgk", grouped, keys.float()) * params.scale
    if params.softcap:
        scores = (scores / params.softcap).tanh() * params.softcap
    scores = scores.masked_fill(~visible[:, :, None, None], -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.view(keys.shape[2], -1, 1).float())
    weights = (scores - total).exp()
    return torch.einsum("bqhgk,bkhd->bqhgd", weights, values.float()).flatten(2, 3).to(query.dtype)
