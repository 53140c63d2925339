"""The weight-only GEMM from sm_80 on: what it supports, how it is tiled, and its launch."""

from functools import lru_cache
from typing import NamedTuple

import torch

from ....op_builder.all_ops import WideningGemmBuilder
from ...quant import FORMATS, ceil_div
from ...runtime import multiprocessors
from . import dequantize_matmul, launcher, weight_only, weight_only_sm90
from .problem import Operands, Problem

SMALL_TILE_N = 32  # of a tile of up to 16 tokens
MAX_N = SMALL_TILE_N * 65535  # a grid has no more rows


def unsupported_reason(problem: Problem) -> str | None:
    if problem.device.type != "cuda":
        return "needs a GPU"
    if problem.shape[-2] > MAX_N:
        return f"needs at most {MAX_N} outputs"
    return weight_only.unsupported_reason(problem)


def max_m(problem: Problem) -> int | None:
    if weight_only_sm90.unsupported_reason(problem):
        return None if dequantize_matmul.unsupported_reason(problem) else 128 * problem.groups
    # It starts and ends a few microseconds sooner than widening_wgmma, but reads the tokens more often.
    if problem.groups > 1:
        return min(problem.groups, 32)
    weights = max(problem.shape[-2] * problem.shape[-1], 1)
    # With 4 bits the bound is instructions, not bytes, and widening_wgmma needs fewer.
    if weights > 10**8 and FORMATS[problem.format].bits == 4:
        return 0
    return min(max(2 * 10**8 // weights, 1), 16)


class Tiling(NamedTuple):
    """As in csrc/gemm/weight_only_sm80/tiling.h."""

    tokens: int
    warps: int


@lru_cache(maxsize=4096)
def choose_tiling(rows: int, groups: int, n: int, bits: int, multiprocessors: int) -> Tiling:
    tokens = next((tokens for tokens in (8, 16, 32) if weight_only.room_for(rows, groups) <= tokens), 64)
    blocks = min(groups, rows) * ceil_div(n, SMALL_TILE_N)
    # Small blocks hide each other's waits, if a multiprocessor gets several. Large ones read longer pieces of
    # a row, which pays in FP8, where there is least to widen per byte.
    streams = bits == 8 and groups == 1 and blocks >= 4 * multiprocessors
    return Tiling(tokens, 8 if tokens > 8 or blocks <= multiprocessors or streams else 4)


def run(operands: Operands, tiling: Tiling | None = None) -> torch.Tensor:
    x, weight = operands.x, operands.weight
    sizes = x.shape[0], operands.groups, weight.shape[-2], FORMATS[weight.format].bits
    tiling = tiling or choose_tiling(*sizes, multiprocessors(x.device))
    return launcher.multiply(WideningGemmBuilder, weight.format, operands, tiling)
