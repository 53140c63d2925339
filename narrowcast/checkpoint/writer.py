"""Writes a checkpoint a shard at a time. At every moment the directory holds the old one or the new one."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME

from .reader import WEIGHTS_KEY

STAGING = ".narrowcast-saving"
WEIGHTS_FILE = re.compile(r"model(-[0-9a-f]{8})?(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class Writer:
    def __init__(self, staging: Path, shard_bytes: int) -> None:
        self.staging = staging  # other files that are put here join the checkpoint
        self.shard_bytes = shard_bytes
        self.waiting: dict[str, torch.Tensor] = {}
        self.shards: list[list[str]] = []  # their keys
        self.bytes = 0

    def add(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """They stay in one shard."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self.waiting and size + sum(tensor.nbytes for tensor in self.waiting.values()) > self.shard_bytes:
            self._write_shard()
        self.waiting |= {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        self.bytes += size

    def commit(self, config: dict[str, Any]) -> None:
        """The new weights bear new names, and replacing config.json switches over to them."""
        self._write_shard()
        directory, stem = self.staging.parent, f"model-{secrets.token_hex(4)}"
        files = [f"{stem}-{i + 1:05}-of-{len(self.shards):05}.safetensors" for i in range(len(self.shards))]
        weight_map = {key: file for file, keys in zip(files, self.shards, strict=True) for key in keys}
        index = {"metadata": {"total_size": self.bytes}, "weight_map": weight_map}
        for i, file in enumerate(files):
            _publish(self.staging / f"shard{i}", directory / file)
        others = [path for path in self.staging.rglob("*") if path.is_file()]
        interim = f"{stem}.safetensors.index.json"
        self._publish_json(index, interim)
        self._publish_json(config | {WEIGHTS_KEY: interim}, CONFIG_NAME)

        for path in others:
            _publish(path, directory / path.relative_to(self.staging))
        for path in list(directory.iterdir()):
            if WEIGHTS_FILE.fullmatch(path.name) and not path.name.startswith(stem):
                path.unlink()
        # Not every reader follows config.json, so the index moves to its usual name.
        self._publish_json(index, SAFE_WEIGHTS_INDEX_NAME)
        self._publish_json(config, CONFIG_NAME)
        (directory / interim).unlink()

    def _write_shard(self) -> None:
        seen = set()
        for key, tensor in self.waiting.items():  # safetensors refuses tensors that share memory
            if tensor.data_ptr() in seen:
                self.waiting[key] = tensor.clone()
            seen.add(tensor.data_ptr())
        try:
            save_file(self.waiting, self.staging / f"shard{len(self.shards)}", {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write to {self.staging.parent}: {error}") from error
        # The index leaves out the empty stand-ins, so that it lists exactly the state dict.
        self.shards.append([k for k, t in self.waiting.items() if t.numel() or t.dtype != torch.uint8])
        self.waiting = {}

    def _publish_json(self, data: object, name: str) -> None:
        (self.staging / name).write_text(json.dumps(data, indent=2, sort_keys=True) + "\n")
        _publish(self.staging / name, self.staging.parent / name)


@contextmanager
def writing(directory: Path, shard_bytes: int) -> Iterator[Writer]:
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"{directory} is a file; name a directory")
    is_new, staging = not directory.exists(), directory / STAGING
    shutil.rmtree(staging, ignore_errors=True)  # what a crash has left
    staging.mkdir(parents=True)
    try:
        yield Writer(staging, shard_bytes)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if is_new and not any(directory.iterdir()):
            directory.rmdir()


def _publish(source: Path, target: Path) -> None:
    source.chmod(source.parent.stat().st_mode & 0o666)  # safetensors disregards the umask
    _sync(source)
    target.parent.mkdir(exist_ok=True)
    source.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
