"""The widening kernel for Hopper: what it supports, how it is tiled, and its launch."""

import itertools
from functools import lru_cache
from typing import NamedTuple

import torch

from ..op_builder.all_ops import WideningWgmmaBuilder
from . import fp8_gemm, gemm_launch, launch, widening
from .formats import FORMATS
from .grouping import ceil_div
from .problem import Operands, Problem

CONSUMER_FEATURES = 64
MOST_CONSUMERS = 4
THIN_TOKENS, THICK_TOKENS = 64, 128
STEP = 128  # along the inputs


def objection(problem: Problem) -> str | None:
    if not launch.is_hopper(problem.device):
        return "needs a Hopper GPU"
    return "needs an even number of outputs" if problem.shape[-2] % 2 else widening.objection(problem)


def most_rows(problem: Problem) -> int | None:
    if fp8_gemm.promoting_objection(problem) is None:  # from here on, rounding the activations pays
        return 128 if problem.groups == 1 else 48 * problem.groups
    # Widening once into memory beats widening for every tile, but only beside PyTorch's dense matmul.
    return 3072 if problem.groups == 1 else None


class Tiling(NamedTuple):
    """As in csrc/widening_wgmma/widening_wgmma.h."""

    tokens: int
    consumers: int
    most_parts: int
    blocks: int


@lru_cache(maxsize=4096)
def choose_tiling(rows: int, groups: int, features: int, depth: int, bits: int, blocks: int) -> Tiling:
    steps = ceil_div(depth, STEP)
    if groups > 1:  # the kernel counts the tiles, and splits the odd ones
        room = THIN_TOKENS if widening.room_for(rows, groups) <= THIN_TOKENS else THICK_TOKENS
        consumers = min(ceil_div(features, CONSUMER_FEATURES), MOST_CONSUMERS)
        return Tiling(min(_width(rows), room), consumers, min(ceil_div(steps, 4), 8), blocks)
    widths = {_width(ceil_div(rows, ceil_div(rows, most))) for most in (32, THIN_TOKENS, THICK_TOKENS)}
    choices = itertools.product(sorted(widths), range(1, MOST_CONSUMERS + 1), (1, 2, 4, 8))
    tilings = [Tiling(*choice, blocks) for choice in choices if choice[-1] <= steps]
    return min(tilings, key=lambda tiling: _cost(tiling, rows, features, steps, bits))


def _width(tokens: int) -> int:
    return ceil_div(tokens, 16) * 16


def _cost(tiling: Tiling, rows: int, features: int, steps: int, bits: int) -> float:
    """Roughly a dense product's microseconds, less what all tilings pay. Fitted to rank them on an H100."""
    tokens, consumers, most_parts, blocks = tiling
    waves, odd_tiles = divmod(
        ceil_div(rows, tokens) * ceil_div(features, consumers * CONSUMER_FEATURES), blocks
    )
    parts = min(blocks // odd_tiles, most_parts) if odd_tiles else 1
    step = 0.13 + 0.085 * consumers + tokens * (0.0008 + 0.0015 * consumers)
    multiplying = step * (waves * steps + (ceil_div(steps, parts) if odd_tiles else 0))
    if parts == 1:
        adding = 0.0
    elif parts == 2 and waves == 0:  # inside a cluster
        adding = 0.7 + 0.0023 * consumers * tokens
    else:
        adding = 0.3 + 0.2 * parts + 0.013 * consumers * tokens
    reading, first_stage = features * steps * STEP * bits / 8 / 3.1e6, 0.05 * bits * consumers
    overlapped: float = (multiplying**6 + reading**6) ** (1 / 6)  # the longer of the two, and a little more
    return first_stage + overlapped + adding


def run(operands: Operands, tiling: Tiling | None = None) -> torch.Tensor:
    x, weight = operands.x, operands.weight
    sizes = x.shape[0], operands.groups, *weight.shape[-2:], FORMATS[weight.format].bits
    tiling = tiling or choose_tiling(*sizes, launch.multiprocessors(x.device))
    size = tiling.blocks * (2048 + 256 * tiling.consumers * tiling.tokens) if tiling.most_parts > 1 else 0
    workspace = weight.codes.new_empty(size)
    return gemm_launch.multiply(
        WideningWgmmaBuilder, weight.format, operands, (*tiling, workspace.data_ptr())
    )
