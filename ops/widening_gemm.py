"""The kernel for few rows, which widens weights in registers: what it supports, its tiling and its launch."""

from functools import lru_cache
from typing import NamedTuple

import torch

from ..op_builder.all_ops import WideningGemmBuilder
from . import fp8_gemm
from .faults import flags
from .formats import FORMATS
from .grouping import ceil_div
from .launch import DTYPE_CODES, address, aligned, integers, launch, multiprocessors
from .problem import Operands, Problem, has_row_scales

RUN = 32  # codes that a lane reads at once
STEP = 4 * RUN
MOST_WARPS = 16  # in a block
WARPS_PER_MULTIPROCESSOR = 16  # that fit, at 128 registers a thread


def objection(problem: Problem) -> str | None:
    depth, group_size = problem.shape[-1], problem.group_size
    if problem.device.type != "cuda":
        return "needs a GPU"
    if FORMATS[problem.format].bits > 8:
        return "needs weights of at most 8 bits"
    if not (has_row_scales(group_size, depth) or (isinstance(group_size, int) and group_size % RUN == 0)):
        return f'needs group_size "row" or a multiple of {RUN}'
    if problem.activations == "fp8" or problem.dtype == torch.float32:
        return "needs bf16 or fp16 activations"
    if depth % RUN:
        return f"needs inputs in multiples of {RUN}"
    return None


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
    steps = ceil_div(depth, STEP)
    wanted = max(WARPS_PER_MULTIPROCESSOR * multiprocessors // blocks(tile_features), min(steps // 8, 4), 1)
    return Tiling(tile_features, tokens, 1 << (min(wanted, ceil_div(steps, 2), MOST_WARPS).bit_length() - 1))


def run(operands: Operands, tiling: Tiling | None = None) -> torch.Tensor:
    x, weight, group_sizes, bias, dtype, out = operands
    assert isinstance(x, torch.Tensor)
    (rows, depth), features = x.shape, weight.shape[-2]
    groups = 1 if group_sizes is None else weight.shape[0]
    if out is None or not out.is_contiguous():
        out = x.new_empty(rows, features)
    x, codes = aligned(x), aligned(weight.codes)
    scale_columns = min(weight.group_size, depth) if isinstance(weight.group_size, int) else depth
    launch(
        WideningGemmBuilder,
        "widening_gemm",
        x.device,
        *(
            weight.format,
            x.data_ptr(),
            codes.data_ptr(),
            weight.scales.data_ptr(),
            address(bias),
            out.data_ptr(),
        ),
        *(DTYPE_CODES[dtype], *integers(group_sizes), groups, rows, features, depth, scale_columns),
        tiling or choose_tiling(rows, groups, features, depth, multiprocessors(x.device)),
        flags().address,
    )
    return out
