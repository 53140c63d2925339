"""Builds an op just in time, with ninja and pybind11.

The interface is that of DeepSpeed's `CUDAOpBuilder`. Its `load` is not inherited, because it refuses to build
beside a CPU torch, passes --use_fast_math (which changes codes) and waits for ever on a killed build's lock.
"""

import hashlib
import importlib.util
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import ClassVar

import ninja
import pybind11

from .cache import cached_library
from .toolchain import OLDEST_ARCHITECTURE, BuildError, Toolchain, find_toolchain, target_architectures

CSRC = Path(__file__).resolve().parents[1] / "csrc"


class CUDAOpBuilder:
    """An op is the folder `csrc/NAME`: its kernels and one file of bindings."""

    NAME: ClassVar[str]
    _HOPPER_ONLY: ClassVar[bool] = False

    def __init__(self, architectures: Iterable[int] | None = None) -> None:
        """`architectures` are compute capabilities, as 90 for 9.0. The default is the visible GPUs'."""
        self.name = self.NAME
        self._architectures = target_architectures() if architectures is None else sorted(architectures)

    def absolute_name(self) -> str:
        return f"narrowcast.csrc.{self.NAME}"

    def sources(self) -> list[str]:
        return sorted(str(path) for path in (CSRC / self.NAME).iterdir() if path.suffix in (".cu", ".cpp"))

    def include_paths(self) -> list[str]:
        return [str(CSRC)]

    def cxx_args(self) -> list[str]:
        return ["-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden"]

    def nvcc_args(self) -> list[str]:
        names = ["90a" if sm == 90 else str(sm) for sm in self._targets()]  # wgmma needs the "a"
        targets = [f"-gencode=arch=compute_{name},code=sm_{name}" for name in names]
        return ["-std=c++20", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden", *targets]

    def extra_ldflags(self) -> list[str]:
        return ["-shared", "-cudart=static"]

    def is_compatible(self, verbose: bool = False) -> bool:
        try:
            self._toolchain()
        except BuildError as error:
            if verbose:
                print(error, file=sys.stderr)
            return False
        return True

    def load(self, verbose: bool = False) -> ModuleType:
        """The op's module, built first unless the cache has it."""
        toolchain = self._toolchain()
        key = f"{self.NAME}-{self._fingerprint(toolchain)}"
        return _import(
            self.absolute_name(), cached_library(key, lambda folder: self._build(toolchain, folder, verbose))
        )

    def _targets(self) -> list[int]:
        return [
            sm for sm in self._architectures if (sm == 90 if self._HOPPER_ONLY else sm >= OLDEST_ARCHITECTURE)
        ]

    def _toolchain(self) -> Toolchain:
        toolchain = find_toolchain()
        if not self._architectures:
            raise BuildError(
                f"no GPU is visible. To build {self.NAME} anyway, set TORCH_CUDA_ARCH_LIST, as in 9.0"
            )
        if not self._targets():
            needed = "sm_90" if self._HOPPER_ONLY else f"sm_{OLDEST_ARCHITECTURE} or newer"
            raise BuildError(
                f"{self.NAME} needs a GPU of {needed}, and this one is sm_{self._architectures[-1]}."
            )
        return toolchain

    def _fingerprint(self, toolchain: Toolchain) -> str:
        settings = (self.nvcc_args(), self.cxx_args(), self.extra_ldflags(), toolchain.versions)
        digest = hashlib.sha256(
            repr((settings, pybind11.__version__, sysconfig.get_config_var("SOABI"))).encode()
        )
        headers = [
            path
            for root in self.include_paths()
            for path in Path(root).rglob("*")
            if path.suffix in (".h", ".cuh")
        ]
        for path in (*map(Path, self.sources()), *sorted(headers)):
            digest.update(path.name.encode() + b"\0" + path.read_bytes())
        return digest.hexdigest()[:20]

    def _build(self, toolchain: Toolchain, folder: Path, verbose: bool) -> Path:
        print(f"narrowcast: building {self.NAME}; later runs load it from the cache", file=sys.stderr)
        nvcc = [toolchain.nvcc, "-ccbin", toolchain.cxx]
        includes = [f"-I{path}" for path in self.include_paths()]
        python_includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
        compilers = {
            ".cu": [*nvcc, *self.nvcc_args()],
            ".cpp": [toolchain.cxx, *self.cxx_args(), *python_includes],
        }
        objects = {f"{Path(source).name}.o": Path(source) for source in self.sources()}

        def step(output: str, inputs: Iterable[str], command: list[str]) -> str:
            line = shlex.join([*command, "-o", output]).replace("$", "$$")
            return f"build {output}: run {' '.join(inputs)}\n  line = {line}\n"

        steps = [
            step(name, [], [*compilers[path.suffix], *includes, "-c", str(path)])
            for name, path in objects.items()
        ]
        steps.append(step("op.so", objects, [*nvcc, *self.extra_ldflags(), *objects]))
        (folder / "build.ninja").write_text("".join(["rule run\n  command = $line\n", *steps]))

        result = subprocess.run(
            [Path(ninja.BIN_DIR, "ninja"), *(["-v"] if verbose else [])],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if result.returncode != 0:
            raise BuildError(f"building {self.NAME} failed:\n{result.stdout}")
        if verbose:
            print(result.stdout, file=sys.stderr)
        return folder / "op.so"


@cache
def _import(name: str, library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
