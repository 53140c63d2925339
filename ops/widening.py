"""What the two kernels that widen weights in registers share: their needs, and their arguments."""

import torch

from ..op_builder.builder import CUDAOpBuilder
from .faults import flags
from .formats import FORMATS
from .grouping import Grouping, ceil_div
from .launch import DTYPE_CODES, address, aligned, integers, launch
from .problem import Operands, Problem
from .tensor import QuantizedTensor

RUN = 32  # codes that have one scale at least
MOST_INPUTS = 2**23


def objection(problem: Problem) -> str | None:
    depth, group_size, format = problem.shape[-1], problem.group_size, FORMATS[problem.format]
    if format.bits > 8:
        return "needs weights of at most 8 bits"
    if (
        isinstance(group_size, int)
        and group_size < depth
        and (group_size < RUN or group_size.bit_count() > 1)
    ):
        return f"needs a group_size that is a power of two, from {RUN} up"
    if problem.activations == "fp8" or problem.dtype == torch.float32:
        return "needs bf16 or fp16 activations"
    if depth % (multiple := max(RUN, format.block_codes)):
        return f"needs inputs in multiples of {multiple}"
    return f"needs at most {MOST_INPUTS} inputs" if depth > MOST_INPUTS else None


def room_for(rows: int, groups: int) -> int:
    """The rows that a tile should hold. The sizes are on the device, and a wrong guess is only slower."""
    return min(rows, ceil_div(3 * rows, 2 * groups) + 4)


def multiply(builder: type[CUDAOpBuilder], operands: Operands, tiling: tuple[int, ...]) -> torch.Tensor:
    x, weight, group_sizes, bias, dtype, out = operands
    assert isinstance(x, torch.Tensor)
    (rows, depth), features = x.shape, weight.shape[-2]
    if out is None or not out.is_contiguous() or out.data_ptr() % 4:
        out = x.new_empty(rows, features)
    x, codes = aligned(x), aligned(weight.codes)
    # As in csrc/widening_gemm/problem_from_python.h.
    fields = (
        *(x.data_ptr(), codes.data_ptr(), weight.scales.data_ptr(), address(bias), out.data_ptr()),
        *(DTYPE_CODES[dtype], *integers(group_sizes), operands.groups, rows, features, depth),
        *(_scale_layout(weight), flags().address),
    )
    launch(builder, "multiply", x.device, weight.format, fields, tiling)
    return out


def _scale_layout(weight: QuantizedTensor) -> tuple[int, int, int, int]:
    """ScaleLayout in csrc/widening_gemm/problem.h."""
    grouping, (*_, down, across) = Grouping.of(weight.shape, weight.group_size), weight.scales.shape
    log_columns = (grouping.group_columns - 1).bit_length()
    if weight.group_size == "tensor":
        return 0, 0, 0, log_columns
    return down * across, across, (grouping.group_rows - 1).bit_length(), log_columns
