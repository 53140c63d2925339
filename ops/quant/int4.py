"""int4: value = (code - zero) x scale, with the zero point in the low bits of the scale's word.

An imported weight may be compact, with its file's 16-bit scales in place of words. A row of them is padded to
whole words. Its zero points follow, eight to a word, unless the weight is symmetric and they are all 8.
"""

import math

import torch
import torch.nn.functional as F

from .formats import up_to_bf16
from .grouping import ceil_div

TOP_CODE = 15  # also the mask of the zero point
SYMMETRIC_ZERO = 8


def join(scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    """The stored fp32 words. The low four bits of `scales` must be clear, as they are in any 16-bit float."""
    return (scales.float().view(torch.int32) | zeros.int()).view(torch.float32)


def split(words: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales and the zero points, both in fp32."""
    bits = words.view(torch.int32)
    return (bits & ~TOP_CODE).view(torch.float32), (bits & TOP_CODE).float()


def compact_length(groups: int, symmetric: bool) -> int:
    """The 16-bit values in a compact row."""
    if symmetric:
        return groups + groups % 2
    length = compact_length(groups, True) + 2 * ceil_div(groups, 8)
    # The Hopper kernels copy 16 aligned bytes at once. That is worth padding a row to 3 bytes a group.
    aligned = length + -length % 8
    return aligned if groups % 4 == 0 and 2 * aligned <= 3 * groups else length


def is_symmetric(stored: torch.Tensor, groups: int) -> bool:
    return stored.itemsize == 2 and stored.shape[-1] == compact_length(groups, True)


def compact(words: torch.Tensor, dtype: torch.dtype, symmetric: bool) -> torch.Tensor:
    """The compact rows of `words`, whose scales must be exact in `dtype`."""
    (scales, zeros), groups = split(words), words.shape[-1]
    stored = F.pad(scales.to(dtype), (0, compact_length(groups, symmetric) - groups)).contiguous()
    if not symmetric:
        zeros = F.pad(zeros.byte(), (0, groups % 2))
        _zero_pairs(stored, groups).copy_(zeros[..., ::2] | zeros[..., 1::2] << 4)
    return stored


def as_words(stored: torch.Tensor, groups: int) -> torch.Tensor:
    """The words of rows of `groups` scales, compact or not."""
    if stored.dtype == torch.float32:
        return stored
    scales = stored[..., :groups]
    if is_symmetric(stored, groups):
        return join(scales, torch.full_like(scales, SYMMETRIC_ZERO))
    pairs = _zero_pairs(stored, groups)
    return join(scales, torch.stack([pairs & TOP_CODE, pairs >> 4], -1).flatten(-2)[..., :groups])


def _zero_pairs(stored: torch.Tensor, groups: int) -> torch.Tensor:
    return stored.view(torch.uint8).narrow(-1, 2 * compact_length(groups, True), ceil_div(groups, 2))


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
