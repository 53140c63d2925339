"""Launches one of our GEMM kernels, with the arguments that csrc/gemm/bindings.h takes."""

import torch

from ...quant import Grouping, GroupSize, ceil_div, scales_shape
from ...runtime import DTYPE_CODES, address, aligned, error_flags, integers, launch
from ..activations import GatedActivation
from ..plan import GemmPlan, Operands, Problem, ScaleRow


def launch_gemm(
    plan: GemmPlan, operands: Operands, function: str, *options: object, tiling: tuple[object, ...]
) -> torch.Tensor:
    x, weight, group_sizes, bias, out = operands
    tokens, token_scales = (x, None) if isinstance(x, torch.Tensor) else (x.codes, x.scales.contiguous())
    tokens, codes = aligned(tokens), aligned(weight.codes)
    if out is None or not out.is_contiguous() or out.data_ptr() % 16:
        out = tokens.new_empty((x.shape[0], weight.shape[-2] >> plan.fuses_activation), dtype=x.dtype)
    inputs = (
        tokens.data_ptr(),
        address(token_scales),
        codes.data_ptr(),
        weight.scales.data_ptr(),
        address(bias),
    )
    tensors = *inputs, out.data_ptr(), *integers(group_sizes)
    assert plan.kernel.builder is not None
    launch(plan.kernel.builder, function, tokens.device, *options, tensors, plan.sizes, tiling)
    return out


def gemm_sizes(
    problem: Problem,
    m: int,
    scales: ScaleRow,
    scales_per_token: int,
    activation: GatedActivation | None = None,
    top_k: int = 0,
) -> tuple[object, ...]:
    n, k = problem.shape[-2:]
    epilogue = (
        scale_layout(problem.shape, problem.group_size, scales),
        activation.fields(n) if activation else (0,) * 6,
    )
    sizes = scales_per_token, top_k, problem.groups, m, n, k
    return DTYPE_CODES[problem.dtype], *sizes, *epilogue, error_flags().address


def scale_layout(shape: tuple[int, ...], group_size: GroupSize, scales: ScaleRow) -> tuple[int, ...]:
    """ScaleLayout in csrc/common/scale_layout.h."""
    (dtype, length), (*_, down, across) = scales, scales_shape(shape, group_size)
    grouping, in_word = Grouping.of(shape, group_size), 4 // dtype.itemsize
    words = 0 if group_size == "tensor" else across if in_word == 1 else length // in_word
    log_rows = (grouping.group_rows - 1).bit_length() if words else 0
    log_columns = (in_word * grouping.group_columns - 1).bit_length()
    halves = 0, 0, 0
    if in_word == 2:
        zeros_at = ceil_div(across, 2)
        halves = 2**log_columns // 2, int(dtype == torch.float16), zeros_at if zeros_at < words else 0
    return down * words, words, log_rows, log_columns, *halves
