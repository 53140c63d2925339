"""Hands a product to one of our GEMM kernels."""

from functools import lru_cache

import torch

from ..op_builder.builder import CUDAOpBuilder
from .faults import flags
from .gates import Gate
from .grouping import Grouping, GroupSize, scales_shape
from .launch import DTYPE_CODES, address, aligned, integers, launch
from .problem import Operands


def multiply(
    builder: type[CUDAOpBuilder], variant: object, operands: Operands, tiling: tuple[int, ...]
) -> torch.Tensor:
    x, weight, group_sizes, bias, dtype, out, gate, slot_ids = operands
    tokens, token_scales = (x, None) if isinstance(x, torch.Tensor) else (x.codes, x.scales)
    tokens, codes, (features, depth) = aligned(tokens), aligned(weight.codes), weight.shape[-2:]
    rows = operands.rows
    if out is None or not out.is_contiguous() or out.data_ptr() % 16:
        out = torch.empty(rows, operands.outputs, dtype=dtype, device=tokens.device)
    routing, top_k = (group_sizes, 0) if slot_ids is None else (slot_ids, rows // tokens.shape[0])
    # As in csrc/common/gemm_from_python.h.
    fields = (
        *(tokens.data_ptr(), address(token_scales), 0 if token_scales is None else token_scales.shape[1]),
        *(codes.data_ptr(), weight.scales.data_ptr(), address(bias), out.data_ptr(), DTYPE_CODES[dtype]),
        *(*integers(routing), top_k, operands.groups, rows, features, depth),
        _scale_layout(weight.shape, weight.group_size, weight.scales.itemsize),
        *(_gate_fields(gate, features), flags().address),
    )
    launch(builder, "multiply", tokens.device, variant, fields, tiling)
    return out


@lru_cache(maxsize=4096)
def _scale_layout(shape: torch.Size, group_size: GroupSize, scale_bytes: int) -> tuple[int, ...]:
    """ScaleLayout in csrc/common/gemm.h."""
    grouping, (*_, down, across) = Grouping.of(shape, group_size), scales_shape(shape, group_size)
    in_word = 4 // scale_bytes
    words = 0 if group_size == "tensor" else across // in_word
    log_rows = (grouping.group_rows - 1).bit_length() if words else 0
    log_columns = (in_word * grouping.group_columns - 1).bit_length()
    return down * words, words, log_rows, log_columns, (in_word - 1) * grouping.group_columns


@lru_cache(maxsize=4096)
def _gate_fields(gate: Gate | None, features: int) -> tuple[float, ...]:
    return (0,) * 6 if gate is None else gate.fields(features)
