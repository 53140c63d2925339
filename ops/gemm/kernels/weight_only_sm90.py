"""The weight-only GEMM for Hopper: what it supports, how it is tiled, and its launch."""

import itertools
from functools import lru_cache
from typing import NamedTuple

import torch

from ....op_builder.all_ops import WideningWgmmaBuilder
from ... import runtime
from ...quant import FORMATS, ceil_div
from . import fp8_sm90, launcher, weight_only
from .problem import Operands, Problem

CONSUMER_N = 64
MAX_CONSUMERS = 4
SMALL_TILE_M, LARGE_TILE_M = 64, 128
STEP = 128  # along the inputs


def unsupported_reason(problem: Problem) -> str | None:
    if not runtime.is_hopper(problem.device):
        return "needs a Hopper GPU"
    return (
        "needs an even number of outputs"
        if problem.shape[-2] % 2
        else weight_only.unsupported_reason(problem)
    )


def max_m(problem: Problem) -> int | None:
    if fp8_sm90.promoting_unsupported_reason(problem) is None:  # from here on, rounding the activations pays
        return 128 if problem.groups == 1 else 48 * problem.groups
    # Widening once into memory beats widening for every tile, but only beside PyTorch's dense matmul.
    return 3072 if problem.groups == 1 else None


class Tiling(NamedTuple):
    """As in csrc/gemm/weight_only_sm90/tiling.h."""

    tokens: int
    consumers: int
    max_splits: int
    blocks: int


@lru_cache(maxsize=4096)
def choose_tiling(rows: int, groups: int, n: int, k: int, bits: int, blocks: int) -> Tiling:
    steps = ceil_div(k, STEP)
    if groups > 1:  # the kernel counts the tiles, and splits the odd ones
        room = SMALL_TILE_M if weight_only.room_for(rows, groups) <= SMALL_TILE_M else LARGE_TILE_M
        consumers = min(ceil_div(n, CONSUMER_N), MAX_CONSUMERS)
        return Tiling(min(_width(rows), room), consumers, min(ceil_div(steps, 4), 8), blocks)
    widths = {_width(ceil_div(rows, ceil_div(rows, most))) for most in (32, SMALL_TILE_M, LARGE_TILE_M)}
    choices = itertools.product(sorted(widths), range(1, MAX_CONSUMERS + 1), (1, 2, 4, 8))
    tilings = [Tiling(*choice, blocks) for choice in choices if choice[-1] <= steps]
    return min(tilings, key=lambda tiling: _cost(tiling, rows, n, steps, bits))


def _width(tokens: int) -> int:
    return ceil_div(tokens, 16) * 16


def _cost(tiling: Tiling, rows: int, n: int, steps: int, bits: int) -> float:
    """Roughly a dense product's microseconds, less what all tilings pay. Fitted to rank them on an H100."""
    tokens, consumers, max_splits, blocks = tiling
    waves, tail_tiles = divmod(ceil_div(rows, tokens) * ceil_div(n, consumers * CONSUMER_N), blocks)
    parts = min(blocks // tail_tiles, max_splits) if tail_tiles else 1
    step = 0.13 + 0.085 * consumers + tokens * (0.0008 + 0.0015 * consumers)
    multiplying = step * (waves * steps + (ceil_div(steps, parts) if tail_tiles else 0))
    if parts == 1:
        adding = 0.0
    elif parts == 2 and waves == 0:  # inside a cluster
        adding = 0.7 + 0.0023 * consumers * tokens
    else:
        adding = 0.3 + 0.2 * parts + 0.013 * consumers * tokens
    reading, first_stage = n * steps * STEP * bits / 8 / 3.1e6, 0.05 * bits * consumers
    overlapped: float = (multiplying**6 + reading**6) ** (1 / 6)  # the longer of the two, and a little more
    return first_stage + overlapped + adding


def run(operands: Operands, tiling: Tiling | None = None) -> torch.Tensor:
    x, weight = operands.x, operands.weight
    sizes = x.shape[0], operands.groups, *weight.shape[-2:], FORMATS[weight.format].bits
    tiling = tiling or choose_tiling(*sizes, runtime.multiprocessors(x.device))
    size = tiling.blocks * (2048 + 256 * tiling.consumers * tiling.tokens) if tiling.max_splits > 1 else 0
    workspace = weight.codes.new_empty(size)
    return launcher.multiply(WideningWgmmaBuilder, weight.format, operands, (*tiling, workspace.data_ptr()))
