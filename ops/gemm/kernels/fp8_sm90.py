"""The FP8 x FP8 GEMMs for Hopper, in csrc/gemm/fp8_sm90."""

import torch

from ....op_builder.all_ops import Fp8GemmBuilder
from ... import runtime
from ...quant import BLOCK, has_row_scales
from ..fp8_cast import Transposed
from ..plan import GemmPlan, Operands, Problem
from .heuristics import ragged_tiling
from .launcher import gemm_sizes, launch_gemm

NEEDS_FAST_ACCUM = "needs fast_accum, and one scale to a token"


def unsupported_operands(problem: Problem) -> str | None:
    """The limits that all the kernels on the FP8 tensor cores share."""
    n, k = problem.shape[-2:]
    if problem.activations == "unquantized":
        return "needs FP8 activations"
    if problem.dtype == torch.float32:
        return "writes bf16 or fp16 only"
    return "needs inputs in multiples of 16 and outputs in multiples of 8" if k % 16 or n % 8 else None


def promoting_unsupported_reason(problem: Problem) -> str | None:
    if problem.format != "fp8_e4m3":
        return "needs fp8_e4m3 weights"
    if not (has_row_scales(problem.group_size, problem.shape[-1]) or problem.group_size in ("tensor", BLOCK)):
        return 'needs group_size "row", "tensor" or [128, 128]'
    return unsupported_operands(problem)


def fast_unsupported_reason(problem: Problem) -> str | None:
    if reason := promoting_unsupported_reason(problem):
        return reason
    if problem.group_size == BLOCK:
        return 'needs group_size "row" or "tensor"'
    return None if problem.fast_accum else NEEDS_FAST_ACCUM


def run_fast(plan: GemmPlan, operands: Operands) -> torch.Tensor:
    return launch_gemm(plan, operands, "gemm", tiling=plan.tiling)


def run_promoting(plan: GemmPlan, operands: Operands) -> torch.Tensor:
    return launch_gemm(plan, operands, "promoting_gemm", tiling=plan.tiling)


def run_ragged(left: Transposed, right: Transposed, first_chunks: torch.Tensor, out: torch.Tensor) -> None:
    """A weight's gradient, `out` [groups, a group's M, N]. A group's K is its own chunks."""
    (groups, group_m, n), k = out.shape, left.codes.shape[0] * left.codes.shape[2]
    group_sizes, m = torch.full((groups,), group_m, device=out.device), groups * group_m
    tensors = *map(runtime.address, (*left, *right, None, out)), *runtime.integers(group_sizes)
    problem = Problem("fp8_e4m3", "row", (groups, n, k), out.dtype, out.device, "fp8")
    tiling = ragged_tiling(problem._replace(shape=(groups, n, k // groups)), m)
    sizes = gemm_sizes(problem, m, (torch.float32, 1), scales_per_token=1)
    runtime.launch(Fp8GemmBuilder, "ragged_gemm", out.device, tensors, sizes, tiling, first_chunks.data_ptr())
