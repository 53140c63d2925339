"""The weight-only GEMM for Hopper, in csrc/gemm/weight_only_sm90."""

import torch

from ..plan import GemmPlan, Operands, Problem
from . import fp8_sm90, mixed_input, weight_only
from .launcher import launch_gemm

MIN_CONVERTED_M = 640  # of a group. Fewer rows do not pay for a pass over the weight; fitted on an H100.


def unsupported_reason(problem: Problem) -> str | None:
    if problem.shape[-2] % 2:
        return "needs an even number of outputs"
    return weight_only.unsupported_reason(problem)


def max_unquantized_m(problem: Problem) -> int | None:
    """The M beyond which quantizing the activations pays. None if it never does, or no FP8 kernel fits."""
    if mixed_input.unsupported_reason(problem) is None:
        return mixed_input.max_unquantized_m(problem)
    if mixed_input.unsupported_by_conversion(problem) is None:  # nvfp4
        limit = mixed_input.max_unquantized_m(problem)
        return limit and max(limit, MIN_CONVERTED_M * problem.groups)
    if fp8_sm90.promoting_unsupported_reason(problem):
        return None
    if unsupported_reason(problem):
        return 0
    return 128 if problem.groups == 1 else 48 * problem.groups


def max_m(problem: Problem) -> int | None:
    limit = max_unquantized_m(problem)
    return min(limit or weight_only.MAX_DENSE_M, weight_only.MAX_DENSE_M) if problem.groups == 1 else limit


def run(plan: GemmPlan, operands: Operands) -> torch.Tensor:
    tile_m, consumers, max_splits, blocks = tiling = plan.tiling
    weight = operands.weight
    workspace = weight.codes.new_empty(blocks * (2048 + 256 * consumers * tile_m) if max_splits > 1 else 0)
    options = weight.format, plan.follows_permutation
    return launch_gemm(plan, operands, "gemm", *options, tiling=(*tiling, workspace.data_ptr()))
