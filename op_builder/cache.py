"""The store of built ops. An entry is whole or absent, whoever is killed and however many ranks start."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path


def cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "narrowcast"
    return Path(os.environ.get("NARROWCAST_CACHE_DIR") or default).resolve()


def cached_library(key: str, build: Callable[[Path], Path]) -> Path:
    """The library stored under `key`. If there is none, one process calls `build` with an empty folder."""
    root = cache_directory()
    library = root / f"{key}.so"
    if library.exists():
        return library
    root.mkdir(parents=True, exist_ok=True)
    with open(root / f"{key}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the lock dies with its holder, so it is never stale
        if not library.exists():
            # A killed build's compilers may still be writing, so its folder is never reused.
            for abandoned in root.glob(f"{key}.build-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix=f"{key}.build-", dir=root) as folder:
                build(Path(folder)).replace(library)
    return library
