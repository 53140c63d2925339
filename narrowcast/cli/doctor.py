"""Show the packages, the toolchain, the GPUs, and which ops can run and why not."""

import argparse
import platform
from importlib import metadata

import torch

from ..op_builder.all_ops import ALL_OPS
from ..op_builder.builder import CUDAOpBuilder
from ..op_builder.cache import cache_directory
from ..op_builder.toolchain import BuildError, driver_release, find_toolchain
from .common import Result

PACKAGES = ("narrowcast", "torch", "deepspeed", "transformers", "peft")
READY = ("is built", "builds at first use")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "exit code: 0 if the kernels can run on a GPU here, 1 if not"


def run(args: argparse.Namespace) -> Result:
    builders = [op() for op in ALL_OPS]
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    gpus = [f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 1e9:.0f} GB" for card in cards]
    ops = {builder.name: _state(builder) for builder in builders}
    # An op that is for other GPUs is no problem, since another kernel takes its place.
    wanted = [ops[builder.name] for builder in builders if builder._targets()]
    ok = bool(gpus and wanted) and all(state in READY for state in wanted)
    packages = {"python": platform.python_version()} | {name: _version(name) for name in PACKAGES}
    toolchain, cache = _toolchain(), str(cache_directory())

    no_gpu = "none is visible" if torch.version.cuda else "none: this PyTorch is a build without CUDA"
    rows = [(name, version or "not installed") for name, version in packages.items()]
    rows += [*toolchain.items(), *(("GPU", gpu) for gpu in gpus or [no_gpu]), ("cache", cache), *ops.items()]
    verdict = "the kernels can run" if ok else "the kernels cannot run here; on the CPU, a reference does"
    data = {"ok": ok, "packages": packages, "toolchain": toolchain, "gpus": gpus, "cache": cache, "ops": ops}
    return Result(data, [*(f"{name:16}{text}" for name, text in rows), "", verdict], failed=not ok)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _toolchain() -> dict[str, str]:
    try:
        toolchain = find_toolchain()
    except BuildError as error:
        return {"toolchain": str(error)}
    found = {"nvcc": f"{toolchain.nvcc}, release {toolchain.release}", "c++": toolchain.cxx}
    if driver := driver_release():
        found["driver"] = toolchain.driver_problem() or f"runs CUDA up to {driver[0]}.{driver[1]}"
    return found


def _state(builder: CUDAOpBuilder) -> str:
    try:
        if builder._built():
            return READY[0]
        builder._toolchain()
    except BuildError as error:
        return f"cannot be built: {error}"
    return READY[1]
