"""FP6, FP4 and int4 weights, converted to FP8 in memory a chunk at a time, while they are multiplied.

The kernel is csrc/gemm/fp8_sm90/mixed_input/convert.cu. It takes what the mixed-input kernel takes, and
rounds in the same way.
"""

from typing import NamedTuple

import torch

from ...quant import ceil_div
from ..plan import GemmPlan, Operands, Problem
from .heuristics import CONSUMER_N, STEP_K, Fp8Tiling, fp8_tiling
from .launcher import launch_gemm

# Chunks that would stay in L2 are slower: each adds two launches, and a last wave that is part empty.
BUFFER_BYTES = 256 * 2**20
PANEL = 16  # kPanel in tile_scheduler.cuh
BATCH_STEPS = 32  # that convert_rows takes at once, however few a row has left
HIDING_M = 1400  # of a group: multiplying a weight by so many rows leaves time to convert another
CLUSTER_N, MIN_CHUNK_N = 4 * CONSUMER_N, 16


class Chunking(NamedTuple):
    tiling: Fp8Tiling
    chunk_n: int
    head_rows: int
    claimed_rows: int
    buffer_bytes: int


def chunk_size(shape: tuple[int, ...]) -> tuple[int, int]:
    """A chunk's N and its bytes. It has rows of every expert, so that no routing leaves it without work."""
    *groups, n, k = shape
    # A row's codes, and then its scale, its bias and its share of the counters.
    row_bytes = (ceil_div(k, STEP_K) * STEP_K + 7) * max([1, *groups])
    most = max(BUFFER_BYTES // row_bytes, MIN_CHUNK_N)
    multiple = CLUSTER_N if CLUSTER_N <= most < n else MIN_CHUNK_N
    units = max(ceil_div(n, multiple), 1)
    chunk_n = ceil_div(units, ceil_div(units, most // multiple)) * multiple
    return chunk_n, chunk_n * row_bytes


def chunking(problem: Problem, m: int) -> Chunking:
    chunk_n, buffer_bytes = chunk_size(problem.shape)
    of_chunk = problem._replace(shape=(*problem.shape[:-2], chunk_n, problem.shape[-1]))
    tiling, steps = fp8_tiling(of_chunk, m), ceil_div(problem.shape[-1], STEP_K)
    # The head has what the first two waves of tiles need, or all that the GEMM has no time to convert.
    m_tiles = min(ceil_div(m, problem.groups * tiling.tile_m), PANEL)
    first_rows = 2 * ceil_div(tiling.blocks, m_tiles) * tiling.consumers * CONSUMER_N
    hidden = m / problem.groups / HIDING_M * steps / (ceil_div(steps, BATCH_STEPS) * BATCH_STEPS)
    head_rows = max(first_rows, int(problem.groups * chunk_n * (1 - hidden)) // 8 * 8)
    claimed_rows = next((rows for rows in (8, 4, 2) if rows * steps <= 128), 1)
    return Chunking(tiling, chunk_n, head_rows, claimed_rows, buffer_bytes)


def run(plan: GemmPlan, operands: Operands) -> torch.Tensor:
    (*chunking, buffer_bytes), weight = plan.tiling, operands.weight
    buffer = weight.codes.new_empty(buffer_bytes)
    arguments = *chunking, buffer.data_ptr()
    return launch_gemm(plan, operands, "convert_and_multiply", weight.format, tiling=arguments)
