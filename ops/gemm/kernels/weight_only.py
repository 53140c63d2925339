"""The limits that the weight-only GEMMs share."""

import torch

from ...quant import FORMATS
from ..plan import Problem

RUN = 32  # consecutive codes that must share a scale
MAX_K = 2**23
# Beyond this, dequantizing once into memory beats doing so for every tile, beside PyTorch's dense matmul.
MAX_DENSE_M = 3072


def unsupported_reason(problem: Problem) -> str | None:
    if problem.activations == "fp8" or problem.dtype == torch.float32:
        return "needs bf16 or fp16 activations"
    return unsupported_weight(nvfp4_as_fp4(problem))


def nvfp4_as_fp4(problem: Problem) -> Problem:
    """A kernel that reads nvfp4's scales has the limits for it that it has for fp4."""
    return problem._replace(format="fp4_e2m1", group_size=RUN) if problem.format == "nvfp4" else problem


def unsupported_weight(problem: Problem) -> str | None:
    k, group_size = problem.shape[-1], problem.group_size
    if problem.bits > 8:
        return "needs weights of at most 8 bits"
    if isinstance(group_size, int) and group_size < k and (group_size < RUN or group_size.bit_count() > 1):
        return f"needs a group_size that is a power of two, from {RUN} up"
    if k % (multiple := max(RUN, FORMATS[problem.format].block_codes)):
        return f"needs inputs in multiples of {multiple}"
    return f"needs at most {MAX_K} inputs" if k > MAX_K else None
