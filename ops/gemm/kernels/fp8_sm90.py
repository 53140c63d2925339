"""The FP8 x FP8 kernel for Hopper: what it supports, how it is tiled, and its launch."""

from functools import lru_cache
from typing import NamedTuple

import torch

from ....op_builder.all_ops import Fp8GemmBuilder
from ... import runtime
from ...quant import BLOCK, ceil_div
from . import launcher
from .problem import Operands, Problem, has_row_scales

CONSUMER_N = 64
WIDEST_TILE, PROMOTING_TILE = 256, 128  # tokens


def promoting_unsupported_reason(problem: Problem) -> str | None:
    n, k = problem.shape[-2:]
    if not runtime.is_hopper(problem.device):
        return "needs a Hopper GPU"
    if problem.format != "fp8_e4m3":
        return "needs fp8_e4m3 weights"
    if not (has_row_scales(problem.group_size, k) or problem.group_size in ("tensor", BLOCK)):
        return 'needs group_size "row", "tensor" or [128, 128]'
    if problem.activations == "unquantized":
        return "needs FP8 activations"
    if problem.dtype == torch.float32:
        return "writes bf16 or fp16 only"
    if k % 16 or n % 8:
        return "needs inputs in multiples of 16 and outputs in multiples of 8"
    return None


def fast_unsupported_reason(problem: Problem) -> str | None:
    if unsupported_reason := promoting_unsupported_reason(problem):
        return unsupported_reason
    if not (has_row_scales(problem.group_size, problem.shape[-1]) or problem.group_size == "tensor"):
        return 'needs group_size "row" or "tensor"'
    return None if problem.fast_accum else "needs fast_accum, and one scale to a token"


class Tiling(NamedTuple):
    """As in csrc/gemm/fp8_sm90/fp8_gemm.h."""

    tokens: int
    consumers: int
    cluster_size: int
    blocks: int


@lru_cache(maxsize=4096)
def choose_tiling(rows: int, groups: int, n: int, k: int, promotes: bool, multiprocessors: int) -> Tiling:
    """The sizes are on the device, so this plans for an even routing. Any routing is computed correctly."""
    busy_groups, widest = min(groups, rows), PROMOTING_TILE if promotes else WIDEST_TILE
    mean = ceil_div(rows, busy_groups)

    def in_one_wave(tokens: int, consumers: int) -> bool:
        return busy_groups * ceil_div(mean, tokens) * ceil_div(n, consumers * CONSUMER_N) <= multiprocessors

    # A wide tile costs a thin group nothing. But if wide tiles leave multiprocessors idle, the smallest
    # that make one wave spread the work, and their deeper ring keeps more bytes in flight.
    smaller = [] if promotes else [(64, 1), (64, 2), (128, 2)]
    tokens, consumers = next((tile for tile in smaller if in_one_wave(*tile)), (widest, 2))
    if rows <= 16 and not promotes:  # however many waves they make, the smallest tiles end most evenly
        tokens, consumers = smaller[0]
    n_tiles = ceil_div(n, consumers * CONSUMER_N)
    # Sharing tokens relieves L2 when tiles are full. It also ties two blocks, which slows short tiles.
    cluster_size = 2 if tokens == widest and mean > 1.5 * tokens and k > 2048 and n_tiles > 1 else 1
    most_tiles = (rows // tokens + busy_groups) * ceil_div(n_tiles, cluster_size)
    return Tiling(
        tokens, consumers, cluster_size, min(most_tiles, multiprocessors // cluster_size) * cluster_size
    )


def run(operands: Operands, tiling: Tiling | None = None, promotes: bool = False) -> torch.Tensor:
    sizes = operands.x.shape[0], operands.groups, *operands.weight.shape[-2:]
    tiling = tiling or choose_tiling(*sizes, promotes, runtime.multiprocessors(operands.x.device))
    return launcher.multiply(Fp8GemmBuilder, promotes, operands, tiling)


def run_ragged(
    left: torch.Tensor,
    left_scales: torch.Tensor,
    right: torch.Tensor,
    right_scales: torch.Tensor,
    first_chunks: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """A weight's gradient. The codes are [chunks, columns, 128], and a group reduces over its own chunks."""
    (groups, group_rows, n), k = out.shape, left.shape[0] * left.shape[2]
    rows, device = groups * group_rows, out.device
    group_sizes = torch.full((groups,), group_rows, device=device)
    tensors = (
        *map(runtime.address, (left, left_scales, right, right_scales, None, out)),
        *runtime.integers(group_sizes),
    )
    sizes = launcher.sizes_of((groups, n, k), "row", torch.float32, out.dtype, rows, None, 1)
    tiling = choose_tiling(rows, groups, n, k // groups, True, runtime.multiprocessors(device))
    runtime.launch(Fp8GemmBuilder, "ragged_gemm", device, tensors, sizes, tiling, first_chunks.data_ptr())
