"""Writes a checkpoint a shard at a time. At every moment the directory holds the old one or the new one."""

import json
import os
import secrets
from collections.abc import Mapping
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers.utils import (
    CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
)

from ..ops.runtime import FLOAT_DTYPES
from . import digests
from .directory import RECORD_KEY, Directory, saved_in
from .reader import WEIGHTS_KEY


class Writer:
    """The writer of one checkpoint.

    Making one checks that the checkpoint would replace only what is ours to replace.
    """

    def __init__(
        self, directory: Directory, config: dict[str, Any], files: Mapping[str, bytes], shard_bytes: int
    ) -> None:
        """`files` are those beside the config and the weights, by their names."""
        self.directory, self.config, self.files, self.shard_bytes = directory, config, files, shard_bytes
        self.quant_method = config.get("quantization_config", {}).get("quant_method")
        self.old = saved_in(directory.path)
        self.waiting: dict[str, torch.Tensor] = {}
        self.shards: list[list[str]] = []  # their keys
        self.bytes = self.waiting_bytes = 0
        self._check_nothing_is_lost()

    def add(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Adds tensors that stay in one shard."""
        for key, tensor in tensors.items():  # loading would refuse it, and the old checkpoint would be gone
            if tensor.dtype in FLOAT_DTYPES and tensor.numel() and tensor.detach().max().isnan():
                raise ValueError(f"{key} holds a NaN, so nothing was saved; repair or reload the model")
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self.waiting and self.waiting_bytes + size > self.shard_bytes:
            self._write_shard()
        self.waiting |= {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        self.waiting_bytes += size
        self.bytes += size

    def commit(self) -> None:
        """The new weights bear new names, and writing config.json switches over to them."""
        self._write_shard()
        directory, old, stem = self.directory, self.old, f"model-{secrets.token_hex(4)}"
        shards = [f"{stem}-{i + 1:05}-of-{len(self.shards):05}.safetensors" for i in range(len(self.shards))]
        interim, index = f"{stem}.safetensors.index.json", self._index(shards)
        added = {name: data for name, data in self.files.items() if not self._exists(name)}
        unique = dict.fromkeys([*shards, interim, *(old.weights if old else ())])
        directory.note({**unique, **added, SAFE_WEIGHTS_INDEX_NAME: index})

        for i, name in enumerate(shards):
            directory.publish(directory.staging / f"shard{i}", name)
        for name, data in added.items():
            directory.write(name, data)
        if old:  # whose index has the usual name, and is needed until the switch
            directory.write(interim, index)
            directory.write(CONFIG_NAME, _json(self.config | {WEIGHTS_KEY: interim}))
            for name in sorted(old.others & self.files.keys()):
                directory.write(name, self.files[name])
        directory.write(SAFE_WEIGHTS_INDEX_NAME, index)  # not every reader follows config.json
        directory.write(CONFIG_NAME, _json(self.config))

    def _check_nothing_is_lost(self) -> None:
        path, old = self.directory.path, self.old
        # Loaders would take the first of these in place of our index.
        in_the_way = [SAFE_WEIGHTS_NAME]
        if old is None:
            in_the_way += [SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME, CONFIG_NAME]
        for name, data in self.files.items():
            is_same = (path / name).is_file() and (path / name).read_bytes() == data
            if not is_same and not (old and name in old.others):
                in_the_way.append(name)
        if name := next(filter(self._exists, in_the_way), ""):
            raise FileExistsError(
                f"{path} holds a {name} that narrowcast did not write, and that a save would replace or "
                "clash with; name another directory, or remove the files that you no longer need"
            )
        if old and self.quant_method and not old.quant_method:
            raise FileExistsError(
                f"{path} holds unquantized weights, which would be lost; name another directory"
            )

    def _exists(self, name: str) -> bool:
        return os.path.lexists(self.directory.path / name)

    def _index(self, shards: list[str]) -> bytes:
        others = sorted({*self.files, *filter(self._exists, self.old.others if self.old else ())})
        record = {"quant_method": self.quant_method, "files": others}
        weight_map = {key: name for name, keys in zip(shards, self.shards, strict=True) for key in keys}
        return _json({"metadata": {"total_size": self.bytes, RECORD_KEY: record}, "weight_map": weight_map})

    def _write_shard(self) -> None:
        seen = set()
        for key, tensor in self.waiting.items():  # safetensors refuses tensors that share memory
            if (address := tensor.untyped_storage().data_ptr()) in seen:
                self.waiting[key] = tensor.clone()
            seen.add(address)
        metadata = {"format": "pt", **digests.as_metadata(self.waiting)}
        try:
            save_file(self.waiting, self.directory.staging / f"shard{len(self.shards)}", metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write to {self.directory.path}: {error}") from error
        # The index leaves out the empty placeholders, so that it lists exactly the state dict.
        self.shards.append([k for k, t in self.waiting.items() if t.numel() or t.dtype != torch.uint8])
        self.waiting, self.waiting_bytes = {}, 0


def _json(data: object) -> bytes:
    return (json.dumps(data, indent=2, sort_keys=True) + "\n").encode()
