"""Quantizes a matrix to E4M3 by rows and, transposed, by each group's columns, in the same two passes.

A GEMM's scales cannot change along K, and Hopper's FP8 operands are K-major. So each tensor of a training
step is needed in both forms.
"""

from itertools import pairwise
from typing import NamedTuple

import torch

from ...op_builder.all_ops import Fp8CastBuilder
from .. import runtime
from ..quant import QuantizedTensor, ceil_div, quantize
from ..runtime import DTYPE_CODES, address, aligned, integers, launch
from .groups import group_ends
from .inputs import Input, InputLayout, QuantizedInput, quantize_input

CHUNK = 128  # rows


class Chunks(NamedTuple):
    """Each group's rows, cut into chunks. Even an empty group has one."""

    firsts: torch.Tensor  # [groups + 1]: each group's first chunk, and the end of the last
    table: torch.Tensor  # [chunks, 4]: group (-1 if spare), first row, rows, number in its group

    @property
    def groups(self) -> int:
        return len(self.firsts) - 1


class Transposed(NamedTuple):
    codes: torch.Tensor  # [chunks, columns, CHUNK], zero past a group's rows; spare chunks hold anything
    scales: torch.Tensor  # [groups, columns]


def cut_into_chunks(group_sizes: torch.Tensor | None, rows: int, device: torch.device) -> Chunks:
    """Cuts each group's rows into chunks. Without sizes, all the rows are one group."""
    groups = 1 if group_sizes is None else len(group_sizes)
    max_chunks = rows // CHUNK + groups
    if device.type == "cuda":
        firsts, table = (
            torch.empty(n, dtype=torch.int32, device=device) for n in (groups + 1, (max_chunks, 4))
        )
        sizes = *integers(group_sizes), groups, rows, runtime.error_flags().address
        launch(
            Fp8CastBuilder, "cut_into_chunks", device, *sizes, firsts.data_ptr(), table.data_ptr(), max_chunks
        )
        return Chunks(firsts, table)
    ends = [rows] if group_sizes is None else group_ends(group_sizes, rows).tolist()
    starts, chunks = [0], []
    for group, (start, end) in enumerate(pairwise([0, *ends])):
        for number in range(max(ceil_div(end - start, CHUNK), 1)):
            first = start + number * CHUNK
            chunks.append((group, first, min(end - first, CHUNK), number))
        starts.append(len(chunks))
    chunks += [(-1, 0, 0, 0)] * (max_chunks - len(chunks))
    return Chunks(*(torch.tensor(values, dtype=torch.int32, device=device) for values in (starts, chunks)))


def cast_rows(x: torch.Tensor, chunks: Chunks) -> tuple[Input, Transposed]:
    """Quantizes `x` [rows, columns] by rows and by columns. The codes of rows in no group hold anything."""
    shape = len(chunks.table), x.shape[1], CHUNK
    if x.is_cuda:
        transposed = Transposed(x.new_empty(shape, dtype=torch.uint8), _scales(x, chunks.groups, x.shape[1]))
        along_rows = _empty_like(x)
        _launch(x, chunks, along_rows, *transposed, even_rows=0)
        return along_rows, transposed
    codes, scales = x.new_zeros(shape, dtype=torch.uint8), _scales(x, chunks.groups, x.shape[1])
    for group, (first, end) in enumerate(pairwise(chunks.firsts.tolist())):
        start, rows = int(chunks.table[first, 1]), int(chunks.table[first:end, 2].sum())
        padded = torch.nn.functional.pad(x[start : start + rows].T, (0, (end - first) * CHUNK - rows))
        q = quantize(padded, "fp8_e4m3")
        codes[first:end], scales[group] = q.codes.unflatten(1, (-1, CHUNK)).transpose(0, 1), q.scales[:, 0]
    return quantize_input(x, InputLayout()), Transposed(codes, scales)


def cast_matrices(x: torch.Tensor, both: bool) -> tuple[QuantizedTensor | None, QuantizedTensor]:
    """`quantize(x)` if `both`, and `quantize(x.mT)`, for `x` [matrices, rows, columns] or one matrix."""
    if not x.is_cuda:
        return quantize(x, "fp8_e4m3") if both else None, quantize(x.mT, "fp8_e4m3")
    rows, flat = x.shape[-2], x.flatten(0, -2)
    sizes = torch.full(x.shape[:1], rows, device=x.device) if x.ndim == 3 else None
    along_rows, transposed = _empty_like(x) if both else None, _empty_like(x.mT)
    chunks = cut_into_chunks(sizes, len(flat), x.device)
    _launch(flat, chunks, along_rows, transposed.codes, transposed.scales, even_rows=rows)
    return along_rows, transposed


def _scales(x: torch.Tensor, *shape: int) -> torch.Tensor:
    return x.new_empty(shape, dtype=torch.float32)


def _empty_like(x: torch.Tensor) -> QuantizedInput:
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    return QuantizedInput(codes, _scales(x, *x.shape[:-1], 1), "fp8_e4m3", x.shape, "row", dtype=x.dtype)


def _launch(
    x: torch.Tensor,
    chunks: Chunks,
    along_rows: QuantizedTensor | None,
    codes: torch.Tensor,
    scales: torch.Tensor,
    even_rows: int,
) -> None:
    x, (rows, columns) = aligned(x), x.shape
    amaxes = x.new_zeros(chunks.groups * columns + rows, dtype=torch.int32)
    row_codes, row_scales = (None, None) if along_rows is None else (along_rows.codes, along_rows.scales)
    tensors = map(address, (x, chunks.table, amaxes, row_codes, row_scales, codes, scales))
    sizes = DTYPE_CODES[x.dtype], len(chunks.table), chunks.groups, columns, even_rows
    launch(Fp8CastBuilder, "cast", x.device, *tensors, *sizes)
