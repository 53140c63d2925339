"""int4: value = (code - zero) x scale, with the zero point in the low bits of the scale's word.

An imported weight that is symmetric may have bf16 scales in place of words. Its zero points are all 8.
"""

import math

import torch

from .formats import up_to_bf16

TOP_CODE = 15  # also the mask of the zero point
SYMMETRIC_ZERO = 8


def join(scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    """The stored fp32 words. The low four bits of `scales` must be clear, as they are in any 16-bit float."""
    return (scales.float().view(torch.int32) | zeros.int()).view(torch.float32)


def as_words(stored: torch.Tensor) -> torch.Tensor:
    if stored.dtype == torch.float32:
        return stored
    return join(stored, torch.full_like(stored, SYMMETRIC_ZERO))


def as_symmetric(stored: torch.Tensor) -> torch.Tensor:
    """A symmetric weight's scales in bf16, if a row of them fills whole words, which the kernels copy."""
    return as_words(stored) if stored.shape[-1] % 2 else split(stored)[0].bfloat16()


def split(stored: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales and the zero points, both in fp32."""
    bits = as_words(stored).view(torch.int32)
    return (bits & ~TOP_CODE).view(torch.float32), (bits & TOP_CODE).float()


def words_for_range(low: torch.Tensor, high: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The scale words for groups of `dtype` that reach from `low` <= 0 to `high` >= 0."""
    finite = low.isfinite() & high.isfinite()
    # The end codes lie up to 9% outside the range, and must not overflow the input's type.
    limit = float.fromhex("0x1.cp15" if dtype == torch.float16 else "0x1.cp127")
    low, high, steps = low.clamp(min=-limit), high.clamp(max=limit), torch.full_like(low, TOP_CODE)
    # The GEMM kernels multiply by 16-bit scales.
    scales = up_to_bf16((high / steps - low / steps).clamp_(min=2.0**-126))
    return torch.where(finite, join(scales, (-low / scales).round_().clamp_(0, TOP_CODE)), math.nan)


def encode(scaled: torch.Tensor, zeros: torch.Tensor, randoms: torch.Tensor | None) -> torch.Tensor:
    if randoms is None:
        steps = scaled.round()
    else:
        steps = scaled.floor()
        steps += randoms < scaled - steps
    return steps.add_(zeros).clamp_(0, TOP_CODE).int()
