"""The gradient of a GEMM's input, `gradient @ weight`, by the kernel in csrc/gemm/transposed_sm90."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from ....op_builder.all_ops import TransposedGemmBuilder
from ... import runtime
from ...quant import QuantizedTensor, ceil_div
from ...runtime import aligned, integers, launch, multiprocessors
from ..activation_order import perm_of_rows
from ..plan import Problem, ScaleRow
from . import dequantize_matmul, weight_only
from .launcher import gemm_sizes

TILE_M, TILE_K = 128, 256


def input_gradient(
    gradient: torch.Tensor, weight: QuantizedTensor, group_sizes: torch.Tensor | None
) -> torch.Tensor:
    """Reads the packed weight directly where it can, and otherwise dequantizes it a chunk at a time."""
    if weight.perm is not None:
        stored = input_gradient(gradient, replace(weight, perm=None), group_sizes)
        return stored.new_empty(stored.shape).scatter_(
            1, perm_of_rows(stored, weight.perm, group_sizes), stored
        )
    fields = weight.format, weight.group_size, weight.shape, gradient.dtype, gradient.device, "unquantized"
    sizes = _sizes(fields, gradient.shape[0], weight.scale_row)
    if sizes is None:
        return dequantize_matmul.input_gradient(gradient, weight, group_sizes)
    gradient, codes = aligned(gradient), aligned(weight.codes)
    out, device = gradient.new_empty(gradient.shape[0], weight.shape[-1]), gradient.device
    inputs = gradient.data_ptr(), 0, codes.data_ptr(), weight.scales.data_ptr(), 0
    tensors = *inputs, out.data_ptr(), *integers(group_sizes)
    launch(TransposedGemmBuilder, "gemm", device, weight.format, tensors, sizes, multiprocessors(device))
    return out


@lru_cache(maxsize=4096)
def _sizes(fields: tuple[Any, ...], m: int, scales: ScaleRow) -> tuple[object, ...] | None:
    """None if the kernel cannot take this Problem, or is slower."""
    problem = Problem(*fields)
    if (
        not runtime.is_hopper(problem.device)
        or weight_only.unsupported_reason(problem)
        or problem.shape[-2] % 8
    ):
        return None
    tiles = ceil_div(m, TILE_M) * ceil_div(problem.shape[-1], TILE_K)
    suits_a_linear = 3 * tiles >= multiprocessors(problem.device) and m <= weight_only.MAX_DENSE_M
    if not (m and all(problem.shape)) or (len(problem.shape) == 2 and not suits_a_linear):
        return None
    return gemm_sizes(problem, m, scales, scales_per_token=0)
