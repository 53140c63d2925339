"""The weight-only GEMM for Hopper, in csrc/gemm/weight_only_sm90."""

import torch

from ... import runtime
from ..plan import GemmPlan, Operands, Problem
from . import fp8_sm90, weight_only
from .launcher import launch_gemm


def unsupported_reason(problem: Problem) -> str | None:
    if not runtime.is_hopper(problem.device):
        return "needs a Hopper GPU"
    if problem.shape[-2] % 2:
        return "needs an even number of outputs"
    return weight_only.unsupported_reason(problem)


def max_m(problem: Problem) -> int | None:
    if fp8_sm90.promoting_unsupported_reason(problem) is None:  # from here on, quantizing the input pays
        return 128 if problem.groups == 1 else 48 * problem.groups
    # Dequantizing once into memory beats doing so for every tile, but only beside PyTorch's dense matmul.
    return 3072 if problem.groups == 1 else None


def run(plan: GemmPlan, operands: Operands) -> torch.Tensor:
    tile_m, consumers, max_splits, blocks = tiling = plan.tiling
    weight = operands.weight
    workspace = weight.codes.new_empty(blocks * (2048 + 256 * consumers * tile_m) if max_splits > 1 else 0)
    return launch_gemm(plan, operands, weight.format, (*tiling, workspace.data_ptr()))
