"""Reads compressed-tensors' FP8, INT4 and NVFP4. A weight's own tensors say which it is."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from ...module_inject.planning.rules import Rules
from ...ops.quant import GroupSize, ceil_div, int4, nvfp4, scales_shape
from ..reader import USE_ORIGINAL, Checkpoint
from . import fp8, nibbles
from .base import CodesAndScales, Finder, StoredWeight, Unsupported

METHOD = "compressed-tensors"


def finder(quantization: Mapping[str, Any]) -> Finder:
    if quantization.get("transform_config"):
        raise Unsupported("transforms, which our layers do not apply")
    if (quantization.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise Unsupported("sparse storage, which our layers do not have")
    groups = list((quantization.get("config_groups") or {}).values())
    if not all(isinstance(group, Mapping) and group.get("weights") for group in groups):
        raise Unsupported("a group that does not describe its weights")
    by_kind = defaultdict(list)
    for group in groups:
        if (inputs := group.get("input_activations")) and inputs.get("type", "int") == "int":
            raise Unsupported(f"INT{inputs.get('num_bits', 8)} activations, which our layers do not have")
        if "marlin" in (layout := str(group.get("format") or quantization.get("format"))):
            raise Unsupported(f"the layout {layout!r}, which is a kernel's own")
        by_kind[_kind(group["weights"])].append(group)
    sizes = {kind: [_group_size(group["weights"]) for group in by_kind[kind]] for kind in ("float8", "int4")}
    activations = (
        "auto" if all(group.get("input_activations") for group in by_kind["float8"]) else "unquantized"
    )
    return partial(_find, sizes, activations, _Symmetries(by_kind["int4"]))


class _Symmetries:
    """Which INT4 layers have zero points. Without them, an asymmetric one would pass for symmetric."""

    def __init__(self, groups: list[Mapping[str, Any]]) -> None:
        self._groups = [
            (Rules(group.get("targets") or ()), group["weights"].get("symmetric", True)) for group in groups
        ]

    def has_zeros(self, name: str, is_stored: bool) -> bool:
        if len(kinds := {symmetric for _, symmetric in self._groups}) == 1:
            return not kinds.pop()
        # A group may also target a class, and is then for the layers that no other names.
        named = [symmetric for rules, symmetric in self._groups if any(rules.matches(name))]
        others = [symmetric for rules, symmetric in self._groups if any(rules.matches("Linear"))]
        return is_stored or not any(named or others or [True])


def _kind(weights: Mapping[str, Any]) -> str:
    kind = f"{weights.get('type')}{weights.get('num_bits')}"
    if kind not in ("float8", "int4", "float4"):
        raise Unsupported(f"{kind} weights, and of compressed-tensors only FP8, INT4 and NVFP4 are read")
    if kind == "float4" and (size := weights.get("group_size")) != nvfp4.GROUP_SIZE:
        raise Unsupported(
            f"FP4 in groups of {size} (MXFP4 has 32), and of compressed-tensors only NVFP4 is read"
        )
    if kind == "int4":
        if weights.get("strategy") not in ("channel", "group"):
            raise Unsupported(f"INT4 by {weights.get('strategy')}, and only by channel or group is read")
    elif not weights.get("symmetric", True):
        raise Unsupported("zero points, which our floating-point formats do not have")
    elif weights.get("actorder") in ("group", "dynamic", True):
        raise Unsupported("floating-point weights in activation order, which only our INT4 has")
    return kind


def _group_size(weights: Mapping[str, Any]) -> GroupSize:
    if (strategy := weights.get("strategy")) == "block":
        return fp8.block_size(weights.get("block_structure"))
    if strategy not in ("tensor", "channel", "group"):
        raise Unsupported(f"the strategy {strategy!r}, which we have no scales for")
    if strategy == "group":
        return nibbles.group_size_of(weights.get("group_size"))
    return "row" if strategy == "channel" else "tensor"


def _find(
    sizes: dict[str, list[GroupSize]], activations: str, symmetries: _Symmetries, checkpoint: Checkpoint
) -> Iterator[tuple[str, StoredWeight]]:
    for name in (key.removesuffix("_packed") for key in checkpoint.headers if key.endswith("_packed")):
        checkpoint.expect(name + "_packed", ["U8", "I32"] if sizes["int4"] else ["U8"])
        is_int4 = checkpoint.type_of(name + "_packed") == "I32"
        yield (
            name,
            _int4(checkpoint, name, sizes["int4"], symmetries) if is_int4 else _nvfp4(checkpoint, name),
        )
    if sizes["float8"]:
        yield from fp8.find_weights(sizes["float8"], activations, checkpoint)


def _nvfp4(checkpoint: Checkpoint, name: str) -> StoredWeight:
    codes, scales, global_scale = keys = (name + "_packed", name + "_scale", name + "_global_scale")
    *rows, pairs = checkpoint.matrix_shape(codes, ["U8"], stacked=True)
    shape = torch.Size((*rows, 2 * pairs))
    checkpoint.expect(scales, ["F8_E4M3"], scales_shape(shape, nvfp4.GROUP_SIZE), beside=codes)
    nibbles.expect_global_scale(checkpoint, global_scale, rows[:-1])
    return StoredWeight(
        keys, nibbles.NVFP4, shape, partial(nibbles.read_nvfp4, checkpoint, *keys, divides=True)
    )


def _int4(checkpoint: Checkpoint, name: str, sizes: list[GroupSize], symmetries: _Symmetries) -> StoredWeight:
    suffixes = ("_packed", "_scale", "_zero_point", "_shape", "_g_idx")
    codes, scales, zeros, stated, g_idx = keys = tuple(name + suffix for suffix in suffixes)
    *experts, outputs, words = checkpoint.matrix_shape(codes, ["I32"], stacked=True)
    inputs = words * nibbles.IN_WORD
    if stated in checkpoint.headers:  # the last word may not be full
        checkpoint.expect(stated, ["I32", "I64"], [len(experts) + 2])
        *rows, inputs = checkpoint.as_stored(stated).tolist()
        checkpoint.expect(codes, ["I32"], (*rows, ceil_div(inputs, nibbles.IN_WORD)), beside=stated)
    shape, floats = torch.Size((*experts, outputs, inputs)), [*nibbles.HALF_FLOATS, "F32"]
    groups = checkpoint.matrix_shape(scales, floats, stacked=True)[-1]
    has_zeros = symmetries.has_zeros(name, zeros in checkpoint.headers)
    scheme = nibbles.int4_scheme(shape, groups, sizes, checkpoint.type_of(scales), has_zeros)
    groups = scales_shape(shape, scheme.group_size)[-1]
    checkpoint.expect(scales, floats, (*experts, outputs, groups), beside=codes)
    if has_zeros:
        checkpoint.expect(
            zeros, ["I32"], (*experts, ceil_div(outputs, nibbles.IN_WORD), groups), beside=codes
        )
    perm = nibbles.activation_order(checkpoint, g_idx, scheme, inputs)

    def read() -> CodesAndScales:
        steps = checkpoint.as_stored(scales)
        if (steps.float().view(torch.int32) & int4.TOP_CODE).any():
            raise ValueError(
                f"{scales} in {checkpoint.name} needs all of fp32, which leaves our int4 no room for the "
                f"zero point; {USE_ORIGINAL}"
            )
        points = torch.full_like(steps, int4.SYMMETRIC_ZERO)
        if has_zeros:
            points = nibbles.split(checkpoint.as_stored(zeros).mT).mT[..., :outputs, :]
        return nibbles.as_int4(
            checkpoint.as_stored(codes), nibbles.int4_scales(scheme, steps, points), inputs, perm
        )

    return StoredWeight(keys, scheme.model_copy(update={"act_order": perm is not None}), shape, read)
