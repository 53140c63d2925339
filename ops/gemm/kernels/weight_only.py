"""What the weight-only GEMMs share."""

import torch

from ...quant import FORMATS, ceil_div
from .problem import Problem

RUN = 32  # codes that have one scale at least
MAX_K = 2**23


def unsupported_reason(problem: Problem) -> str | None:
    k, group_size, format = problem.shape[-1], problem.group_size, FORMATS[problem.format]
    if format.bits > 8:
        return "needs weights of at most 8 bits"
    if isinstance(group_size, int) and group_size < k and (group_size < RUN or group_size.bit_count() > 1):
        return f"needs a group_size that is a power of two, from {RUN} up"
    if problem.activations == "fp8" or problem.dtype == torch.float32:
        return "needs bf16 or fp16 activations"
    if k % (multiple := max(RUN, format.block_codes)):
        return f"needs inputs in multiples of {multiple}"
    return f"needs at most {MAX_K} inputs" if k > MAX_K else None


def room_for(rows: int, groups: int) -> int:
    """The rows that a tile should hold. The sizes are on the device, and a wrong guess is only slower."""
    return min(rows, ceil_div(3 * rows, 2 * groups) + 4)
