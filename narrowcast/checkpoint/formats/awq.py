"""Reads AWQ's GEMM layout as INT4."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from ...ops.quant import GroupSize, get_format, int4, pack, scales_shape
from ..reader import Checkpoint
from . import nibbles
from .base import CHUNK_ROWS, CodesAndScales, Finder, StoredWeight, Unsupported

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs is


def finder(quantization: Mapping[str, Any]) -> Finder:
    layout = str(quantization.get("version") or quantization.get("format") or "gemm").lower()
    if layout != "gemm":
        raise Unsupported(f"AWQ's {layout!r} layout, and only GEMM is read")
    nibbles.check_bits("AWQ", quantization.get("bits", 4))
    if not quantization.get("zero_point", True):
        raise Unsupported("AWQ without zero points, for which GEMM has no layout")
    return partial(find_weights, [nibbles.group_size_of(quantization.get("group_size", 128))])


def find_weights(sizes: list[GroupSize], checkpoint: Checkpoint) -> Iterator[tuple[str, StoredWeight]]:
    for key in checkpoint.headers:
        if key.endswith(".scales") and key.removesuffix("scales") + "qweight" not in checkpoint.headers:
            raise Unsupported(f"AWQ's scales on an activation ({key}), which our layers do not apply")
    for path in (key.removesuffix("qweight") for key in checkpoint.headers if key.endswith(".qweight")):
        codes, zeros, scales = keys = (path + "qweight", path + "qzeros", path + "scales")
        inputs, words = checkpoint.matrix_shape(codes, ["I32"])
        shape = torch.Size((words * len(AWQ_NIBBLES), inputs))
        # Never compact, since the state dicts that were saved from such models have words.
        scheme = nibbles.int4_scheme(shape, checkpoint.matrix_shape(scales, nibbles.HALF_FLOATS)[0], sizes)
        groups = scales_shape(shape, scheme.group_size)[-1]
        checkpoint.expect(zeros, ["I32"], (groups, words), beside=codes)
        checkpoint.expect(scales, nibbles.HALF_FLOATS, (groups, shape[0]), beside=codes)
        yield path + "weight", StoredWeight(keys, scheme, shape, partial(_read, checkpoint, *keys))


def _read(checkpoint: Checkpoint, *keys: str) -> CodesAndScales:
    def by_output(words: torch.Tensor) -> torch.Tensor:
        shifts = 4 * torch.tensor(AWQ_NIBBLES, dtype=torch.int32)
        return (words.T.contiguous()[:, None] >> shifts[:, None] & 0xF).flatten(0, 1)

    codes, zeros, scales = map(checkpoint.as_stored, keys)
    chunks = codes.split(CHUNK_ROWS // len(AWQ_NIBBLES), dim=1)
    packed = torch.cat([pack(by_output(chunk), get_format("int4")) for chunk in chunks])
    return packed, int4.join(scales.T.contiguous(), by_output(zeros))
