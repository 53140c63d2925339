"""Reads GPTQ as INT4."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from ...module_inject.config import Scheme
from ...ops.quant import GroupSize, scales_shape
from ..reader import Checkpoint
from . import nibbles
from .base import CodesAndScales, Finder, StoredWeight, Unsupported

ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}  # the first stores each zero point less one


def finder(quantization: Mapping[str, Any]) -> Finder:
    layout = str(quantization.get("checkpoint_format") or quantization.get("format") or "gptq").lower()
    layout = "marlin" if quantization.get("is_marlin_format") else layout
    if layout not in ZERO_OFFSETS:
        raise Unsupported(f"GPTQ's {layout!r} layout, and only {' and '.join(ZERO_OFFSETS)} are read")
    for key in ("rotation", "adapter"):  # GPTQModel's, which change what a layer computes
        if quantization.get(key):
            raise Unsupported(f"GPTQ's {key}, which our layers do not apply")
    overrides = [keys for name, keys in (quantization.get("dynamic") or {}).items() if name[:2] != "-:"]
    return partial(find_weights, group_sizes("GPTQ", quantization, overrides), ZERO_OFFSETS[layout])


def group_sizes(method: str, defaults: Mapping[str, Any], overrides: list[Any]) -> list[GroupSize]:
    """Those of all the quantized layers, which must have 4 bits. Some layers override the `defaults`."""
    layers = [{"bits": 4, "group_size": 128, **defaults, **(keys or {})} for keys in [None, *overrides]]
    quantized = [layer for layer in layers if layer["bits"] not in (16, 32)] or layers
    for layer in quantized:
        nibbles.check_bits(method, layer["bits"])
    return list(dict.fromkeys(nibbles.group_size_of(layer["group_size"]) for layer in quantized))


def find_weights(
    sizes: list[GroupSize], zero_offset: int, checkpoint: Checkpoint
) -> Iterator[tuple[str, StoredWeight]]:
    for path in (key.removesuffix("qweight") for key in checkpoint.headers if key.endswith(".qweight")):
        codes, zeros, scales, g_idx = keys = tuple(path + k for k in ("qweight", "qzeros", "scales", "g_idx"))
        words, outputs = checkpoint.matrix_shape(codes, ["I32"])
        shape = torch.Size((outputs, words * nibbles.IN_WORD))
        groups = checkpoint.matrix_shape(scales, nibbles.HALF_FLOATS)[0]
        scheme = nibbles.int4_scheme(shape, groups, sizes, checkpoint.type_of(scales))
        groups = scales_shape(shape, scheme.group_size)[-1]
        checkpoint.expect(scales, nibbles.HALF_FLOATS, (groups, outputs), beside=codes)
        checkpoint.expect(zeros, ["I32"], (groups, -(-outputs // nibbles.IN_WORD)), beside=codes)
        perm = nibbles.activation_order(checkpoint, g_idx, scheme, shape[1])
        read = partial(_read, checkpoint, keys[:3], scheme, zero_offset, perm)
        yield (
            path + "weight",
            StoredWeight(keys, scheme.model_copy(update={"act_order": perm is not None}), shape, read),
        )


def _read(
    checkpoint: Checkpoint, keys: tuple[str, ...], scheme: Scheme, zero_offset: int, perm: torch.Tensor | None
) -> CodesAndScales:
    words, zeros, scales = map(checkpoint.as_stored, keys)
    zeros = (nibbles.split(zeros)[:, : words.shape[1]] + zero_offset) & 0xF
    return nibbles.as_int4(
        words.T, nibbles.int4_scales(scheme, scales.T, zeros.T), len(words) * nibbles.IN_WORD, perm
    )
