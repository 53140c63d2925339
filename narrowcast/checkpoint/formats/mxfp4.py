"""Reads MXFP4, as of GPT-OSS, as FP4."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from ...module_inject.config import Scheme
from ...ops.quant import get_format
from ..reader import Checkpoint
from . import nibbles
from .base import CodesAndScales, Finder, StoredWeight

MX_GROUP = 32


def finder(quantization: Mapping[str, Any]) -> Finder:
    return _find


def _find(checkpoint: Checkpoint) -> Iterator[tuple[str, StoredWeight]]:
    scheme = Scheme(weights="fp4", group_size=MX_GROUP)
    for name in (key.removesuffix("_blocks") for key in checkpoint.headers if key.endswith("_blocks")):
        blocks, scales = keys = (name + "_blocks", name + "_scales")
        *rows, groups, _ = checkpoint.shape_of(blocks)
        checkpoint.expect(blocks, ["U8"], (*rows, groups, MX_GROUP // 2))
        checkpoint.expect(scales, ["U8"], (*rows, groups))
        shape = torch.Size((*rows, groups * MX_GROUP))
        yield name, StoredWeight(keys, scheme, shape, partial(_read, checkpoint, *keys))


def _read(checkpoint: Checkpoint, *keys: str) -> CodesAndScales:
    blocks, exponents = map(checkpoint.as_stored, keys)
    scales = exponents.view(torch.float8_e8m0fnu).float()
    return nibbles.repack(blocks.flatten(-2)), scales.to(get_format("fp4").scales_dtype(scales.shape[-1]))
