"""The quantizer in plain PyTorch: the CPU back end, and what the kernels must equal bit for bit."""

import math
from collections.abc import Callable
from functools import cache

import torch

from . import int4, nvfp4
from .formats import FloatFormat, Format, Nvfp4Format, up_to_bf16
from .grouping import Grouping, ceil_div
from .packing import cut_into_runs, pack, unpack
from .scale_search import best_scales

CHUNK_VALUES = 1 << 18  # rows are worked on in chunks whose temporaries stay in cache
GPU_CHUNK_VALUES = 1 << 24  # there, launches cost more


def quantize(
    x: torch.Tensor, format: Format, grouping: Grouping, search: bool, seed: int | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantizes `x` [rows, columns]: stochastically if there is a seed, else to the nearest even code."""
    if isinstance(format, Nvfp4Format):
        scales = nvfp4.scales_for_amax(_largest_of_groups(x, grouping, torch.abs), x.dtype)
    elif isinstance(format, FloatFormat):
        scales = _scales(_largest_of_groups(x, grouping, torch.abs), format, x.dtype)
    else:
        low = -_largest_of_groups(x, grouping, torch.neg).clamp_(min=0)
        high = _largest_of_groups(x, grouping, torch.positive).clamp_(min=0)
        scales = int4.words_for_range(low, high, x.dtype)
    if search:
        for rows in row_chunks(x):
            groups = cut_into_runs(x[rows], grouping.group_columns)
            scales[0, rows] = best_scales(groups, scales[0, rows], format)
    row_scales = scales_of_rows(scales, grouping)
    codes = x.new_empty((grouping.rows, format.row_bytes(grouping.columns)), dtype=torch.uint8)
    for rows in row_chunks(x):
        values = x[rows].float()
        randoms = None if seed is None else _randoms(seed, rows.start * grouping.columns, values)
        if isinstance(format, FloatFormat):
            scaled = values / _per_column(_in_fp32(row_scales[rows], format, grouping), grouping)
            codes[rows] = pack(encode(scaled.nan_to_num_(nan=0.0), format, randoms), format)
        else:
            steps, zeros = (_per_column(part, grouping) for part in int4.split(row_scales[rows]))
            codes[rows] = pack(int4.encode((values / steps).nan_to_num_(nan=0.0), zeros, randoms), format)
    return codes, scales.to(format.scales_dtype(scales.shape[-1]))


def dequantize(
    codes: torch.Tensor, row_scales: torch.Tensor, format: Format, grouping: Grouping, out: torch.Tensor
) -> None:
    """Dequantizes into `out`. All three tensors are matrices of the same rows."""
    for rows in row_chunks(out):
        unpacked, scales = (
            unpack(codes[rows], format, grouping.columns),
            _in_fp32(row_scales[rows], format, grouping),
        )
        if isinstance(format, FloatFormat):
            values = _value_table(format, codes.device).index_select(0, unpacked.flatten()).view_as(unpacked)
        else:
            scales, zeros = int4.split(scales)
            values = unpacked.float().sub_(_per_column(zeros, grouping))
        torch.mul(values, _per_column(scales, grouping), out=out[rows])


def scales_of_rows(scales: torch.Tensor, grouping: Grouping) -> torch.Tensor:
    """[rows, groups in a row], whatever rows share."""
    stacked = scales.view(grouping.rows // grouping.matrix_rows, -1, scales.shape[-1])
    if grouping.group_rows > 1:
        stacked = stacked.repeat_interleave(grouping.group_rows, dim=1)[:, : grouping.matrix_rows]
    return stacked.flatten(0, 1)


def row_chunks(x: torch.Tensor) -> list[slice]:
    step = max((GPU_CHUNK_VALUES if x.is_cuda else CHUNK_VALUES) // x.shape[1], 1)
    return [slice(start, start + step) for start in range(0, len(x), step)]


def _in_fp32(stored: torch.Tensor, format: Format, grouping: Grouping) -> torch.Tensor:
    if isinstance(format, Nvfp4Format):
        return nvfp4.group_scales(stored, grouping.columns)
    if isinstance(format, FloatFormat):
        return stored.float()
    return int4.as_words(stored, ceil_div(grouping.columns, grouping.group_columns))


def _per_column(row_scales: torch.Tensor, grouping: Grouping) -> torch.Tensor:
    if row_scales.shape[1] == 1:
        return row_scales
    return row_scales.repeat_interleave(grouping.group_columns, dim=1)[:, : grouping.columns]


def _largest_of_groups(
    x: torch.Tensor, grouping: Grouping, measure: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """[matrices, groups down, groups across]. A short group counts as filled up with zeros."""
    chunks = (measure(x[rows].float()) for rows in row_chunks(x))
    in_rows = torch.cat([cut_into_runs(chunk, grouping.group_columns).amax(-1) for chunk in chunks])
    down = in_rows.unflatten(0, (-1, grouping.matrix_rows)).mT
    return cut_into_runs(down, grouping.group_rows).amax(-1).mT.contiguous()


def _scales(largest: torch.Tensor, format: FloatFormat, dtype: torch.dtype) -> torch.Tensor:
    in_row = largest.shape[-1]
    scales = largest.clamp(max=format.amax_limit(in_row, dtype)) / torch.full_like(largest, format.largest)
    scales.clamp_(min=2.0**-126)  # keeps the reciprocal finite
    scales = up_to_bf16(scales) if format.rounds_scales(in_row) else scales
    return torch.where(largest.isfinite(), scales, math.nan)


def encode(scaled: torch.Tensor, format: FloatFormat, randoms: torch.Tensor | None) -> torch.Tensor:
    magnitude = scaled.abs().clamp_(max=format.largest)
    exponent = ((magnitude.view(torch.int32) >> 23) - 127).clamp_(min=format.lowest_exponent)
    steps = magnitude * ((127 + format.mantissa_bits - exponent) << 23).view(torch.float32)
    steps = steps.round() if randoms is None else steps.floor() + (randoms < steps.frac())
    # The steps include the implicit one, so a round up to the next power of two carries by itself.
    code = steps.int() + ((exponent - format.lowest_exponent) << format.mantissa_bits)
    return code | (scaled.signbit().int() << (format.bits - 1))


def _randoms(seed: int, first_index: int, like: torch.Tensor) -> torch.Tensor:
    """Uniform in [0, 1): SplitMix64's output at each value's index."""

    def signed(value: int) -> int:
        return (value + 2**63) % 2**64 - 2**63

    def shifted(z: torch.Tensor, by: int) -> torch.Tensor:
        return (z >> by) & ((1 << (64 - by)) - 1)

    z = (torch.arange(like.numel(), device=like.device) + first_index + 1) * signed(
        0x9E3779B97F4A7C15
    ) + signed(seed)
    z = (z ^ shifted(z, 30)) * signed(0xBF58476D1CE4E5B9)
    z = (z ^ shifted(z, 27)) * signed(0x94D049BB133111EB)
    return (shifted(z, 40).float() * 2.0**-24).view(like.shape)


@cache
def _value_table(format: FloatFormat, device: torch.device) -> torch.Tensor:
    return torch.tensor(format.values, dtype=torch.float32, device=device)
