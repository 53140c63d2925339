"""Stacks and transposes the quantized weights of experts, without changing a value."""

from functools import partial
from typing import Any

import torch

from ..integrations.transformers.conversions import only_stacks
from ..ops.quant import BLOCK, Grouping, GroupSize, scales_of_rows
from .formats.base import CodesAndScales, StoredWeight
from .reader import USE_ORIGINAL


def transpose_experts(where: str, packed: StoredWeight) -> StoredWeight:
    """Transposes FP8 experts that are stored as [experts, in, out]."""
    if len(packed.shape) != 3 or packed.scheme.group_size not in (BLOCK, "tensor"):
        raise ValueError(f"{where} is transposed, and its scales run along its outputs; {USE_ORIGINAL}")

    def read() -> CodesAndScales:
        codes, scales = packed.codes_and_scales()
        return codes.mT.contiguous(), scales.mT.contiguous()

    experts, inputs, outputs = packed.shape
    return packed._replace(shape=torch.Size((experts, outputs, inputs)), codes_and_scales=read)


def stack_experts(where: str, converter: Any, projections: list[list[StoredWeight]]) -> StoredWeight:
    """Stacks the experts' matrices into one weight.

    `projections` has each expert's matrix of the gate and of the up projection, or of one alone.
    """
    parts = [part for projection in projections for part in projection]
    if not only_stacks(converter):
        raise ValueError(f"transformers rearranges {where} in a way that codes cannot follow; {USE_ORIGINAL}")
    if len({len(projection) for projection in projections}) > 1 or len({part.shape for part in parts}) > 1:
        raise ValueError(f"the parts of {where} differ in number or shape; a tensor is missing or damaged")
    if len(schemes := {part.scheme for part in parts}) > 1:
        listed = " and ".join(sorted(map(str, schemes)))
        raise ValueError(f"{where} is one tensor here, but its parts are {listed}; {USE_ORIGINAL}")

    scheme, (rows, columns) = parts[0].scheme, parts[0].shape
    group_size = scheme.group_size
    # Where a scale's group would straddle two parts, each row gets a copy of its scales.
    if group_size == "tensor":
        group_size = "row"
    elif group_size == BLOCK and len(projections) > 1 and rows % BLOCK[0]:
        group_size = BLOCK[1]
    return StoredWeight(
        tuple(key for part in parts for key in part.keys),
        scheme.model_copy(update={"group_size": group_size}),
        torch.Size((len(projections[0]), len(projections) * rows, columns)),
        partial(_read, projections, group_size),
    )


def _read(projections: list[list[StoredWeight]], group_size: GroupSize) -> CodesAndScales:
    parts = [part.read() for expert in zip(*projections, strict=True) for part in expert]
    scales = [
        q.scales
        if q.group_size == group_size
        else scales_of_rows(q.scales, Grouping.of(q.shape, q.group_size))
        for q in parts
    ]
    by_expert = (len(projections[0]), -1)
    codes = torch.cat([q.codes for q in parts])
    return codes.unflatten(0, by_expert), torch.cat(scales).unflatten(0, by_expert)
