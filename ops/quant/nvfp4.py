"""NVFP4: E2M1 codes, an E4M3 scale for each 16, and a global scale in fp32.

A row of stored scales is its E4M3 bytes, padded to whole words, and then a word with its global scale. So
matrices with different global scales can be stacked and sliced like any others.

A negative global scale divides by its magnitude. compressed-tensors divides where ModelOpt multiplies, and a
reciprocal would change the last bit.
"""

import math

import torch
import torch.nn.functional as F

from .grouping import ceil_div

GROUP_SIZE = 16
LARGEST_CODE, LARGEST_SCALE, SMALLEST_SCALE = 6.0, 448.0, 2.0**-9


def join(scales: torch.Tensor, global_scales: torch.Tensor) -> torch.Tensor:
    """The stored bytes, from E4M3 `scales` and fp32 `global_scales` that broadcast to [..., rows, 1]."""
    words = global_scales.new_empty(*scales.shape[:-1], 1).copy_(global_scales)
    return torch.cat(
        [F.pad(scales.view(torch.uint8), (0, -scales.shape[-1] % 4)), words.view(torch.uint8)], -1
    )


def split(stored: torch.Tensor, columns: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The E4M3 scales, and each row's global scale."""
    scales = stored[..., : ceil_div(columns, GROUP_SIZE)].view(torch.float8_e4m3fn)
    return scales, stored.view(torch.float32)[..., -1:]


def group_scales(stored: torch.Tensor, columns: int) -> torch.Tensor:
    """What multiplies each group's codes, in fp32."""
    return times_global_scales(split(stored, columns)[0].float(), stored)


def times_global_scales(values: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
    global_scales = stored.view(torch.float32)[..., -1:]
    return torch.where(global_scales < 0, values / -global_scales, values * global_scales)


def scales_for_amax(amax: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The stored scales for groups of `dtype`, from their amax as [matrices, rows, groups].

    A matrix's global scale is a power of two, so every value is a bf16 number, and an export can give
    several matrices one global scale by shifting exponents.
    """
    # A scale may be rounded up by 6%, and the values must not overflow the input's type.
    limit = float.fromhex("0x1.cp15" if dtype == torch.float16 else "0x1.cp127")
    wanted = amax.nan_to_num(0, 0).clamp_(max=limit) / torch.full_like(amax, LARGEST_CODE)
    largest = wanted.amax((1, 2), keepdim=True)
    lowest = (largest / torch.full_like(largest, LARGEST_SCALE)).clamp_(min=2.0**-126 / SMALLEST_SCALE)
    global_scales = ((lowest.view(torch.int32) + 0x7FFFFF) & ~0x7FFFFF).view(torch.float32)
    scales = (wanted / global_scales).clamp_(SMALLEST_SCALE, LARGEST_SCALE).where(amax.isfinite(), math.nan)
    return join(scales.to(torch.float8_e4m3fn), global_scales)
