"""What the two kernels that widen weights in registers share: their needs, and their arguments."""

import torch

from ..op_builder.builder import CUDAOpBuilder
from .faults import flags
from .formats import FORMATS
from .grouping import Grouping
from .launch import DTYPE_CODES, address, aligned, integers, launch
from .problem import Operands, Problem
from .tensor import QuantizedTensor

RUN = 32  # codes that have one scale at least
STEP = 4 * RUN  # of a kernel, along the inputs


def objection(problem: Problem) -> str | None:
    depth, group_size, format = problem.shape[-1], problem.group_size, FORMATS[problem.format]
    if format.bits > 8:
        return "needs weights of at most 8 bits"
    if isinstance(group_size, int) and group_size < depth and group_size % RUN:
        return f"needs a group_size that is a multiple of {RUN}"
    if problem.activations == "fp8" or problem.dtype == torch.float32:
        return "needs bf16 or fp16 activations"
    if depth % (multiple := max(RUN, format.block_codes)):
        return f"needs inputs in multiples of {multiple}"
    return None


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
    if weight.group_size == "tensor":
        return 0, 0, 0, weight.shape[-1]
    grouping, (*_, down, across) = Grouping.of(weight.shape, weight.group_size), weight.scales.shape
    return down * across, across, grouping.group_rows.bit_length() - 1, grouping.group_columns
