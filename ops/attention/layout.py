"""The byte layout of the KV cache. csrc/attention/tile.cuh is the same in CUDA, and says why."""

from functools import cache
from typing import NamedTuple

import torch

TILE_TOKENS, PAGE_TOKENS = 16, 64
RECENT_TOKENS = 32  # that are also kept in 16 bits
TAG_BYTES = 2 * RECENT_TOKENS * 4  # after them: a word for each side and token, made of its packed bytes
SPAN_BYTES = 16  # and then the positions that they begin and end at, as int32
ROTATED = 64  # values that int4 rotates together, and that then share a scale and a shift
HEAD_SIZES = (64, 128, 256)
BITS = {"fp8": 8, "int4": 4}
KEYS, VALUES = 0, 1


class Tile(NamedTuple):
    """The keys' codes, the values', and then a scale and a shift for each side, group and token."""

    bits: int  # 16 for recent tokens
    head_size: int

    @property
    def groups(self) -> int:
        return {4: self.head_size // ROTATED, 8: 1, 16: 0}[self.bits]

    @property
    def code_bytes(self) -> int:
        return TILE_TOKENS * self.head_size * self.bits // 8

    @property
    def nbytes(self) -> int:
        return 2 * (self.code_bytes + self.groups * TILE_TOKENS * 4)


@cache
def row_offsets(tile: Tile, side: int, device: torch.device) -> torch.Tensor:
    """[tokens, bytes]: where a tile keeps a token's codes, and then its scales and shifts.

    In int4, a byte holds value d of each 16 in its low half, and value d + 8 in its high half.
    """
    token, dim = (
        torch.arange(TILE_TOKENS, device=device)[:, None],
        torch.arange(tile.head_size, device=device),
    )
    if side == KEYS:
        lane, half = (token // 4 * 2 + token % 2) * 4 + dim % 8 // 2, dim % 2
    else:
        lane, half = dim % 8 * 4 + token // 4, token % 2
    bit = (token // 2 % 2 * (tile.head_size // 8) + dim // 8) * tile.bits  # in the lane's halves
    word = bit // 16
    codes = side * tile.code_bytes + word // 4 * 512 + lane * 16 + word % 4 * 4 + half * 2 + bit % 16 // 8
    if tile.bits == 4:
        codes = codes[:, dim % 16 < 8]
    elif tile.bits == 16:
        codes = torch.stack([codes, codes + 1], -1).flatten(1)
    byte = torch.arange(4 * tile.groups, device=device)
    scales = 2 * tile.code_bytes + ((side * tile.groups + byte // 4) * TILE_TOKENS + token) * 4 + byte % 4
    return torch.cat([codes, scales], 1)
