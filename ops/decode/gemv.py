"""The GEMM of a decode step, with what comes before and after it. Its kernel is csrc/decode/gemv.cu.

It is for a few tokens: it reads a weight once for every eight of them, and an expert's once for each slot.
Every matrix must have passed `unsupported_reason`, and the tokens `tiling.fits`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...op_builder.all_ops import DecodeBuilder
from ..gemm import GatedActivation, scale_layout
from ..quant import FORMATS, QuantizedTensor, ceil_div, dequantize
from ..runtime import DTYPE_CODES, address, aligned, launch
from . import tiling
from .norm import Norm, has_kernel, norm_fields
from .operands import Matrix
from .residual import Residual

MAX_MATRICES = 4
MAX_TOP_K = 12  # a block has a pipeline for each
NO_ADAPTER = (0,) * 7


class Routing(NamedTuple):
    """Slot s multiplies row s // per_input by expert ids[s], and adds to row s // per_output."""

    ids: torch.Tensor
    per_input: int
    per_output: int = 1
    weights: torch.Tensor | None = None
    is_ready: bool = True  # whether a GEMM has used the ids already, so that this one need not wait for them


class Gemv(NamedTuple):
    """What one launch computes."""

    x: torch.Tensor
    matrices: Sequence[Matrix]
    dtype: torch.dtype  # of the output
    routing: Routing | None = None
    norm: Norm | None = None
    activation: GatedActivation | None = None
    residual: Residual | None = None


def linear(
    x: torch.Tensor,
    matrices: Sequence[Matrix],
    norm: Norm | None = None,
    activation: GatedActivation | None = None,
    residual: Residual | None = None,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """The products of the normed `x` with matrices of one kind, side by side."""
    return _with_adapters(Gemv(aligned(x), matrices, dtype or x.dtype, None, norm, activation, residual))


def experts(
    x: torch.Tensor,
    up: Matrix,
    down: Matrix,
    activation: GatedActivation,
    ids: torch.Tensor,  # int32 [tokens, top_k], contiguous; one past the last expert adds nothing
    weights: torch.Tensor,  # fp32, likewise
    norm: Norm | None = None,
    residual: Residual | None = None,
) -> torch.Tensor:
    """The weighted sum of each token's experts."""
    top_k = ids.shape[1]
    first, second = Routing(ids, top_k, is_ready=False), Routing(ids, 1, top_k, weights)
    hidden = _with_adapters(Gemv(aligned(x), [up], x.dtype, first, norm, activation))
    return _with_adapters(Gemv(hidden, [down], x.dtype, second, residual=residual))


def _with_adapters(gemv: Gemv) -> torch.Tensor:
    """A first launch multiplies by every adapter's A, and the epilogue of the second by their B."""
    run, routing = _launch if has_kernel(gemv.x) else reference, gemv.routing
    if not (factors := [Matrix(matrix.adapter.a) for matrix in gemv.matrices if matrix.adapter]):
        return run(gemv)
    each_slot = routing and routing._replace(per_output=1, weights=None)
    low_rank = run(Gemv(gemv.x, factors, torch.float32, each_slot, gemv.norm))
    return run(gemv._replace(routing=routing and routing._replace(is_ready=True)), low_rank)


def _launch(gemv: Gemv, low_rank: torch.Tensor | None = None) -> torch.Tensor:
    x, matrices, dtype, routing, norm, activation, residual = gemv
    widths = tuple(matrix.values.shape[-2] for matrix in matrices)
    q, k, n = matrices[0].values, x.shape[1], sum(widths)
    m = routing.ids.numel() // routing.per_output if routing else len(x)
    tile_m = 1 if routing else tiling.tile_m(x.device, m, n)
    out = x.new_empty(m, n // 2 if activation else n, dtype=dtype)
    format, bits = "", 16
    scales: tuple[int, ...] = (0,) * 7
    if isinstance(q, QuantizedTensor):
        format, bits = q.format, FORMATS[q.format].bits
        scales = scale_layout(q.shape, q.group_size, q.scale_row)
    problem = tiling.Problem(
        *(ceil_div(m, tile_m), tile_m, routing.per_output if routing else 1),
        *((n,) if activation else widths, k, bits),
        *(
            (bits < 16) * ceil_div(tiling.STAGE_K, 1 << scales[3]) + (format == "nvfp4" or any(scales[5:])),
            norm is not None,
        ),
    )
    chosen = tiling.choose_tiling(x.device, problem)
    slots: tuple[int, ...] = 0, 0, 1, 1, 1, True
    if routing:
        ids, per_input, per_output, weights, is_ready = routing
        slots = ids.data_ptr(), address(weights), q.shape[0], per_input, per_output, is_ready
    described, ranks = [], 0
    for matrix in matrices:
        described.append(_matrix_fields(matrix, ranks))
        ranks += matrix.adapter.b.shape[-1] if matrix.adapter else 0
    fields = (
        *(x.data_ptr(), out.data_ptr(), DTYPE_CODES[x.dtype], DTYPE_CODES[dtype], m, k, out.shape[1]),
        *(norm_fields(norm), *described, *described[:1] * (MAX_MATRICES - len(matrices)), len(matrices)),
        any(matrix.bias is not None or matrix.adapter for matrix in matrices),
        *(scales, activation.fields(n) if activation else (0,) * 6, address(low_rank), ranks, slots),
        residual.fields() if residual else (0, 0, 1),
        (*chosen, tile_m, *tiling.spreading(x.device, problem, chosen)),
    )
    launch(DecodeBuilder, "gemv", x.device, format, fields)
    return out


def _matrix_fields(matrix: Matrix, first_rank: int) -> tuple[object, ...]:
    q, bias, adapter = matrix
    tensors = (q.codes, q.scales) if isinstance(q, QuantizedTensor) else (q, None)
    lora: tuple[float, ...] = NO_ADAPTER
    if adapter:
        b = adapter.b
        lora = b.data_ptr(), *(0, *b.stride())[-3:], b.shape[-1], first_rank, adapter.scaling
    return *map(address, (*tensors, bias)), q.shape[-2], lora


def reference(gemv: Gemv, low_rank: torch.Tensor | None = None) -> torch.Tensor:
    x, matrices, dtype, routing, norm, activation, residual = gemv
    x = norm.reference(x) if norm else x.float()
    ids: torch.Tensor | None = None  # as an index, it adds the axis of the slots
    if routing:
        count = matrices[0].values.shape[0]
        x, ids = x.repeat_interleave(routing.per_input, 0), routing.ids.flatten().clamp(max=count - 1)
    results, first = [], 0
    for q, bias, adapter in matrices:
        values = dequantize(q, torch.float32) if isinstance(q, QuantizedTensor) else q.float()
        y = (values[ids] @ x[..., None])[..., 0] + (0 if bias is None else bias[ids])
        if adapter and low_rank is not None:
            own, first = low_rank.narrow(1, first, adapter.b.shape[-1]), first + adapter.b.shape[-1]
            y += (adapter.b[ids].float() @ own[..., None])[..., 0] * adapter.scaling
        results.append(y)
    y = torch.cat(results, 1)
    if routing:
        y = y if routing.weights is None else y * routing.weights.view(-1, 1)
        y = y.masked_fill(routing.ids.view(-1, 1) >= count, 0).unflatten(0, (-1, routing.per_output)).sum(1)
    y = activation(y) if activation else y
    return (residual.reference(y) if residual else y).to(dtype)
