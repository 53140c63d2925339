"""Chooses the warps of a block of the decode GEMM, the depth of their pipelines, and the block's tiles."""

from functools import cache
from typing import NamedTuple

import torch

from ..quant import ceil_div
from ..runtime import is_hopper, multiprocessors

TILE_N, TILE_M, STAGE_K = 16, 8, 256  # as in csrc/decode/gemv_tiles.cuh
MAX_WARPS, MAX_STAGES = 24, 4
MIN_SHARED_BYTES = 99 * 1024  # that a block can have on every card
HOPPERS_SHARED_BYTES = 226 * 1024
# Of weights with short rows and with long ones, for which deep pipelines matter more than an early start.
LONG_BYTES = 50e6, 20e6
SMALL_BYTES = 16e6  # of weights that take longer to multiply by than to read
HOPPERS_SM_BYTES = 228 * 1024


class Problem(NamedTuple):
    m_tiles: int
    tokens: int  # in each
    slots: int  # that add up in a block
    widths: tuple[int, ...]  # of the matrices
    k: int
    bits: int
    scale_words: int  # of a row in a stage
    has_norm: bool

    @property
    def weight_bytes(self) -> int:
        return self.m_tiles * self.slots * sum(self.widths) * self.k * self.bits // 8

    def blocks(self, tiles: int) -> int:
        return self.m_tiles * sum(ceil_div(width, tiles * TILE_N) for width in self.widths)


class Tiling(NamedTuple):
    slices: int
    stages: int
    tiles: int


def shared_bytes(problem: Problem, tiling: Tiling) -> int:
    """At least GemvLayout's."""
    stage = ceil_div(STAGE_K * problem.bits // 8 + 16 + 4 * problem.scale_words, 8) * 8 * TILE_N
    rows = ceil_div(problem.k, tiling.slices * STAGE_K) * (problem.tokens + problem.has_norm)
    warp = tiling.stages * (stage + 8) + ceil_div(rows * (2 * STAGE_K + 32), 128) * 128 + 4 * TILE_M
    sums = min(tiling.tiles, 2) * (tiling.slices + 1) * problem.tokens * 4 * (TILE_N + 4)
    return problem.slots * (tiling.slices * warp + sums)


@cache
def fits(device: torch.device, tokens: int, k: int) -> bool:
    """Whether a block has room for its tokens and a norm. For a down projection, `k` is that of all slots."""
    return (min(tokens, TILE_M) + 1) * k <= (36864 if is_hopper(device) else 24576)


@cache
def tile_m(device: torch.device, m: int, n: int) -> int:
    """The tokens of a block. A weight too small to fill the card is read again for fewer at a time."""
    return min(ceil_div(m, max(multiprocessors(device) // ceil_div(n, TILE_N), 1)), TILE_M)


@cache
def choose_tiling(device: torch.device, problem: Problem) -> Tiling:
    """Small blocks, and several for each SM.

    A kernel that starts early finds some SMs full of earlier ones. Large blocks would pile up on the others,
    and leave no room for the next kernel to load its weights. Each block converts all of its tokens anew.
    """
    steps, sms, most = (
        ceil_div(problem.k, STAGE_K),
        multiprocessors(device),
        ceil_div(max(problem.widths), TILE_N),
    )
    has_long_rows = problem.m_tiles * problem.tokens * problem.slots == 1 and problem.k >= 4096
    per_sm = 4 if problem.tokens == 1 else 2 if problem.tokens * problem.k <= 16384 else 1
    if has_long_rows:
        per_sm = 2 if problem.k <= 8192 else 1
    tiles = next((n for n in range(1, most) if problem.blocks(n) <= per_sm * sms), most)
    widest = 16 if problem.blocks(tiles) <= sms else 12  # a block that is alone on its SM can take more
    warps = MAX_WARPS // problem.slots if problem.slots > 1 else steps if steps <= widest else 8
    least = ceil_div(problem.tokens, 2)  # the epilogue's warps
    slices = max(ceil_div(steps, ceil_div(steps, warps)), least)
    room = HOPPERS_SHARED_BYTES if is_hopper(device) else MIN_SHARED_BYTES
    while slices > least and shared_bytes(problem, Tiling(slices, 1, tiles)) > room:
        slices -= 1
    resident = 1 if problem.weight_bytes > LONG_BYTES[has_long_rows] else ceil_div(problem.blocks(tiles), sms)
    # An SM's only block may fill it. Otherwise half is left for the next kernel.
    fills = has_long_rows and per_sm == 1
    share = room // 2 if is_hopper(device) and not fills else room
    depths = range(min(tiles * ceil_div(steps, slices), MAX_STAGES if fills else 2), 1, -1)
    deeper = (Tiling(slices, stages, tiles) for stages in depths)
    return next(
        (each for each in deeper if resident * shared_bytes(problem, each) <= share), Tiling(slices, 1, tiles)
    )


@cache
def spreading(device: torch.device, problem: Problem, tiling: Tiling) -> tuple[int, bool]:
    """The shared memory for a block to claim, and whether the next kernel should wait for room.

    Blocks that start early pile up on whichever SMs are free, and the fullest decides a small weight's time.
    So a block claims so much that an SM has room for no more than its even share.
    """
    if not is_hopper(device) or problem.weight_bytes > SMALL_BYTES:
        return 0, False
    if problem.bits == 16:  # as a router, whose blocks are large already
        return 0, problem.m_tiles > 1
    return HOPPERS_SM_BYTES // (ceil_div(problem.blocks(tiling.tiles), multiprocessors(device)) + 1), True
