"""Finds a checkpoint's safetensors files, and reads and verifies them a tensor at a time."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import (
    CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
)

from ..integrations.transformers.hub import Repository
from . import digests

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
DTYPES = FLOATS | {
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64, "BOOL": torch.bool},
    **{"U8": torch.uint8, "U16": torch.uint16, "U32": torch.uint32, "U64": torch.uint64},
}
WEIGHTS_KEY = "transformers_weights"  # in config.json, it names the weights' file in place of the usual ones
CHUNK_BYTES = 2**18  # hashed while it is still in the CPU's cache, which is three times as fast
MAX_HEADER_BYTES = 10**8  # safetensors' own limit
USE_ORIGINAL = "use the model's unquantized checkpoint"
RESTORE = "fetch or save the checkpoint again"
NO_GGUF = f"which is not read; {USE_ORIGINAL}"
NO_PICKLES = "pickled checkpoints are not read, so convert it to safetensors"


class Header(NamedTuple):
    """What a shard says of one tensor."""

    path: str
    identity: tuple[int, int]  # tells whether the shard has been replaced since this was read
    type: str
    shape: torch.Size
    offset: int
    digest: str | None


class Checkpoint:
    """A checkpoint's safetensors files.

    Opening it reads the headers alone. It keeps no file open, so there may be any number.
    """

    def __init__(self, repository: Repository, paths: Iterable[str] = ()) -> None:
        """`paths` are its files, if transformers has found them already."""
        self.repository, self.name = repository, repository.name
        self.headers: dict[str, Header] = {}  # by tensor
        for path in paths or [self._find_weights()]:
            if path.endswith(".json"):
                self._add_shards(path)
            else:
                self._add_shard(path)

    def type_of(self, key: str) -> str:
        return self.headers[key].type

    def shape_of(self, key: str) -> torch.Size:
        return self.headers[key].shape

    def require_digests(self) -> None:
        for key, header in self.headers.items():
            if header.digest is None:
                raise ValueError(
                    f"{header.path} has no digest for {key}, so it was damaged or edited; {RESTORE}"
                )

    def matrix_shape(self, key: str, types: Iterable[str], stacked: bool = False) -> torch.Size:
        """The shape of a tensor that must be a matrix, or if `stacked` may be several."""
        self.expect(key, types)
        if not 2 <= len(shape := self.shape_of(key)) <= 2 + stacked or not all(shape):
            raise ValueError(f"{key} in {self.name} has the shape {list(shape)}, and is no matrix; {RESTORE}")
        return shape

    def expect(
        self, key: str, types: Iterable[str], shape: Iterable[int] | None = None, beside: str | None = None
    ) -> None:
        """`beside` is the tensor from which `shape` follows, and which may be the damaged one."""
        if key not in self.headers:
            raise ValueError(f"{self.name} lacks {key}; it is incomplete, or config.json is another model's")
        if self.type_of(key) not in types:
            raise ValueError(
                f"{key} in {self.name} is {self.type_of(key)}, but only {' or '.join(types)} can be read "
                f"there; {USE_ORIGINAL}"
            )
        if shape is not None and list(self.shape_of(key)) != list(shape):
            raise ValueError(
                f"{key} in {self.name} has the shape {list(self.shape_of(key))}, not {list(shape)}; "
                f"it{f' or {beside}' if beside else ''} is damaged, or config.json is another model's"
            )

    def as_stored(self, key: str) -> torch.Tensor:
        self.expect(key, DTYPES)
        path, identity, type, shape, offset, digest = self.headers[key]
        tensor, hasher = torch.empty(shape, dtype=DTYPES[type], device="cpu"), digests.Hasher()
        data = digests.bytes_of(tensor)
        with open(path, "rb") as file:
            file.seek(offset)
            for start in range(0, len(data), CHUNK_BYTES):
                file.readinto(chunk := data[start : start + CHUNK_BYTES])
                if digest is not None:
                    hasher.update(chunk)
            if _identity(file) != identity:
                raise OSError(f"{path} changed while it was being read; load the checkpoint again")
        if digest not in (None, hasher.hexdigest()):
            raise ValueError(f"{key} in {path} is damaged: it does not match its digest; {RESTORE}")
        return tensor

    def first_float_dtype(self) -> torch.dtype | None:
        return next((FLOATS[kind] for kind in map(self.type_of, self.headers) if kind in FLOATS), None)

    def read(self, key: str, dtype: torch.dtype, meta: bool = False) -> torch.Tensor:
        if meta:
            return torch.empty(self.shape_of(key), dtype=dtype, device="meta")
        tensor = self.as_stored(key).to(dtype)
        if tensor.is_floating_point() and tensor.numel() and tensor.max().isnan():
            raise ValueError(f"{key} in {self.name} holds a NaN; repair the checkpoint")
        return tensor

    def _find_weights(self) -> str:
        find = self.repository.find
        config = find(CONFIG_NAME)
        named = config and json.loads(Path(config).read_bytes()).get(WEIGHTS_KEY)
        names = [named] if named else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]
        if path := next(filter(None, map(find, names)), None):
            return path
        check_not_gguf(self.repository)
        advice = NO_PICKLES if any(map(find, (WEIGHTS_NAME, WEIGHTS_INDEX_NAME))) else "fetch it again"
        raise FileNotFoundError(f"{self.name} has no {' or '.join(names)}; {advice}")

    def _add_shard(self, path: str) -> None:
        if not path.endswith(".safetensors"):
            raise ValueError(f"{path} is not a safetensors file; {NO_PICKLES}")
        if not os.path.isfile(path):
            raise FileNotFoundError(f"{self.name} lacks the shard {os.path.basename(path)}; fetch it again")
        try:
            with safe_open(path, "pt", backend="pread"), open(path, "rb") as file:  # the first validates
                identity = _identity(file)
                entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                start = file.tell()
            digest_of = digests.from_metadata(entries.pop("__metadata__", None))
        except (SafetensorError, ValueError, TypeError) as error:
            cause = _where_it_ends(path) or error
            raise ValueError(f"{path} is truncated or damaged ({cause}); fetch it again") from None
        for key, entry in sorted(entries.items()):
            shape, offset = torch.Size(entry["shape"]), start + entry["data_offsets"][0]
            self.headers[key] = Header(path, identity, entry["dtype"], shape, offset, digest_of.get(key))

    def _add_shards(self, index: str) -> None:
        try:
            shard_of = json.loads(Path(index).read_bytes())["weight_map"]
            shards = sorted(set(shard_of.values()))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{index} is truncated or damaged ({error!r}); fetch it again") from None
        for shard in shards:
            if (path := self.repository.find(shard)) is None:
                raise FileNotFoundError(f"{self.name} lacks the shard {shard}; fetch it again")
            self._add_shard(path)
        if lost := sorted(shard_of.keys() - self.headers.keys()):
            raise ValueError(f"{shard_of[lost[0]]} lacks {lost[0]}, which the index lists; fetch it again")


def check_not_gguf(repository: Repository) -> None:
    """Says why a repository lacks a file that is needed, if that is because it holds GGUF."""
    folder = repository.directory
    if any(folder.glob("*.gguf")) if folder else "gguf" in repository.name.lower():
        raise ValueError(f"{repository.name} holds GGUF, {NO_GGUF}")


def _where_it_ends(path: str) -> str | None:
    """Names the first tensor that a shard is too short for, if its header can still be read."""
    with suppress(ValueError, TypeError, LookupError, AttributeError), open(path, "rb") as file:
        size = os.path.getsize(path)
        entries = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)))
        entries.pop("__metadata__", None)
        ends = ((entry["data_offsets"][1], key) for key, entry in entries.items())
        return f"it ends within {min(end for end in ends if file.tell() + end[0] > size)[1]}"
    return None


def _identity(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
