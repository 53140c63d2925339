"""Finds, for each group along a row, the scale with the least squared error among 32 candidates."""

import torch

from . import int4, nvfp4
from .formats import FloatFormat, Format

CANDIDATES = 32  # one for each lane of a warp


def best_scales(
    groups: torch.Tensor,
    usual: torch.Tensor,
    format: Format,
    importance: torch.Tensor | None = None,
    global_scales: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each group's scale with the least squared error, each value's weighted by its `importance`.

    `groups` is [rows, groups in a row, values]. `usual` and the result are stored scales, or in NVFP4 their
    products with `global_scales`.
    """
    first, step = format.search_range
    stretches = usual.new_tensor([2 ** (first + i * step) for i in range(CANDIDATES)])[:, None, None]
    is_float = isinstance(format, FloatFormat)
    scales, zeros = (usual, None) if is_float else int4.split(usual)  # every candidate keeps the zero point
    candidates = scales * stretches
    if first < 0:
        candidates.clamp_(min=2.0**-126)
        stretches = candidates / scales
    if global_scales is not None:
        in_e4m3 = (candidates / global_scales).clamp_(max=nvfp4.LARGEST_SCALE).to(torch.float8_e4m3fn)
        candidates = in_e4m3.float() * global_scales
        stretches = candidates / scales
    elif usual.shape[1] > 1 or not is_float:  # the GEMM kernels multiply by these scales in 16 bits
        candidates = candidates.bfloat16().float()
        stretches = candidates / scales

    # In units of the usual scale, so that the squares neither overflow nor vanish.
    in_units, errors = groups.float() / scales[..., None], []
    for stretch in stretches:
        scaled = in_units / stretch[..., None]
        squares = rounded(scaled, format, None if zeros is None else zeros[..., None]).sub_(scaled).square_()
        errors.append(
            (squares if importance is None else squares.mul_(importance)).sum(-1) * stretch * stretch
        )
    best = candidates.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]
    # Near the top of the input's type, a largest value that rounds up would overflow. A NaN stays, too.
    largest = format.largest if isinstance(format, FloatFormat) else int4.TOP_CODE
    limit = 2**15 / largest if groups.dtype == torch.float16 else 2.0**100
    return torch.where(scales < limit, best if zeros is None else int4.join(best, zeros), usual)


def rounded(scaled: torch.Tensor, format: Format, zeros: torch.Tensor | None) -> torch.Tensor:
    """The nearest value of a code, less its zero point."""
    if zeros is not None:
        return scaled.round().clamp_(-zeros, int4.TOP_CODE - zeros)
    assert isinstance(format, FloatFormat)
    clipped = scaled.clamp(-format.largest, format.largest)
    # Adding a large power of two and taking it away again rounds to the format.
    lift = (clipped.view(torch.int32) & 0x7F800000).view(torch.float32)
    lift.clamp_(min=2.0**format.lowest_exponent).mul_(1.5 * 2 ** (23 - format.mantissa_bits))
    return clipped.add_(lift).sub_(lift)
