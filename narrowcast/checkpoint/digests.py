"""The digest of each tensor, which a shard that we write holds in its metadata."""

import json
from collections.abc import Mapping

import torch
import xxhash

KEY, Hasher = "xxh3_64", xxhash.xxh3_64


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """A view of a contiguous tensor in host memory."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def as_metadata(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    return {KEY: json.dumps({key: Hasher(bytes_of(tensor)).hexdigest() for key, tensor in tensors.items()})}


def from_metadata(metadata: Mapping[str, str] | None) -> dict[str, str]:
    return dict(json.loads((metadata or {}).get(KEY, "{}")))
