"""Reads AutoRound's own format, whose tensors are GPTQ's or AWQ's."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from . import awq, gptq
from .base import Finder, Unsupported

# By `packing_format`. That of GPTQ says what was taken from each zero point.
ZERO_OFFSETS = {
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), 1),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), 0),
}
AWQ_PACKINGS = ("auto_round:auto_awq", "auto_round:awq")


def finder(quantization: Mapping[str, Any]) -> Finder:
    overrides = list((quantization.get("extra_config") or {}).values())
    for layer in (quantization, *overrides):
        if layer.get("bits", 4) < 16 and not str(kind := layer.get("data_type", "int")).startswith("int"):
            raise Unsupported(f"AutoRound's {kind} weights, and only its integers are read")
        if (bits := layer.get("act_bits") or 16) < 16:
            raise Unsupported(f"INT{bits} activations, which our layers do not have")
    if quantization.get("rotation_config") or quantization.get("hadamard_config"):
        raise Unsupported("rotations, which our layers do not apply")
    sizes = gptq.group_sizes("AutoRound", quantization, overrides)
    packing = quantization.get("packing_format") or quantization.get("backend") or "auto"
    if packing in AWQ_PACKINGS:
        return partial(awq.find_weights, sizes)
    if packing not in ZERO_OFFSETS:
        raise Unsupported(f"AutoRound's {packing!r} layout, and only those of GPTQ and AWQ are read")
    return partial(gptq.find_weights, sizes, ZERO_OFFSETS[packing])
