"""Finds a checkpoint's safetensors files, and reads them a tensor at a time."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}


class Checkpoint:
    """Opening it reads the headers alone."""

    def __init__(self, name_or_dir: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name_or_dir)
        self.files: dict[str, Any] = {}  # by tensor
        if single := self._find(SAFE_WEIGHTS_NAME):
            self._open(single)
        elif index := self._find(SAFE_WEIGHTS_INDEX_NAME):
            self._open_shards(index)
        else:
            raise FileNotFoundError(
                f"{self.name} has neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME}; "
                "pickled checkpoints are not read, so convert it to safetensors"
            )

    def type_of(self, key: str) -> str:
        return str(self.files[key].get_slice(key).get_dtype())

    def first_float_dtype(self) -> torch.dtype | None:
        return next((FLOATS[kind] for kind in map(self.type_of, self.files) if kind in FLOATS), None)

    def read(self, key: str, dtype: torch.dtype, meta: bool = False) -> torch.Tensor:
        if meta:
            return torch.empty(self.files[key].get_slice(key).get_shape(), dtype=dtype, device="meta")
        tensor: torch.Tensor = self.files[key].get_tensor(key).to(dtype)
        if tensor.is_floating_point() and tensor.numel() and tensor.max().isnan():
            raise ValueError(f"{key} in {self.name} holds a NaN; repair the checkpoint")
        return tensor

    def _find(self, file: str) -> str | None:
        return cached_file(self.name, file, _raise_exceptions_for_missing_entries=False)

    def _open(self, path: str) -> None:
        try:
            # The pages of a mapped file would count as this process's memory until it is closed.
            file = safe_open(path, framework="pt", backend="pread")
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated or damaged ({error}); fetch it again") from None
        self.files |= dict.fromkeys(file.keys(), file)

    def _open_shards(self, index: str) -> None:
        try:
            shard_of = json.loads(Path(index).read_bytes())["weight_map"]
            shards = sorted(set(shard_of.values()))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{index} is truncated or damaged ({error!r}); fetch it again") from None
        for shard in shards:
            if (path := self._find(shard)) is None:
                raise FileNotFoundError(f"{self.name} lacks the shard {shard}; fetch it again")
            self._open(path)
        if lost := sorted(shard_of.keys() - self.files.keys()):
            raise ValueError(f"{shard_of[lost[0]]} lacks {lost[0]}, which the index lists; fetch it again")
