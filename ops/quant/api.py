"""Quantize, dequantize and selective dequantize."""

from dataclasses import replace

import torch

from ...op_builder.all_ops import QuantizerBuilder
from .. import runtime
from ..runtime import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_dtype,
    check_tensor,
    integers,
    launch,
    suggestion,
    typed,
)
from . import reference
from .formats import FORMATS, Format, get_format
from .grouping import Grouping, GroupSize, parse_group_size
from .tensor import QuantizedTensor

ROUNDINGS = ("nearest", "stochastic")


def quantize(
    x: torch.Tensor,
    format: str,
    group_size: GroupSize | None = None,
    rounding: str = "nearest",
    seed: int | None = None,
) -> QuantizedTensor:
    """Scales each group so that its largest magnitude is the format's, or its range int4's, and rounds.

    `group_size` is a number of values along the last axis, "row", "tensor" or [128, 128]; the default depends
    on the format. A NaN or an infinity makes its group's scale NaN. Stochastic rounding gives the same codes
    for the same `seed` on any device; without one, it draws a seed from torch's generator.
    """
    check_tensor("x", x, FLOAT_DTYPES)
    spec = get_format(format)
    group_size = spec.default_group_size if group_size is None else parse_group_size(group_size)
    return _quantize(x, spec, group_size, seed=_stochastic_seed(rounding, seed))


def quantize_with_searched_scales(
    x: torch.Tensor, format: str, group_size: GroupSize = "row"
) -> QuantizedTensor:
    """Of 32 scales around each group's usual one, takes that with the least squared error."""
    if not lies_along_a_row(group_size):
        raise ValueError(f'the search needs a group_size of "row" or a number, not {group_size!r}')
    if get_format(format).name == "nvfp4":
        raise ValueError("the search does not take nvfp4, whose scales have only 8 bits; use quantize")
    return _quantize(x, get_format(format), group_size, search=True)


def lies_along_a_row(group_size: GroupSize | None) -> bool:
    return group_size == "row" or isinstance(group_size, int)


def _quantize(
    x: torch.Tensor, format: Format, group_size: GroupSize, search: bool = False, seed: int | None = None
) -> QuantizedTensor:
    format.check_group_size(group_size)
    shape_of_scales, scales_dtype = format.stored_scales(x.shape, group_size)
    shape_of_codes = (*x.shape[:-1], format.row_bytes(x.shape[-1]))
    grouping, in_row = Grouping.of(x.shape, group_size), shape_of_scales[-1]

    if x.numel() == 0:
        codes = x.new_empty(shape_of_codes, dtype=torch.uint8)
        scales = x.new_ones(shape_of_scales, dtype=scales_dtype)
    elif x.is_cuda and format.name != "nvfp4":  # only weights take it, once, so PyTorch is fast enough
        x = x.contiguous()
        codes = x.new_empty(shape_of_codes, dtype=torch.uint8)
        scales = x.new_empty(shape_of_scales, dtype=scales_dtype)
        tensors = (*typed(x), codes.data_ptr(), *typed(scales))
        rule = (format.rounds_scales(in_row), format.amax_limit(in_row, x.dtype))
        method = (search, format.search_range, seed is not None, seed or 0)
        launch(QuantizerBuilder, "quantize", x.device, format.name, grouping, *tensors, *rule, *method)
    else:
        if format.name == "nvfp4" and x.ndim > 2:  # each matrix has its own global scale
            grouping = grouping._replace(matrix_rows=x.shape[-2])
        codes, scales = reference.quantize(
            x.detach().reshape(-1, x.shape[-1]), format, grouping, search, seed
        )
        codes, scales = codes.view(shape_of_codes), scales.view(shape_of_scales)
    return QuantizedTensor(codes, scales, format.name, x.shape, group_size)


