"""The kernel for few rows, which widens weights in registers: what it supports, its tiling and its launch."""

from functools import lru_cache
from typing import NamedTuple

import torch

from ..op_builder.all_ops import WideningGemmBuilder
from . import fp8_gemm, widening
from .grouping import ceil_div
from .launch import multiprocessors
from .problem import Operands, Problem

MOST_WARPS = 8  # in a block
WARPS_PER_MULTIPROCESSOR = 16  # that fit, at 128 registers a thread


def objection(problem: Problem) -> str | None:
    return "needs a GPU" if problem.device.type != "cuda" else widening.objection(problem)


def most_rows(problem: Problem) -> int:
    """It reads a weight once per 16 rows, so beyond some number the next kernel is faster."""
    groups = problem.shape[0] if len(problem.shape) == 3 else 1
    return 8 if fp8_gemm.objection(problem) is None else 80 * groups


class Tiling(NamedTuple):
    """As in csrc/widening_gemm/widening_gemm.h."""

    features: int
    tokens: int
    warps: int


@lru_cache(maxsize=4096)
def choose_tiling(rows: int, groups: int, features: int, depth: int, multiprocessors: int) -> Tiling:
    """The sizes are on the device, so this plans for an even routing. Any routing is computed correctly."""
    busy_groups = min(groups, rows)
    mean = ceil_div(rows, busy_groups)
    tokens = 8 if rows <= 8 or mean <= 4 else 16

    def blocks(tile_features: int) -> int:
        return busy_groups * ceil_div(mean, tokens) * ceil_div(features, tile_features)

    # Wide tiles read the tokens half as often, if there are enough of them to go round.
    tile_features = 32 if blocks(32) >= 2 * multiprocessors else 16
    # Enough warps to fill the card, and to keep each one's walk short, but with two steps each to overlap.
    steps = ceil_div(depth, widening.STEP)
    wanted = max(WARPS_PER_MULTIPROCESSOR * multiprocessors // blocks(tile_features), min(steps // 8, 4), 1)
    return Tiling(tile_features, tokens, 1 << (min(wanted, ceil_div(steps, 2), MOST_WARPS).bit_length() - 1))


def run(operands: Operands, tiling: Tiling | None = None) -> torch.Tensor:
    x, features = operands.x, operands.weight.shape[-2]
    tiling = tiling or choose_tiling(x.shape[0], operands.groups, features, x.shape[1], multiprocessors(x.device))
    return widening.multiply(WideningGemmBuilder, operands, tiling)
