"""The FP8 x FP8 kernel for Hopper: what it supports, how it is tiled, and its launch."""

from functools import lru_cache
from typing import NamedTuple

import torch

from ..op_builder.all_ops import Fp8GemmBuilder
from . import launch
from .faults import flags
from .grouping import ceil_div
from .launch import DTYPE_CODES, address, aligned, integers, multiprocessors
from .problem import Operands, Problem, has_row_scales
from .tensor import QuantizedTensor

TILE_FEATURES = 128
WIDEST_TILE = 256  # tokens


def objection(problem: Problem) -> str | None:
    features, depth = problem.shape[-2:]
    if not launch.is_hopper(problem.device):
        return "needs a Hopper GPU"
    if problem.format != "fp8_e4m3":
        return "needs fp8_e4m3 weights"
    if not has_row_scales(problem.group_size, depth):
        return 'needs group_size "row"'
    if problem.activations == "unquantized":
        return "needs FP8 activations"
    if problem.dtype == torch.float32:
        return "writes bf16 or fp16 only"
    if depth % 16 or features % 8:
        return "needs inputs in multiples of 16 and outputs in multiples of 8"
    return None


class Tiling(NamedTuple):
    """As in csrc/fp8_gemm/fp8_gemm.h."""

    tokens: int
    cluster_size: int
    blocks: int


@lru_cache(maxsize=4096)
def choose_tiling(rows: int, groups: int, features: int, depth: int, multiprocessors: int) -> Tiling:
    """The sizes are on the device, so this plans for an even routing. Any routing is computed correctly."""
    busy_groups, feature_tiles = min(groups, rows), ceil_div(features, TILE_FEATURES)
    mean = ceil_div(rows, busy_groups)

    def tiles(tokens: int) -> int:
        return busy_groups * ceil_div(mean, tokens) * feature_tiles

    # A wide tile costs a thin group nothing. But if wide tiles leave multiprocessors idle, the narrowest
    # that make one wave spread the work, and their deeper ring keeps more bytes in flight.
    tokens = next((tokens for tokens in (64, 128) if tiles(tokens) <= multiprocessors), WIDEST_TILE)
    # Sharing tokens relieves L2 when tiles are full. It also ties two blocks, which slows short tiles.
    cluster_size = (
        2 if tokens == WIDEST_TILE and mean > 1.5 * tokens and depth > 2048 and feature_tiles > 1 else 1
    )
    most_tiles = (rows // tokens + busy_groups) * ceil_div(feature_tiles, cluster_size)
    return Tiling(tokens, cluster_size, min(most_tiles, multiprocessors // cluster_size) * cluster_size)


def run(operands: Operands, tiling: Tiling | None = None) -> torch.Tensor:
    x, weight, group_sizes, bias, dtype, out = operands
    assert isinstance(x, QuantizedTensor)
    (rows, depth), features = x.shape, weight.shape[-2]
    groups = operands.groups
    if out is None or not out.is_contiguous() or out.data_ptr() % 16:
        out = x.codes.new_empty((rows, features), dtype=dtype)
    tokens, weights = aligned(x.codes), aligned(weight.codes)
    launch.launch(
        Fp8GemmBuilder,
        "fp8_gemm",
        out.device,
        *(
            tokens.data_ptr(),
            x.scales.data_ptr(),
            weights.data_ptr(),
            weight.scales.data_ptr(),
            address(bias),
        ),
        *(out.data_ptr(), DTYPE_CODES[dtype], *integers(group_sizes), groups, rows, features, depth),
        tiling or choose_tiling(rows, groups, features, depth, multiprocessors(out.device)),
        flags().address,
    )
    return out