def dequantize(q: QuantizedTensor, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """code x scale, or (code - zero) x scale for int4, in fp32, rounded to `dtype`."""
    check_quantized("q", q)
    check_dtype("dtype", dtype, FLOAT_DTYPES)
    return _dequantize(q, None, q.codes.new_empty(q.shape, dtype=dtype))


def selective_dequantize(
    q: QuantizedTensor, indexes: torch.Tensor, dtype: torch.dtype = torch.bfloat16
) -> torch.Tensor:
    """`dequantize(q)[indexes]`, reading only those slices. Indexes may repeat, in any order."""
    check_quantized("q", q)
    check_dtype("dtype", dtype, FLOAT_DTYPES)
    indexes = torch.as_tensor(indexes, device=q.device)
    indexes = indexes if indexes.numel() else indexes.long()  # an empty list becomes float
    check_dtype("indexes", indexes.dtype, INDEX_DTYPES)
    if len(q.shape) < 2:
        raise ValueError(
            f"q has shape {list(q.shape)}, but selecting slices needs two or more axes; use dequantize"
        )
    if not (q.codes.is_cuda and q.shape[0]) and ((indexes < -q.shape[0]) | (indexes >= q.shape[0])).any():
        raise runtime.DeviceError.INDEX_OUT_OF_RANGE.error()
    return _dequantize(
        q, indexes.contiguous().view(-1), q.codes.new_empty(indexes.shape + q.shape[1:], dtype=dtype)
    )


def check_quantized(name: str, q: QuantizedTensor) -> None:
    if not isinstance(q, QuantizedTensor):
        raise TypeError(
            f"{name} is a {type(q).__name__}, but must be a QuantizedTensor; make one with quantize"
        )
    # Kernels trust these sizes. They differ while ZeRO-3 holds a layer's weight in shards, for one.
    if q.codes.numel() != q.shape[:-1].numel() * FORMATS[q.format].row_bytes(q.shape[-1]):
        raise ValueError(
            f"{name} has shape {list(q.shape)}, but its codes have shape {list(q.codes.shape)}; "
            "under ZeRO-3, gather the layer's parameters first"
        )


def _stochastic_seed(rounding: str, seed: int | None) -> int | None:
    if rounding not in ROUNDINGS:
        raise ValueError(f"there is no rounding {rounding!r}; {suggestion(rounding, ROUNDINGS)}")
    if rounding == "nearest":
        return None
    return int(torch.randint(2**63 - 1, (), device="cpu")) if seed is None else int(seed) % 2**64


def _dequantize(q: QuantizedTensor, indexes: torch.Tensor | None, out: torch.Tensor) -> torch.Tensor:
    if out.numel() == 0:
        return out
    if q.perm is not None:
        perm = q.perm if indexes is None or q.perm.ndim == 1 else q.perm[indexes % q.shape[0]]
        stored = _dequantize(replace(q, perm=None), indexes, torch.empty_like(out))
        rows = (perm.shape[:-1].numel(), -1, q.shape[-1])
        out.view(rows).scatter_(2, perm.view(rows).long().expand_as(out.view(rows)), stored.view(rows))
        return out
    grouping = Grouping.of(q.shape, q.group_size)
    if out.is_cuda:
        words = q.scales.view(torch.float32) if q.format == "nvfp4" else q.scales
        tensors = (q.codes.data_ptr(), *typed(words), words.shape[-1], *typed(out))
        count, slices = (1, 1) if indexes is None else (len(indexes), q.shape[0])
        selection = (*integers(indexes), count, slices, runtime.error_flags().address)
        launch(QuantizerBuilder, "dequantize", out.device, q.format, grouping, *tensors, *selection)
        return out

    codes, scales = q.codes, reference.scales_of_rows(q.scales, grouping).view(*q.shape[:-1], -1)
    if indexes is not None:
        codes, scales = (tensor.index_select(0, indexes % q.shape[0]) for tensor in (codes, scales))
    codes, scales, values = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (codes, scales, out))
    reference.dequantize(codes, scales, FORMATS[q.format], grouping, values)
    return out
