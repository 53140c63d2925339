"""The directory that a save writes into: its lock, and which of its files are ours to replace.

A file is ours if the index of our checkpoint there lists it, or if the journal does. A save notes each file
in the journal before it adds or retires it, so the next save can clear up after one that was killed.
"""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import xxhash
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME

from .reader import WEIGHTS_KEY

JOURNAL, STAGING = ".narrowcast-journal", ".narrowcast-saving"
RECORD_KEY = "narrowcast"  # in the index's metadata
UNRECORDED_SHARD = re.compile(r"model-[0-9a-f]{8}-\d{5}-of-\d{5}\.safetensors")


class Saved(NamedTuple):
    """A checkpoint that we wrote."""

    quant_method: str | None
    weights: frozenset[str]  # the shards, and the interim index if config.json names one
    others: frozenset[str]


class Directory:
    """A directory that `locked` holds for one save."""

    def __init__(self, path: Path, journal: IO[str]) -> None:
        self.path, self.staging, self._journal = path, path / STAGING, journal

    def names(self) -> set[str]:
        return {entry.name for entry in self.path.iterdir()} - {JOURNAL, STAGING}

    def note(self, names: dict[str, bytes | None]) -> None:
        """Adds files to the journal: with their contents, unless no one else would use their names."""
        digests = {n: None if data is None else xxhash.xxh3_64_hexdigest(data) for n, data in names.items()}
        self._journal.write(json.dumps(digests) + "\n")
        self._journal.flush()
        os.fsync(self._journal.fileno())

    def write(self, name: str, data: bytes) -> None:
        (self.staging / "file").write_bytes(data)
        self.publish(self.staging / "file", name)

    def publish(self, staged: Path, name: str) -> None:
        target = self.path / name
        staged.chmod(self.staging.stat().st_mode & 0o666)  # safetensors disregards the umask
        _sync(staged)
        target.parent.mkdir(exist_ok=True)
        staged.replace(target)
        _sync(target.parent)

    def sweep(self) -> None:
        """Removes what the journal lists and the checkpoint does not use."""
        shutil.rmtree(self.staging, ignore_errors=True)
        if saved := saved_in(self.path):
            in_use = {CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, *saved.weights, *saved.others}
        elif os.path.lexists(self.path / CONFIG_NAME):
            return  # someone else has written here since, so nothing says what is still needed
        else:
            in_use = set()
        for name, digest in self._noted().items():
            file = self.path / name
            if name in in_use or not file.is_file():
                continue
            if digest is None or digest == xxhash.xxh3_64_hexdigest(file.read_bytes()):
                file.unlink()
                if file.parent != self.path and not any(file.parent.iterdir()):
                    file.parent.rmdir()
        self._journal.truncate(0)

    def _noted(self) -> dict[str, str | None]:
        self._journal.seek(0)
        noted: dict[str, str | None] = {}
        for line in self._journal.readlines():
            with suppress(ValueError):  # a line that was cut short was never acted on
                noted |= json.loads(line)
        return {n: d for n, d in noted.items() if not Path(n).is_absolute() and ".." not in Path(n).parts}


@contextmanager
def locked(path: str | os.PathLike[str]) -> Iterator[Directory]:
    """Waits for other writers. If the body fails, what it had added is removed."""
    path = Path(path).absolute()
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file; name a directory")
    is_new = not path.exists()
    with _lock(path / JOURNAL) as journal:
        directory = Directory(path, journal)
        try:
            directory.sweep()
            directory.staging.mkdir()
            yield directory
        finally:
            directory.sweep()
            if not os.fstat(journal.fileno()).st_size:
                (path / JOURNAL).unlink()
            if is_new:
                with suppress(OSError):  # unless it is empty
                    path.rmdir()


def storage_entries(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The entries of config.json that say how our checkpoint in `path` is stored; none if there is none."""
    if not saved_in(Path(path)):
        return {}
    config = _read_json(Path(path, CONFIG_NAME))
    return {key: config[key] for key in ("quantization_config", WEIGHTS_KEY) if key in config}


def saved_in(path: Path) -> Saved | None:
    config = _read_json(path / CONFIG_NAME)
    interim = config.get(WEIGHTS_KEY)
    index = _read_json(path / str(interim or SAFE_WEIGHTS_INDEX_NAME))
    method = _section(config, "quantization_config").get("quant_method")
    shards = set(map(str, _section(index, "weight_map").values()))
    if record := _section(_section(index, "metadata"), RECORD_KEY):
        is_ours = bool(config) and record.get("quant_method") == method
    else:  # checkpoints from before the record; an export is known by how its index names the shards
        is_export = method == "compressed-tensors" and all(map(UNRECORDED_SHARD.fullmatch, shards))
        is_ours = method == "narrowcast" or (is_export and bool(shards))
    if not is_ours:
        return None
    weights = {name for name in (*shards, interim) if name and Path(name).name == name}
    return Saved(method, frozenset(weights), frozenset(record.get("files", [GENERATION_CONFIG_NAME])))


@contextmanager
def _lock(path: Path) -> Iterator[IO[str]]:
    """The kernel releases the lock when its process dies."""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if _is_at(file, path):  # the writer that we waited for has removed its file
                    yield file
                    return
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if a child was forked meanwhile


def _is_at(file: IO[str], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (FileNotFoundError, IsADirectoryError, ValueError):
        return {}
    return data if isinstance(data, dict) else {}


def _section(data: dict[str, Any], key: str) -> dict[str, Any]:
    return data[key] if isinstance(data.get(key), dict) else {}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
