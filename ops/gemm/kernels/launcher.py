"""Hands a product to one of our GEMM kernels, as csrc/gemm/bindings.h takes it."""

from functools import lru_cache

import torch

from ....op_builder.builder import CUDAOpBuilder
from ...quant import Grouping, GroupSize, scales_shape
from ...runtime import DTYPE_CODES, address, aligned, error_flags, integers, launch
from ..activations import GatedActivation
from .problem import Operands


def multiply(
    builder: type[CUDAOpBuilder], variant: object, operands: Operands, tiling: tuple[int, ...]
) -> torch.Tensor:
    x, weight, group_sizes, bias, dtype, out, gate = operands
    # Transposed, a step's scales are neighbours; a stride between them would hold up shared memory.
    tokens, token_scales = (x, None) if isinstance(x, torch.Tensor) else (x.codes, x.scales.T.contiguous())
    tokens, codes, rows = aligned(tokens), aligned(weight.codes), x.shape[0]
    if out is None or not out.is_contiguous() or out.data_ptr() % 16:
        out = torch.empty(rows, weight.shape[-2] // (2 if gate else 1), dtype=dtype, device=tokens.device)
    tensors = (*map(address, (tokens, token_scales, codes, weight.scales, bias, out)), *integers(group_sizes))
    per_token = 0 if token_scales is None else token_scales.shape[0]
    sizes = sizes_of(weight.shape, weight.group_size, weight.scales.dtype, dtype, rows, gate, per_token)
    launch(builder, "gemm", tokens.device, variant, tensors, sizes, tiling)
    return out


@lru_cache(maxsize=4096)
def sizes_of(
    shape: tuple[int, ...],
    group_size: GroupSize,
    scales_dtype: torch.dtype,
    dtype: torch.dtype,
    rows: int,
    gate: GatedActivation | None,
    scales_per_token: int = 0,
    top_k: int = 0,
) -> tuple[object, ...]:
    groups, n, k = (1, *shape)[-3:]
    layout = _scale_layout(shape, group_size, 4 // scales_dtype.itemsize)
    gate_fields = gate.fields(n) if gate else (0,) * 6
    return (
        DTYPE_CODES[dtype],
        scales_per_token,
        top_k,
        groups,
        rows,
        n,
        k,
        layout,
        gate_fields,
        error_flags().address,
    )


def _scale_layout(shape: tuple[int, ...], group_size: GroupSize, in_word: int) -> tuple[int, ...]:
    """ScaleLayout in csrc/gemm/gemm.h."""
    grouping, (*_, down, across) = Grouping.of(shape, group_size), scales_shape(shape, group_size)
    words = 0 if group_size == "tensor" else across // in_word
    log_rows = (grouping.group_rows - 1).bit_length() if words else 0
    log_columns = (in_word * grouping.group_columns - 1).bit_length()
    return down * words, words, log_rows, log_columns, (in_word - 1) * grouping.group_columns
