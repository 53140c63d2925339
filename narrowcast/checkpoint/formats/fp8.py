"""Reads block-scaled FP8, as of DeepSeek-V3 and Qwen3."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from ...module_inject.config import Scheme
from ...ops.quant import BLOCK, GroupSize, scales_shape
from ..reader import FLOATS, Checkpoint
from .base import CodesAndScales, Finder, StoredWeight, Unsupported


def finder(quantization: Mapping[str, Any]) -> Finder:
    if block := quantization.get("weight_block_size"):
        return partial(find_weights, [block_size(block)], "auto")
    return _find_with_unstated_groups


def _find_with_unstated_groups(checkpoint: Checkpoint) -> Iterator[tuple[str, StoredWeight]]:
    """To transformers they are blocks, and older tools meant a scale for each tensor."""
    in_blocks = any(checkpoint.shape_of(scales).numel() > 1 for _, scales in _pairs(checkpoint))
    return find_weights([BLOCK, "tensor"] if in_blocks else ["tensor"], "auto", checkpoint)


def block_size(size: object) -> GroupSize:
    if size not in (BLOCK, list(BLOCK)):
        raise Unsupported(f"blocks of {size}, where ours are {list(BLOCK)}")
    return BLOCK


def _pairs(checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    """The key of each weight's codes, and that of the scales, which multiply them whatever their name."""
    for scales in checkpoint.headers:
        if scales.removesuffix("_scale") + "_packed" in checkpoint.headers:  # 4 bits, in a mix of formats
            continue
        if scales.endswith((".weight_scale", ".weight_scale_inv")):
            yield scales.rpartition("_scale")[0], scales
        elif scales.endswith((".scale", "_scale", "_scale_inv")):  # DeepSeek-V4's, or of stacked experts
            path, _, leaf = scales.rpartition(".")
            key = f"{path}.weight" if leaf == "scale" else scales.rpartition("_scale")[0]
            if key in checkpoint.headers and checkpoint.type_of(key) not in FLOATS:
                yield key, scales


def find_weights(
    group_sizes: list[GroupSize], activations: Any, checkpoint: Checkpoint
) -> Iterator[tuple[str, StoredWeight]]:
    for key, scales in _pairs(checkpoint):
        yield key, stored(checkpoint, key, scales, checkpoint.shape_of(scales), group_sizes, activations)


def stored(
    checkpoint: Checkpoint,
    key: str,
    scales: str,
    given: tuple[int, ...],
    group_sizes: list[GroupSize],
    activations: Any = "auto",
) -> StoredWeight:
    """The weight `key`, in the first of the `group_sizes` that scales of the `given` shape fit."""
    shape = checkpoint.matrix_shape(key, ["F8_E4M3"], stacked=True)
    checkpoint.expect(scales, ["F32", "BF16", "F16", "F8_E8M0"])
    given = torch.Size((*given, *[1] * (len(shape) - len(given))))
    fitting = [size for size in group_sizes if scales_shape(shape, size) == given]
    if not fitting:
        checkpoint.expect(scales, [checkpoint.type_of(scales)], scales_shape(shape, group_sizes[0]))
    scheme = Scheme(weights="fp8", group_size=fitting[0], activations=activations)
    read = partial(_read, checkpoint, key, scales, given)
    return StoredWeight((key, scales), scheme, shape, read, may_be_transposed=True)


def _read(checkpoint: Checkpoint, key: str, scales: str, shape: torch.Size) -> CodesAndScales:
    return checkpoint.as_stored(key).view(torch.uint8), checkpoint.as_stored(scales).float().view(shape)
