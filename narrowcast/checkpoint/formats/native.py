"""Our own checkpoints. docs/checkpoints.md defines the format; a change to it needs a new version."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Literal

import pydantic
import torch
from torch import nn

from ...module_inject.config import Scheme
from ...module_inject.layers import CODES, LAYOUT, LAYOUT_VERSION, PERM, SCALES, layout_of, read_tag
from ...ops.quant import get_format
from ..reader import Checkpoint
from .base import CodesAndScales, Finder, StoredWeight, Tensors, Weights

METHOD, FORMAT_VERSION = "narrowcast", 2


class _Group(pydantic.BaseModel):
    """Weights that are stored alike."""

    scheme: Scheme
    shape: list[pydantic.PositiveInt] = pydantic.Field(min_length=2, max_length=3)
    names: list[str]


class _Description(pydantic.BaseModel):
    format_version: Literal[1, 2]  # 2 adds the digests
    layout: Literal[3]
    groups: list[_Group]


class Encoder:
    def __init__(self, model: nn.Module, weights: Weights) -> None:
        self.weights = weights

    def quantization_config(self) -> dict[str, Any]:
        alike = defaultdict(list)
        for name, (scheme, shape) in self.weights.items():
            alike[scheme.model_copy(update={"kernel": "auto"}), shape].append(name)
        groups = [
            {"scheme": _described(scheme), "shape": list(shape), "names": names}
            for (scheme, shape), names in alike.items()
        ]
        versions = {"format_version": FORMAT_VERSION, "layout": LAYOUT_VERSION}
        return {"quant_method": METHOD, **versions, "groups": groups}

    def encode(self, tensors: Tensors) -> Tensors:
        # Another loader would only warn of a weight that is missing, but stops at one of the wrong shape.
        names = self.weights.keys() & {key.removesuffix(CODES) for key in tensors}
        return tensors | {name: torch.empty(0, dtype=torch.uint8) for name in names}


def _described(scheme: Scheme) -> dict[str, Any]:
    return scheme.model_dump(
        exclude={"kernel", *(key for key, is_so in scheme.stored_only.items() if not is_so)}
    )


def finder(quantization: Mapping[str, Any]) -> Finder:
    version = quantization.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint is in format version {version}, but this narrowcast reads up to "
            f"{FORMAT_VERSION}; upgrade narrowcast"
        )
    try:
        return partial(_find, _Description.model_validate(quantization))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(
            "the checkpoint's quantization_config is damaged "
            f"({'.'.join(map(str, first['loc']))}: {first['msg']}); fetch config.json again"
        ) from None


def _find(description: _Description, checkpoint: Checkpoint) -> Iterator[tuple[str, StoredWeight]]:
    if description.format_version > 1:
        checkpoint.require_digests()
    for group in description.groups:
        for name in group.names:
            yield name, _stored(checkpoint, name, group.scheme, torch.Size(group.shape))


def _stored(checkpoint: Checkpoint, name: str, scheme: Scheme, shape: torch.Size) -> StoredWeight:
    format = get_format(scheme.weights)
    (*rows, in_row), dtype = scheme.stored_scales(shape)
    checkpoint.expect(name + CODES, ["U8"], (*shape[:-1], format.row_bytes(shape[-1])))
    checkpoint.expect(name + SCALES, ["I32"], (*rows, in_row * dtype.itemsize // 4))
    checkpoint.expect(name + LAYOUT, ["U8"])
    # Codes of two formats can have the same shape.
    tag = read_tag(checkpoint.as_stored(name + LAYOUT))
    if tag != (layout := layout_of(scheme)):
        raise ValueError(
            f"{name} in {checkpoint.name} is {tag}, but config.json says {layout}; restore config.json"
        )
    keys = [name + CODES, name + SCALES]
    if scheme.act_order:
        keys.append(name + PERM)
        checkpoint.expect(name + PERM, ["I32"], (*shape[:-2], shape[-1]))
    return StoredWeight((*keys, name + LAYOUT, name), scheme, shape, partial(_read, checkpoint, keys, dtype))


def _read(checkpoint: Checkpoint, keys: list[str], scales_dtype: torch.dtype) -> CodesAndScales:
    codes, scales, *perm = map(checkpoint.as_stored, keys)
    return codes, scales.view(scales_dtype), *perm
