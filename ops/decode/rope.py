"""The norms of the queries' and the keys' heads, and the rotary embedding."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...op_builder.all_ops import DecodeBuilder
from ..runtime import aligned, launch, typed
from .norm import Norm, has_kernel, norm_fields

MAX_HEAD_SIZE = 256


class Rotary(NamedTuple):
    """Turns a head's first `size` values in pairs: neighbours if `interleaved`, or else `size / 2` apart."""

    cos: torch.Tensor  # [tokens, size], or half of that if both values of a pair read one entry
    sin: torch.Tensor
    size: int
    interleaved: bool

    def for_kernel(self, dtype: torch.dtype) -> "Rotary":
        """With tables that are aligned, and in the heads' `dtype` or in fp32."""
        cos, sin = (aligned(t if t.dtype == dtype else t.float()) for t in (self.cos, self.sin))
        return self._replace(cos=cos, sin=sin)

    def reference(self, x: torch.Tensor) -> torch.Tensor:
        head, half = x[..., : self.size], self.size // 2
        columns = torch.arange(self.size, device=x.device)
        if self.interleaved:
            turned, columns = torch.stack([-head[..., 1::2], head[..., ::2]], -1).flatten(-2), columns // 2
        else:
            turned, columns = (
                torch.cat([-head[..., half:], head[..., :half]], -1),
                columns % self.cos.shape[1],
            )
        head = head * self.cos[:, None, columns] + turned * self.sin[:, None, columns]
        return torch.cat([head, x[..., self.size :]], -1)


@dataclass
class Rope:
    """What happens to queries and keys before attention. To decode, attention's own kernel can apply it."""

    size: int  # of a head
    norms: tuple[Norm | None, Norm | None]
    rotary: Rotary | None

    def __post_init__(self) -> None:
        turned = self.rotary.size if self.rotary else 0
        if not turned <= self.size <= MAX_HEAD_SIZE or self.size % 8 or turned % 8:
            raise NotImplementedError(
                f"RoPE's kernel takes and turns multiples of 8 values, up to {MAX_HEAD_SIZE}"
            )

    def __call__(self, query: torch.Tensor, key: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each is [tokens, heads, size], whose tokens and heads may lie apart."""
        (tokens, heads, size), rotary = query.shape, self.rotary
        pairs = list(zip((query, key), self.norms, strict=True))
        if not has_kernel(query):
            normed = [norm.reference(x) if norm else x.float() for x, norm in pairs]
            out = (rotary.reference(torch.cat(normed, 1)) if rotary else torch.cat(normed, 1)).to(query.dtype)
            return out[:, :heads], out[:, heads:]
        out = query.new_empty(tokens, heads + key.shape[1], size)
        rotary = rotary and rotary.for_kernel(out.dtype)
        inputs = *(heads_fields(x, norm) for x, norm in pairs), rotary_fields(rotary)
        launch(DecodeBuilder, "rope", out.device, (*inputs, *typed(out), tokens, size))
        return out[:, :heads], out[:, heads:]


def heads_fields(x: torch.Tensor, norm: Norm | None) -> tuple[object, ...]:
    return x.data_ptr(), x.stride(0), x.stride(1), x.shape[1], norm_fields(norm)


def rotary_fields(rotary: Rotary | None) -> tuple[int, ...]:
    if rotary is None:
        return 0, 0, 0, 0, 0, False
    return rotary.cos.data_ptr(), *typed(rotary.sin), rotary.size, rotary.cos.shape[1], rotary.interleaved
