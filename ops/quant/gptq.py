"""GPTQ (Frantar et al., 2022) for a stack of matrices at once, in plain PyTorch on any device.

It keeps a matrix's outputs close and not its values: the columns are rounded one by one, and those still to
come make up for the error. They go in order of importance, while the groups stay as they are stored.
"""

import torch

from . import int4, nvfp4
from .api import lies_along_a_row, quantize
from .formats import FloatFormat, Format, Nvfp4Format, get_format
from .grouping import Grouping, GroupSize
from .packing import cut_into_runs, pack
from .reference import encode, row_chunks, scales_of_rows
from .scale_search import best_scales, rounded
from .tensor import QuantizedTensor

BLOCK_COLUMNS = 64  # the errors of earlier blocks reach a block in one GEMM
CHUNK_VALUES, GPU_CHUNK_VALUES = 1 << 23, 1 << 28  # of the matrices in hand; some eight fp32 copies exist


def quantize_with_hessians(
    x: torch.Tensor, hessians: torch.Tensor, format: str, group_size: GroupSize
) -> tuple[QuantizedTensor, torch.Tensor]:
    """Quantizes `x` [matrices, N, K] for a small `error @ hessian @ error.T`.

    `hessians` is fp32 [matrices, K, K]. Also returns which of them were positive definite; the other matrices
    are as `quantize` gives them.
    """
    spec, plain = get_format(format), quantize(x, format, group_size)
    _, n, k = x.shape
    solved = torch.empty(len(x), dtype=torch.bool, device=x.device)
    step = max((GPU_CHUNK_VALUES if x.is_cuda else CHUNK_VALUES) // (max(n, k) * k), 1)
    for chunk in (slice(start, start + step) for start in range(0, len(x), step)):
        weight, codes = x[chunk], plain.codes[chunk]
        order, factor, pivots, solved[chunk] = _factorize(hessians[chunk])
        keep = solved[chunk, None, None]
        scales = plain.scales if group_size == "tensor" else plain.scales[chunk]
        if lies_along_a_row(group_size):
            scales.copy_(_search(weight, scales, pivots, spec, group_size).where(keep, scales))
        steps, zeros, group_columns = _steps_and_zeros(scales, spec, weight.shape, group_size)
        rounded_columns = _round_with_feedback(weight, factor, order, steps, zeros, group_columns, spec)
        codes.copy_(_packed(rounded_columns, spec).where(keep, codes))
    return plain, solved


def _factorize(hessians: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Sorts the columns, least important first, and writes the Hessians as L D L^T.

    Returns the order, L^T, D by stored column, and which matrices have such factors. A column's entry of D
    is what its rounding error costs after the others have made up for it.
    """
    order = hessians.diagonal(dim1=1, dim2=2).argsort(stable=True)
    ordered = hessians.gather(1, order[:, :, None].expand_as(hessians)).gather(
        2, order[:, None].expand_as(hessians)
    )
    factor, failed = torch.linalg.cholesky_ex(ordered, upper=True)
    solved = (failed == 0) & factor.sum((1, 2)).isfinite()
    factor = factor.where(solved[:, None, None], torch.eye(order.shape[1], device=order.device))
    roots = factor.diagonal(dim1=1, dim2=2)
    pivots = (roots / roots.amax(1, keepdim=True)).square().gather(1, order.argsort())
    return order, (factor / roots[..., None]).contiguous(), pivots, solved


def _search(
    weight: torch.Tensor, usual: torch.Tensor, pivots: torch.Tensor, format: Format, group_size: GroupSize
) -> torch.Tensor:
    """The stored scales with the least squared error, each column's weighted by its pivot."""
    n, k = weight.shape[1:]
    length = Grouping.of(weight.shape, group_size).group_columns
    rows, found = weight.flatten(0, 1), usual.flatten(0, 1).clone()
    matrix_of_row = torch.arange(len(rows), device=rows.device) // n
    for chunk in row_chunks(rows):
        groups, importance = (cut_into_runs(t, length) for t in (rows[chunk], pivots[matrix_of_row[chunk]]))
        if isinstance(format, Nvfp4Format):
            unit = nvfp4.split(found[chunk], k)[1]
            best = best_scales(groups, nvfp4.group_scales(found[chunk], k), format, importance, unit)
            found[chunk] = nvfp4.join((best / unit).to(torch.float8_e4m3fn), unit)
        else:
            found[chunk] = best_scales(groups, found[chunk].float(), format, importance)
    return found.view_as(usual)


def _steps_and_zeros(
    stored: torch.Tensor, format: Format, shape: torch.Size, group_size: GroupSize
) -> tuple[torch.Tensor, torch.Tensor | None, int]:
    """The scales and the zero points, as fp32 [matrices, groups in a row, N], and the width of a group."""
    grouping = Grouping.of(shape, group_size)
    scales = scales_of_rows(stored, grouping).unflatten(0, shape[:2])
    scales = nvfp4.group_scales(scales, shape[-1]) if isinstance(format, Nvfp4Format) else scales.float()
    scales = scales.mT.contiguous()
    steps, zeros = (scales, None) if isinstance(format, FloatFormat) else int4.split(scales)
    return steps, zeros, grouping.group_columns


def _round_with_feedback(
    weight: torch.Tensor,
    factor: torch.Tensor,
    order: torch.Tensor,
    steps: torch.Tensor,
    zeros: torch.Tensor | None,
    group_columns: int,
    format: Format,
) -> torch.Tensor:
    """The value of each code, [matrices, N, K]. This is GPTQ in the form of LDLQ, which needs no inverse."""
    matrices = torch.arange(len(weight), device=weight.device)[:, None]
    errors = weight.mT[matrices, order].float().contiguous()  # a column's values, until it has been rounded
    result = torch.empty_like(errors)
    for start in reversed(range(0, order.shape[1], BLOCK_COLUMNS)):
        end = min(start + BLOCK_COLUMNS, order.shape[1])
        block, later, columns = errors[:, start:end], errors[:, end:], order[:, start:end]
        targets = torch.baddbmm(block, factor[:, start:end, end:], later)
        step = steps[matrices, columns // group_columns]
        zero = None if zeros is None else zeros[matrices, columns // group_columns]
        for i in reversed(range(end - start)):
            feedback = factor[:, start + i, None, start + i + 1 : end] @ block[:, i + 1 :]
            scaled = feedback[:, 0].add_(targets[:, i]).div_(step[:, i])
            targets[:, i] = rounded(scaled, format, None if zero is None else zero[:, i])
            block[:, i].addcmul_(targets[:, i], step[:, i], value=-1)
        result[matrices, columns] = targets if zero is None else targets + zero
    return result.mT


def _packed(values: torch.Tensor, format: Format) -> torch.Tensor:
    rows = values.flatten(0, 1)
    chunks = (rows[chunk] for chunk in row_chunks(rows))
    parts = (encode(chunk, format, None) if isinstance(format, FloatFormat) else chunk for chunk in chunks)
    return torch.cat([pack(codes, format) for codes in parts]).view(*values.shape[:2], -1)
