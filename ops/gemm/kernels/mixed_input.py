"""The GEMM of FP6, FP4 and int4 weights on Hopper's FP8 tensor cores, in csrc/gemm/fp8_sm90/mixed_input."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from ...quant import Grouping, QuantizedTensor, dequantize, int4, nvfp4
from ...runtime import address
from ..plan import GemmPlan, Operands, Problem
from . import convert_matmul, fp8_sm90, weight_only
from .heuristics import STEP_K
from .launcher import launch_gemm

HEADROOM = 2  # kHeadroom in to_e4m3.cuh
WORKSPACE_BYTES = 130 * 1024  # kWorkspaceBytesOfBlock in fp8_gemm.h


class Speed(NamedTuple):
    """The kernel's, for one kind of scales. Fitted on an H100."""

    saved: float  # roughly the share of the weight-only kernel's time
    max_group_m: int | None  # beyond which it is faster to convert each weight once, into memory


# Scales along K cost a pass over the sums, and small groups a rounding too.
ROW_SCALES, STEP_SCALES = Speed(0.52, None), Speed(0.52, 1792)
SMALL_GROUPS, SMALL_FP4_GROUPS = Speed(0.16, 896), Speed(0.4, 1280)  # FP4's table has only eight entries
SAVED_BY_CONVERTING_ONCE = 0.4


def unsupported_reason(problem: Problem) -> str | None:
    if problem.bits >= 8:
        return "needs weights of fewer than 8 bits"
    if not problem.fast_accum:
        return fp8_sm90.NEEDS_FAST_ACCUM
    return fp8_sm90.unsupported_operands(problem) or weight_only.unsupported_weight(problem)


def unsupported_by_conversion(problem: Problem) -> str | None:
    """`convert_matmul` takes nvfp4 too."""
    return unsupported_reason(weight_only.nvfp4_as_fp4(problem))


def max_unquantized_m(problem: Problem) -> int | None:
    """The M up to which the weight-only kernel is faster; None if it always is."""
    limits = [_break_even_m(problem, _speed(problem).saved)]
    if (first := max_m(problem)) and (even := _break_even_m(problem, SAVED_BY_CONVERTING_ONCE)):
        limits.append(max(first, even))
    return min(filter(None, limits), default=None)


def max_m(problem: Problem) -> int | None:
    """The M beyond which `convert_matmul` is faster; None if it never is."""
    if convert_matmul.chunk_size(problem.shape)[0] < min(problem.shape[-2], convert_matmul.CLUSTER_N):
        return None  # its chunks would be narrower than its tiles
    limit = _speed(problem).max_group_m
    return limit and limit * problem.groups


def _speed(problem: Problem) -> Speed:
    group = Grouping.of(problem.shape, problem.group_size).group_columns
    if group == problem.shape[-1] and problem.format != "int4":  # whose zero point costs as much as a scale
        return ROW_SCALES
    if group >= min(STEP_K, problem.shape[-1]):
        return STEP_SCALES
    return SMALL_FP4_GROUPS if problem.format in ("fp4_e2m1", "nvfp4") else SMALL_GROUPS


def _break_even_m(problem: Problem, saved: float) -> int | None:
    """The M at which saving that share of a GEMM pays for quantizing its input."""
    n, k = problem.shape[-2:]
    # Quantizing a row costs as much as 420 of its outputs, or half that in an MoE layer.
    if problem.groups > 1:
        return 112 * problem.groups if saved * n > 210 else None
    gain = (saved * n - 420) * min(math.sqrt(k / 4096), 1.4)
    return max(int(1.5e5 / gain), 128) if gain > 0 else None


def run(plan: GemmPlan, operands: Operands) -> torch.Tensor:
    tiling, weight, starts_early = plan.tiling, operands.weight, operands.group_sizes is None
    workspace = weight.codes.new_empty(tiling.blocks * WORKSPACE_BYTES) if tiling.max_splits > 1 else None
    arguments = tiling, address(workspace)
    return launch_gemm(plan, operands, "gemm", weight.format, starts_early, tiling=arguments)


def as_multiplied(weight: QuantizedTensor) -> torch.Tensor:
    """The reference for to_e4m3.cuh: the values, in fp32, that the kernel multiplies by.

    The 128 weights of a step along K share one scale, their largest. So those of smaller groups are rounded
    again, to E4M3. All other weights are exact.
    """
    if weight.format == "nvfp4":
        weight = replace(
            weight, format="fp4_e2m1", scales=nvfp4.group_scales(weight.scales, weight.shape[-1])
        )
    k, group_size = weight.shape[-1], Grouping.of(weight.shape, weight.group_size).group_columns
    if group_size >= min(STEP_K, k):
        return dequantize(weight, torch.float32)
    if weight.format == "int4":
        scales, zeros = int4.split(int4.as_words(weight.scales, weight.groups_in_row))
        ones = int4.join(torch.ones_like(scales), zeros)
    else:
        scales, ones = weight.scales.float(), torch.ones_like(weight.scales)
    in_step = STEP_K // group_size
    largest = torch.stack([step.amax(-1) for step in scales.abs().split(in_step, -1)], -1).clamp(
        min=2.0**-126
    )
    units = largest.repeat_interleave(in_step, -1)[..., : scales.shape[-1]] / HEADROOM

    def per_column(of_groups: torch.Tensor) -> torch.Tensor:
        return of_groups.repeat_interleave(group_size, -1)[..., :k]

    scaled = dequantize(replace(weight, scales=ones), torch.float16) * per_column((scales / units).half())
    return scaled.to(torch.float8_e4m3fn).float() * per_column(units)
