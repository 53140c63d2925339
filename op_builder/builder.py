"""Builds an op just in time, with ninja and pybind11.

The interface is that of DeepSpeed's `CUDAOpBuilder`. Its `load` is not inherited, because it refuses to build
beside a CPU torch, passes --use_fast_math (which changes codes) and waits for ever on a killed build's lock.
"""

import hashlib
import importlib.util
import re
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

from .cache import cache_directory, cached_library
from .toolchain import OLDEST_ARCHITECTURE, BuildError, Toolchain, find_toolchain, target_architectures

CSRC = Path(__file__).resolve().parents[1] / "csrc"
PREBUILT = Path(__file__).with_name("prebuilt")  # filled by setup.py, if it is asked to


class CUDAOpBuilder:
    """Builds the op in `csrc/FOLDER`: its kernels and one file of bindings, whose module is `NAME`.

    A source that uses the macro NC_FORMAT is compiled once for each weight format, with that as its type.
    """

    NAME: ClassVar[str]
    FOLDER: ClassVar[str]
    HOPPER_ONLY: ClassVar[bool] = False

    def __init__(self, architectures: Iterable[int] | None = None) -> None:
        """`architectures` are compute capabilities, as 90 for 9.0. The default is the visible GPUs'."""
        self.name = self.NAME
        self._runs_here = architectures is None
        self._architectures = target_architectures() if architectures is None else sorted(architectures)

    def absolute_name(self) -> str:
        return f"narrowcast.csrc.{self.NAME}"

    def sources(self) -> list[str]:
        return sorted(str(path) for path in (CSRC / self.FOLDER).iterdir() if path.suffix in (".cu", ".cpp"))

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
            if not self._built():
                self._toolchain()
        except BuildError as error:
            if verbose:
                print(error, file=sys.stderr)
            return False
        return True

    def load(self, verbose: bool = False) -> ModuleType:
        """The op's module, built first unless the cache has it."""
        return _import(self.absolute_name(), self._library(verbose))

    def _library(self, verbose: bool = False) -> Path:
        if built := self._built():
            return built
        toolchain = self._toolchain()
        key = "-".join(
            [self.NAME, self._fingerprint(), "_".join(map(str, self._targets())), _hash(toolchain.versions)]
        )
        return cached_library(key, lambda folder: self._build(toolchain, folder, verbose))

    def _built(self) -> Path | None:
        """A library of these sources that covers the GPUs; from the cache, one by these compilers, if any."""
        stem, needed = f"{self.NAME}-{self._fingerprint()}", set(map(str, self._targets()))

        def find(folder: Path, compilers: str = "*") -> Path | None:
            found = sorted(folder.glob(f"{stem}-*-{compilers}.so")) if needed else ()
            return next((path for path in found if needed <= set(path.name.split("-")[-2].split("_"))), None)

        try:
            toolchain = find_toolchain()
        except BuildError:
            return find(PREBUILT) or find(cache_directory())
        can_run = not (self._runs_here and toolchain.driver_problem())
        return find(PREBUILT) or (find(cache_directory(), _hash(toolchain.versions)) if can_run else None)

    def _targets(self) -> list[int]:
        return [
            sm for sm in self._architectures if (sm == 90 if self.HOPPER_ONLY else sm >= OLDEST_ARCHITECTURE)
        ]

    def _toolchain(self) -> Toolchain:
        toolchain = find_toolchain()
        if not self._architectures:
            raise BuildError(
                f"no GPU is visible. To build {self.NAME} anyway, set TORCH_CUDA_ARCH_LIST, as in 9.0"
            )
        if not self._targets():
            needed = "sm_90" if self.HOPPER_ONLY else f"sm_{OLDEST_ARCHITECTURE} or newer"
            raise BuildError(
                f"{self.NAME} needs a GPU of {needed}, and this one is sm_{self._architectures[-1]}."
            )
        if self._runs_here and (problem := toolchain.driver_problem()):
            raise BuildError(problem)
        return toolchain

    def _fingerprint(self) -> str:
        flags = [flag for flag in self.nvcc_args() if not flag.startswith("-gencode")]
        settings = (flags, self.cxx_args(), self.extra_ldflags(), sysconfig.get_config_var("SOABI"))
        return _hash(settings, [(path.name, path.read_bytes()) for path in self._files()])

    def _files(self) -> list[Path]:
        """The sources, and the headers that they include, directly or not."""
        files = [Path(source) for source in self.sources()]
        for file in files:
            for name in re.findall(rb'^\s*#\s*include\s*"(.+?)"', file.read_bytes(), re.MULTILINE):
                candidates = (Path(root, name.decode()) for root in (str(file.parent), *self.include_paths()))
                if (header := next(filter(Path.exists, candidates), None)) and header not in files:
                    files.append(header)
        return files

    def _build(self, toolchain: Toolchain, folder: Path, verbose: bool) -> Path:
        print(f"narrowcast: building {self.NAME}; later runs load it from the cache", file=sys.stderr)
        nvcc = [toolchain.nvcc, "-ccbin", toolchain.cxx]
        includes = [f"-I{path}" for path in self.include_paths()]
        python_includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
        compilers = {
            ".cu": [*nvcc, *self.nvcc_args()],
            ".cpp": [toolchain.cxx, *self.cxx_args(), *python_includes],
        }
        objects = {}
        for path in map(Path, self.sources()):
            command = [*compilers[path.suffix], *includes, "-c", str(path)]
            if b"NC_FORMAT" in path.read_bytes():
                for format in format_types().values():
                    objects[f"{path.name}.{format}.o"] = [*command, f"-DNC_FORMAT={format}"]
            else:
                objects[f"{path.name}.o"] = command

        def step(output: str, inputs: Iterable[str], command: list[str]) -> str:
            line = shlex.join([*command, "-o", output]).replace("$", "$$")
            return f"build {output}: run {' '.join(inputs)}\n  line = {line}\n"

        steps = [step(name, [], command) for name, command in objects.items()]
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


def format_types() -> dict[str, str]:
    """The C++ type of each weight format, from the table in csrc/common/formats.cuh."""
    table = (CSRC / "common/formats.cuh").read_text()
    return dict(re.findall(r'name == "(\w+)"\) return function\((\w+)\{\}\)', table))


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@cache
def _import(name: str, library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
