"""The weight-only GEMM from sm_80 on, in csrc/gemm/weight_only_sm80."""

import torch

from ... import runtime
from ..plan import GemmPlan, Operands, Problem
from . import dequantize_matmul, weight_only, weight_only_sm90
from .heuristics import MMA_TILE_N
from .launcher import launch_gemm

MAX_N = MMA_TILE_N * 65535  # a grid has no more rows


def unsupported_reason(problem: Problem) -> str | None:
    if problem.device.type != "cuda":
        return "needs a GPU"
    if problem.shape[-2] > MAX_N:
        return f"needs at most {MAX_N} outputs"
    return weight_only.unsupported_reason(problem)


def max_m(problem: Problem) -> int | None:
    if not runtime.is_hopper(problem.device) or weight_only_sm90.unsupported_reason(problem):
        return None if dequantize_matmul.unsupported_reason(problem) else 128 * problem.groups
    # It starts and ends a few microseconds sooner than weight_only_sm90, but reads the tokens more often.
    if problem.groups > 1:
        return min(problem.groups, 32)
    weights = max(problem.shape[-2] * problem.shape[-1], 1)
    # With 4 bits the bound is instructions, not bytes, and weight_only_sm90 needs fewer.
    return 0 if weights > 10**8 and problem.bits == 4 else min(max(2 * 10**8 // weights, 1), 16)


def run(plan: GemmPlan, operands: Operands) -> torch.Tensor:
    starts_early = plan.starts_early and runtime.is_hopper(operands.x.device)
    return launch_gemm(plan, operands, "gemm", operands.weight.format, starts_early, tiling=plan.tiling)
