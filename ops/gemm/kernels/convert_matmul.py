"""FP6, FP4 and int4 weights, converted to FP8 in memory a chunk at a time, by csrc/gemm/fp8_sm90/convert.cu.

It takes what the mixed-input kernel takes, and rounds in the same way.
"""

from typing import NamedTuple

import torch

from ...quant import ceil_div
from ..plan import GemmPlan, Operands, Problem
from .heuristics import CONSUMER_N, STEP_K, Fp8Tiling, fp8_tiling
from .launcher import launch_gemm

# Chunks that would stay in L2 are slower: each adds two launches, and a last wave that is part empty.
BUFFER_BYTES = 256 * 2**20
CLUSTER_N, MIN_CHUNK_N = 4 * CONSUMER_N, 16


class Chunking(NamedTuple):
    tiling: Fp8Tiling
    chunk_n: int
    buffer_bytes: int


def chunk_size(shape: tuple[int, ...]) -> tuple[int, int]:
    """A chunk's N and its bytes. It has rows of every expert, so that no routing leaves it without work."""
    *groups, n, k = shape
    # A step's codes and its scale, and a row's bias.
    row_bytes = (ceil_div(k, STEP_K) * (STEP_K + 4) + 2) * max([1, *groups])
    most = max(BUFFER_BYTES // row_bytes, MIN_CHUNK_N)
    multiple = CLUSTER_N if CLUSTER_N <= most < n else MIN_CHUNK_N
    units = max(ceil_div(n, multiple), 1)
    chunk_n = ceil_div(units, ceil_div(units, most // multiple)) * multiple
    return chunk_n, chunk_n * row_bytes


def chunking(problem: Problem, m: int) -> Chunking:
    chunk_n, buffer_bytes = chunk_size(problem.shape)
    of_chunk = problem._replace(shape=(*problem.shape[:-2], chunk_n, problem.shape[-1]))
    return Chunking(fp8_tiling(of_chunk, m), chunk_n, buffer_bytes)


def run(plan: GemmPlan, operands: Operands) -> torch.Tensor:
    (tiling, chunk_n, buffer_bytes), weight = plan.tiling, operands.weight
    buffer = weight.codes.new_empty(buffer_bytes)
    arguments = tiling, chunk_n, buffer.data_ptr()
    return launch_gemm(plan, operands, "convert_and_multiply", weight.format, tiling=arguments)
