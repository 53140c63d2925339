"""The GEMM of FP6, FP4 and int4 weights on Hopper's FP8 tensor cores, in csrc/gemm/fp8_sm90/mixed_input."""

import math
from dataclasses import replace

import torch

from ...quant import Grouping, QuantizedTensor, dequantize, int4, nvfp4
from ...runtime import address
from ..plan import GemmPlan, Operands, Problem
from . import convert_matmul, fp8_sm90, weight_only
from .heuristics import mixed_input_speed
from .launcher import launch_gemm

WORKSPACE_BYTES = 130 * 1024  # kWorkspaceBytesOfBlock in fp8_gemm.h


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
    speed, (n, k) = mixed_input_speed(problem), problem.shape[-2:]
    if problem.groups > 1:
        # In an MoE layer, quantizing a row costs as much as 210 of its outputs, and a tile 150 more of K.
        return 112 * problem.groups if 210 / max(n, 1) + 150 / max(k, 1) < speed.saved else None
    if n <= 1024:  # quantizing a row takes all that is saved on so few outputs
        return None
    return int(speed.max_unquantized_m * max(1800 / (n - 1024) * math.sqrt(4096 / max(k, 1)), 1))


def max_m(problem: Problem) -> int | None:
    """The M beyond which `convert_matmul` is faster; None if it never is."""
    if convert_matmul.chunk_size(problem.shape)[0] < min(problem.shape[-2], convert_matmul.CLUSTER_N):
        return None  # its chunks would be narrower than its tiles
    limit = mixed_input_speed(problem).max_group_m
    return limit and limit * problem.groups


def run(plan: GemmPlan, operands: Operands) -> torch.Tensor:
    tiling, weight = plan.tiling, operands.weight
    workspace = weight.codes.new_empty(tiling.blocks * WORKSPACE_BYTES) if tiling.max_splits > 1 else None
    return launch_gemm(plan, operands, "gemm", weight.format, tiling=(tiling, address(workspace)))


def as_multiplied(weight: QuantizedTensor) -> torch.Tensor:
    """The reference for to_e4m3.cuh: the values, in fp32, that the kernel multiplies by.

    Group scales are folded into the weights, which rounds them to E4M3's four significant bits. With one
    scale to a row they are exact. A kernel's groups share a unit, so the smallest may also turn subnormal.
    """
    if weight.perm is not None:
        stored = as_multiplied(replace(weight, perm=None))
        return stored.take_along_dim(weight.perm.argsort().unsqueeze(-2), -1)
    (n, k), grouping = weight.shape[-2:], Grouping.of(weight.shape, weight.group_size)
    if weight.format == "nvfp4":
        scales = nvfp4.split(weight.scales, k)[0].float()
    elif grouping.group_columns >= k:
        return dequantize(weight, torch.float32)
    elif weight.format == "int4":
        scales, zeros = int4.split(int4.as_words(weight.scales, weight.groups_in_row))
    else:
        scales = weight.scales.float()
    units = (scales.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(min=2.0**-126)
    ratios = (scales / units).half().float()
    if weight.format == "nvfp4":
        weight, units = replace(weight, format="fp4_e2m1"), nvfp4.times_global_scales(units, weight.scales)
    folded = replace(weight, scales=int4.join(ratios, zeros) if weight.format == "int4" else ratios)
    units = units.repeat_interleave(grouping.group_rows, -2).repeat_interleave(grouping.group_columns, -1)
    return dequantize(folded, torch.float16).to(torch.float8_e4m3fn).float() * units[..., :n, :k]
