"""Finds a checkpoint's safetensors files, and reads them a tensor at a time."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import (
    CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
)
from transformers.utils.hub import cached_file

from ..module_inject.config import Scheme
from ..ops import QuantizedTensor

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
FIRST_NAN_CODES = {"fp8_e4m3": 0x7F, "fp8_e5m2": 0x7C}  # or infinite ones
WEIGHTS_KEY = "transformers_weights"  # in config.json, it names the weights' file in place of the usual ones
USE_ORIGINAL = "use the model's unquantized checkpoint"
NO_PICKLES = "pickled checkpoints are not read, so convert it to safetensors"


class Packed(NamedTuple):
    """A weight that a checkpoint holds quantized."""

    keys: tuple[str, ...]  # of the tensors that hold it
    scheme: Scheme
    shape: torch.Size  # [out, in] or [experts, out, in]
    codes_and_scales: Callable[[], tuple[torch.Tensor, torch.Tensor]]  # reads them, in our layout

    def read(self) -> QuantizedTensor:
        assert self.scheme.weights is not None and self.scheme.group_size is not None
        codes, scales = self.codes_and_scales()
        if not scales.isfinite().all():
            raise ValueError(f"a scale of {self.keys[0]} holds a NaN or an infinity; repair the checkpoint")
        if (
            (nan := FIRST_NAN_CODES.get(self.scheme.weights))
            and codes.numel()
            and (codes & 0x7F).max() >= nan
        ):
            raise ValueError(f"{self.keys[0]} in the checkpoint holds a NaN or an infinity; repair it")
        return QuantizedTensor(codes, scales, self.scheme.weights, self.shape, self.scheme.group_size)


class Checkpoint:
    """Opening it reads the headers alone."""

    def __init__(self, name_or_dir: str | os.PathLike[str], paths: Iterable[str] = ()) -> None:
        """`paths` are its files, if transformers has found them already."""
        self.name = os.fspath(name_or_dir)
        self.files: dict[str, Any] = {}  # by tensor
        for path in paths or [self._find_weights()]:
            if path.endswith(".json"):
                self._open_shards(path)
            else:
                self._open(path)

    def type_of(self, key: str) -> str:
        return str(self.files[key].get_slice(key).get_dtype())

    def shape_of(self, key: str) -> torch.Size:
        return torch.Size(self.files[key].get_slice(key).get_shape())

    def expect(self, key: str, types: Iterable[str], shape: Iterable[int] | None = None) -> None:
        if key not in self.files:
            raise ValueError(f"{self.name} lacks {key}; it is incomplete, or config.json is another model's")
        if self.type_of(key) not in types:
            raise ValueError(
                f"{key} in {self.name} is {self.type_of(key)}, but only {' or '.join(types)} can be read "
                f"there; {USE_ORIGINAL}"
            )
        if shape is not None and list(self.shape_of(key)) != list(shape):
            raise ValueError(
                f"{key} in {self.name} has the shape {list(self.shape_of(key))}, not {list(shape)}; "
                "it is damaged, or config.json is another model's"
            )

    def as_stored(self, key: str) -> torch.Tensor:
        tensor: torch.Tensor = self.files[key].get_tensor(key)
        return tensor

    def first_float_dtype(self) -> torch.dtype | None:
        return next((FLOATS[kind] for kind in map(self.type_of, self.files) if kind in FLOATS), None)

    def read(self, key: str, dtype: torch.dtype, meta: bool = False) -> torch.Tensor:
        if meta:
            return torch.empty(self.shape_of(key), dtype=dtype, device="meta")
        tensor = self.as_stored(key).to(dtype)
        if tensor.is_floating_point() and tensor.numel() and tensor.max().isnan():
            raise ValueError(f"{key} in {self.name} holds a NaN; repair the checkpoint")
        return tensor

    def _find(self, file: str) -> str | None:
        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"{self.name} names {file!r}, which is no file inside it; fetch it again")
        return cached_file(self.name, file, _raise_exceptions_for_missing_entries=False)

    def _find_weights(self) -> str:
        config = self._find(CONFIG_NAME)
        named = config and json.loads(Path(config).read_bytes()).get(WEIGHTS_KEY)
        names = [named] if named else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]
        if path := next(filter(None, map(self._find, names)), None):
            return path
        advice = NO_PICKLES if any(map(self._find, (WEIGHTS_NAME, WEIGHTS_INDEX_NAME))) else "fetch it again"
        raise FileNotFoundError(f"{self.name} has no {' or '.join(names)}; {advice}")

    def _open(self, path: str) -> None:
        if not path.endswith(".safetensors"):
            raise ValueError(f"{path} is not a safetensors file; {NO_PICKLES}")
        if not os.path.isfile(path):
            raise FileNotFoundError(f"{self.name} lacks the shard {os.path.basename(path)}; fetch it again")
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
