"""A GEMM's activations in FP8, in the layout that its kernel reads."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ...op_builder.all_ops import QuantizerBuilder
from ..quant import FORMATS, GroupSize, QuantizedTensor, ceil_div, dequantize, quantize
from ..runtime import aligned, launch, typed

INTERLEAVE, MAX_TOKEN_VALUES = 128, 65536  # see quantize_tokens in csrc/quantize/quantize.h


@dataclass(frozen=True, eq=False)
class QuantizedInput(QuantizedTensor):
    """x [M, K] in E4M3, with a scale per row or per 128 values."""

    dtype: torch.dtype = torch.bfloat16  # of a GEMM's output
    interleaved: bool = False  # padded and reordered for the mixed-input kernel


Input = torch.Tensor | QuantizedInput


class InputLayout(NamedTuple):
    group_size: GroupSize = "row"
    interleaved: bool = False


def quantize_input(x: Input, layout: InputLayout) -> QuantizedInput:
    """`x` in FP8. If it already is, it keeps its values and its scales."""
    if isinstance(x, torch.Tensor):
        if layout.group_size == "row" and _fits_tokens_kernel(x):
            return _quantize_tokens(aligned(x), layout.interleaved)
        x = QuantizedInput(**vars(quantize(x, "fp8_e4m3", layout.group_size)), dtype=x.dtype)
    if not layout.interleaved or x.interleaved:
        return x
    blocks = F.pad(x.codes, (0, -x.shape[1] % INTERLEAVE)).unflatten(1, (-1, 4, 2, 2, 4, 2))
    return replace(x, codes=blocks.permute(0, 1, 5, 4, 2, 6, 3).flatten(1), interleaved=True)


def dequantize_input(x: Input, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(x, torch.Tensor):
        return x.to(dtype)
    if x.interleaved:
        codes = x.codes.unflatten(1, (-1, 4, 2, 4, 2, 2)).permute(0, 1, 4, 6, 3, 2, 5).flatten(1)
        x = replace(x, codes=codes[:, : x.shape[1]].contiguous(), interleaved=False)
    return dequantize(x, dtype)


def _fits_tokens_kernel(x: torch.Tensor) -> bool:
    """Our FP8 GEMMs take no other dtype or multiple. Any other tokens go through `quantize`."""
    m, k = x.shape
    return x.is_cuda and x.itemsize == 2 and m > 0 and k % 16 == 0 and 0 < k <= MAX_TOKEN_VALUES


def _quantize_tokens(x: torch.Tensor, interleaved: bool) -> QuantizedInput:
    m, k = x.shape
    codes = x.new_empty(m, ceil_div(k, INTERLEAVE) * INTERLEAVE if interleaved else k, dtype=torch.uint8)
    scales, amax_limit = x.new_empty(m, 1, dtype=torch.float32), FORMATS["fp8_e4m3"].amax_limit(1, x.dtype)
    tensors = *typed(x), codes.data_ptr(), scales.data_ptr()
    launch(QuantizerBuilder, "quantize_tokens", x.device, m, k, interleaved, *tensors, amax_limit)
    return QuantizedInput(codes, scales, "fp8_e4m3", x.shape, "row", dtype=x.dtype, interleaved=interleaved)
