"""Stacks and transposes the quantized weights of experts, without changing a value."""

from functools import partial
from typing import Any

import torch

from ..module_inject.config import Scheme
from ..ops.quant import BLOCK, Grouping, QuantizedTensor, int4, scales_of_rows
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


def stack_experts(where: str, projections: list[list[StoredWeight]]) -> StoredWeight:
    """Stacks the experts' matrices into one weight.

    `projections` has each expert's matrix of the gate and of the up projection, or of one alone.
    """
    parts = [part for projection in projections for part in projection]
    if len({len(projection) for projection in projections}) > 1:
        raise ValueError(f"the parts of {where} differ in number; a tensor is missing")
    if len(shapes := {part.shape: part.keys[0] for part in parts}) > 1:
        listed = " and ".join(f"{key} makes {list(shape)}" for shape, key in shapes.items())
        raise ValueError(f"the parts of {where} differ in shape: {listed}; one is damaged")
    shared: dict[str, Any] = {"act_order": any(part.scheme.act_order for part in parts)}
    if len({(part.scheme.compact, part.scheme.symmetric) for part in parts}) > 1:  # words can hold them all
        shared |= {"compact": None, "symmetric": False}
    if len(schemes := {part.scheme.model_copy(update=shared) for part in parts}) > 1:
        listed = " and ".join(sorted(map(str, schemes)))
        raise ValueError(f"{where} is one tensor here, but its parts are {listed}; {USE_ORIGINAL}")

    scheme, (rows, columns) = schemes.pop(), parts[0].shape
    group_size = scheme.group_size
    # Where a scale's group would straddle two parts, each row gets a copy of its scales.
    if group_size == "tensor":
        group_size = "row"
    elif group_size == BLOCK and len(projections) > 1 and rows % BLOCK[0]:
        group_size = BLOCK[1]
    scheme = scheme.model_copy(update={"group_size": group_size})
    return StoredWeight(
        tuple(key for part in parts for key in part.keys),
        scheme,
        torch.Size((len(projections[0]), len(projections) * rows, columns)),
        partial(_read, projections, scheme),
    )


def _scales_in(scheme: Scheme, q: QuantizedTensor) -> torch.Tensor:
    if q.format == "int4" and not scheme.compact:
        return int4.as_words(q.scales, q.groups_in_row)
    if q.group_size != scheme.group_size:
        return scales_of_rows(q.scales, Grouping.of(q.shape, q.group_size))
    return q.scales


def _read(projections: list[list[StoredWeight]], scheme: Scheme) -> CodesAndScales:
    parts = [part.read() for expert in zip(*projections, strict=True) for part in expert]
    scales = [_scales_in(scheme, q) for q in parts]
    by_expert = (len(projections[0]), -1)
    codes = torch.cat([q.codes for q in parts])
    stacked = codes.unflatten(0, by_expert), torch.cat(scales).unflatten(0, by_expert)
    if not scheme.act_order:
        return stacked
    in_order = torch.arange(parts[0].shape[1], dtype=torch.int32, device="cpu")
    perms = torch.stack([in_order if q.perm is None else q.perm for q in parts]).unflatten(0, by_expert)
    for expert, own in enumerate(perms):  # they have the same inputs, so GPTQ sorts them alike
        if not own[0].equal(own[-1]):
            gate, up = (projection[expert].keys[0] for projection in projections)
            raise ValueError(
                f"{gate} and {up} are one tensor here, but differ in activation order; {USE_ORIGINAL}"
            )
    return *stacked, perms[:, 0].contiguous()
