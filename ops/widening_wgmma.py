"""The widening kernel for Hopper: what it supports, how it is tiled, and its launch."""

from functools import lru_cache
from typing import NamedTuple

import torch

from ..op_builder.all_ops import WideningWgmmaBuilder
from . import launch, widening
from .grouping import ceil_div
from .problem import Operands, Problem


def objection(problem: Problem) -> str | None:
    if not launch.is_hopper(problem.device):
        return "needs a Hopper GPU"
    return "needs an even number of outputs" if problem.shape[-2] % 2 else widening.objection(problem)


class Tiling(NamedTuple):
    """As in csrc/widening_wgmma/widening_wgmma.h."""

    tokens: int
    consumers: int
    most_parts: int
    blocks: int
    stages: int = 14
    flags: int = 2


@lru_cache(maxsize=4096)
def choose_tiling(rows: int, groups: int, features: int, depth: int, multiprocessors: int) -> Tiling:
    """The sizes are on the device, so this plans for an even routing. Any routing is computed correctly."""
    mean = ceil_div(rows, min(groups, rows))
    tokens = min(ceil_div(min(rows, 2 * mean), 16) * 16, 128)
    return Tiling(tokens, 4, max(min(ceil_div(depth, widening.STEP) // 2, 8), 1), multiprocessors)


def run(operands: Operands, tiling: Tiling | None = None) -> torch.Tensor:
    x, features = operands.x, operands.weight.shape[-2]
    tiling = tiling or choose_tiling(x.shape[0], operands.groups, features, x.shape[1], launch.multiprocessors(x.device))
    size = tiling.blocks * (2048 + 256 * tiling.consumers * tiling.tokens) if tiling.most_parts > 1 else 0
    workspace = operands.weight.codes.new_empty(size)
    return widening.multiply(WideningWgmmaBuilder, operands, (*tiling, workspace.data_ptr()))
