"""GEMMs that dequantize the weight and leave the multiplying to PyTorch."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F

from ...quant import BLOCK, QuantizedTensor, ceil_div, dequantize, selective_dequantize
from ...runtime import aligned, full_precision
from .. import groups
from ..inputs import QuantizedInput, dequantize_input
from ..plan import GemmPlan, Operands, Problem
from . import mixed_input

BUFFER_BYTES = 256 * 2**20  # a larger weight is dequantized a chunk of N at a time
GRADIENT_BUFFER_BYTES = 2**30  # for experts, since each further chunk is a pass over all their rows
# A chunk holds whole tiles of PyTorch's GEMMs if it can, and always what its grouped one needs.
CHUNK_MULTIPLES = (256, 128, 64, 32, 16, 8)


def unsupported_reason(problem: Problem) -> str | None:
    if problem.device.type != "cuda":
        return "needs a GPU"
    return groups.unsupported_by_grouped_mm(problem.shape, problem.dtype) if len(problem.shape) == 3 else None


def run(plan: GemmPlan, operands: Operands) -> torch.Tensor:
    """A dequantization and a matmul for each chunk. On Hopper, group sizes stay on the device."""
    x, weight, group_sizes, bias, _ = operands
    x = dequantize_input(x, x.dtype)
    if group_sizes is None:
        return _linear(x, weight, bias)
    ends = groups.group_ends(group_sizes, len(x))
    if len(x) >= weight.shape[0]:
        return _grouped(x, weight, None, ends)
    # No more experts than rows can be in use. Empty groups fill up the selection, and add no rows.
    chosen = (group_sizes <= 0).argsort(stable=True)[: len(x)].sort().values
    return _grouped(x, weight, chosen, ends[chosen])


def _linear(x: torch.Tensor, weight: QuantizedTensor, bias: torch.Tensor | None) -> torch.Tensor:
    if weight.shape.numel() * x.itemsize <= BUFFER_BYTES:
        return F.linear(x, dequantize(weight, x.dtype), bias)
    chunks, read = _chunks(weight, None, x.dtype, BUFFER_BYTES)
    out = x.new_empty(len(x), weight.shape[0])
    for chunk in chunks:
        if bias is None:
            torch.mm(x, read(chunk)[0].T, out=out[:, chunk])
        else:
            torch.addmm(bias[chunk], x, read(chunk)[0].T, out=out[:, chunk])
    return out


def _grouped(
    x: torch.Tensor, weight: QuantizedTensor, chosen: torch.Tensor | None, ends: torch.Tensor
) -> torch.Tensor:
    if len(ends) * weight.shape[1:].numel() * x.itemsize <= BUFFER_BYTES:
        if chosen is None:
            return groups.grouped_mm(x, dequantize(weight, x.dtype), ends)
        return groups.grouped_mm(x, selective_dequantize(weight, chosen, x.dtype), ends)
    chunks, read = _chunks(weight, chosen, x.dtype, BUFFER_BYTES)
    x, out = aligned(x), x.new_empty(len(x), weight.shape[1])
    trailing, zero = groups.trailing_rows(len(x), ends), ends.new_zeros((), dtype=torch.int64)
    for chunk in chunks:
        # grouped_mm takes no `out`. PyTorch's strided copy moves an item per load, so the items are wide.
        result = F.grouped_mm(x, read(chunk).mT, offs=ends).view(torch.int64)
        torch.where(trailing, zero, result, out=out[:, chunk].view(torch.int64))
        del result  # so that the next one reuses its memory
    return out


def _chunks(
    weight: QuantizedTensor, experts: torch.Tensor | None, dtype: torch.dtype, buffer_bytes: int
) -> tuple[list[slice], Callable[[slice], torch.Tensor]]:
    """Even ranges of N that fit the buffer, and a function that gives one as [experts, chunk, K]."""
    n, k = weight.shape[-2:]
    if experts is None:
        experts = torch.arange(weight.shape[:-2].numel(), device=weight.device)
    most = max(buffer_bytes // (len(experts) * k * dtype.itemsize), CHUNK_MULTIPLES[-1])
    multiple = next(size for size in CHUNK_MULTIPLES if size <= most)
    units = ceil_div(n, multiple)
    count = ceil_div(units, most // multiple)
    edges = [min(ceil_div(units * i, count) * multiple, n) for i in range(count + 1)]

    # A chunk of several experts is not contiguous, but it is a selection of bands of N that are.
    band = math.gcd(n, multiple)
    bands, per_expert = _in_bands(weight, band), n // band
    indexes = experts[:, None] * per_expert + torch.arange(per_expert, device=weight.device)

    def read(chunk: slice) -> torch.Tensor:
        selection = indexes[:, chunk.start // band : chunk.stop // band]
        return selective_dequantize(bands, selection, dtype).flatten(1, 2)

    return [slice(*pair) for pair in pairwise(edges)], read


def _in_bands(weight: QuantizedTensor, band: int) -> QuantizedTensor:
    """The same codes as [bands, band, K]."""
    shape = torch.Size((weight.shape[:-1].numel() // band, band, weight.shape[-1]))
    scales, group_size = weight.scales, weight.group_size
    if group_size == BLOCK and band % BLOCK[0]:  # bands cut through blocks, so each row needs its scales
        scales = scales.repeat_interleave(BLOCK[0], dim=-2)[..., : weight.shape[-2], :].contiguous()
        group_size = BLOCK[1]
    scales = scales.view(1 if group_size == "tensor" else shape[0], -1, scales.shape[-1])
    codes = weight.codes.view(*shape[:-1], -1)
    return replace(weight, codes=codes, scales=scales, shape=shape, group_size=group_size)


def run_reference(plan: GemmPlan, operands: Operands) -> torch.Tensor:
    """The reference, and the CPU back end: an expert at a time, with the group sizes read on the host."""
    x, weight, group_sizes, bias, _ = operands
    dtype, working = x.dtype, x.dtype if weight.codes.is_cuda else torch.float32
    is_mixed_input = isinstance(x, QuantizedInput) and x.interleaved

    def read(q: QuantizedTensor) -> torch.Tensor:
        return mixed_input.as_multiplied(q).to(working) if is_mixed_input else dequantize(q, working)

    x, bias = dequantize_input(x, working), None if bias is None else bias.to(working)
    with full_precision():
        if group_sizes is None:
            return F.linear(x, read(weight), bias).to(dtype)
        return groups.loop_mm(x, lambda e: read(_expert(weight, e)), group_sizes, weight.shape[1]).to(dtype)


def input_gradient(
    gradient: torch.Tensor, weight: QuantizedTensor, group_sizes: torch.Tensor | None
) -> torch.Tensor:
    """`gradient @ weight`."""
    dtype, k = gradient.dtype, weight.shape[-1]
    working = dtype if gradient.is_cuda else torch.float32
    if group_sizes is None:
        return _sum_over_chunks(gradient, weight, BUFFER_BYTES, lambda a, b: a.to(working) @ b[0].to(working))
    if (
        not gradient.is_cuda
        or gradient.numel() * k == 0
        or groups.unsupported_by_grouped_mm(weight.shape, dtype)
    ):
        return groups.loop_mm(
            gradient.to(working), lambda e: dequantize(_expert(weight, e), working).T, group_sizes, k
        ).to(dtype)
    ends = groups.group_ends(group_sizes, len(gradient))
    total = _sum_over_chunks(
        aligned(gradient), weight, GRADIENT_BUFFER_BYTES, partial(F.grouped_mm, offs=ends)
    )
    return groups.zero_trailing_rows(total, ends)


def _sum_over_chunks(
    gradient: torch.Tensor, weight: QuantizedTensor, buffer_bytes: int, multiply: Callable[..., torch.Tensor]
) -> torch.Tensor:
    """`multiply` takes a chunk of the gradient, and of the weight as [experts, chunk, K]."""
    dtype = gradient.dtype
    if weight.shape.numel() * dtype.itemsize <= buffer_bytes:
        return multiply(gradient, dequantize(weight, dtype).view((1, *weight.shape)[-3:])).to(dtype)
    chunks, read = _chunks(weight, None, dtype, buffer_bytes)
    total = gradient.new_zeros(len(gradient), weight.shape[-1], dtype=torch.float32)
    for chunk in chunks:
        total += multiply(gradient[:, chunk], read(chunk))
    return total.to(dtype)


def _expert(weight: QuantizedTensor, index: int) -> QuantizedTensor:
    scales = weight.scales[0 if weight.group_size == "tensor" else index]
    return replace(weight, codes=weight.codes[index], scales=scales, shape=weight.shape[1:])
