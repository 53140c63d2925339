"""Show the packages, the toolchain, the GPUs, and which ops can run and why not."""

import argparse
import json
import platform
from importlib import metadata
from typing import Any

import torch

from ..op_builder.all_ops import ALL_OPS
from ..op_builder.builder import CUDAOpBuilder
from ..op_builder.cache import cache_directory
from ..op_builder.toolchain import BuildError, driver_release, find_toolchain

PACKAGES = ("narrowcast", "torch", "deepspeed", "transformers", "peft")
READY = ("is built", "builds at first use")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "exit code: 0 if the kernels can run on a GPU here, 1 if not"


def run(args: argparse.Namespace) -> int:
    builders = [op() for op in ALL_OPS]
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    gpus = [f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 1e9:.0f} GB" for card in cards]
    ops = {builder.name: _state(builder) for builder in builders}
    # An op that is for other GPUs is no problem, since another kernel takes its place.
    wanted = [ops[builder.name] for builder in builders if builder._targets()]
    facts: dict[str, Any] = {
        "ok": bool(gpus and wanted) and all(state in READY for state in wanted),
        "packages": {"python": platform.python_version()} | {name: _version(name) for name in PACKAGES},
        "toolchain": _toolchain(),
        "gpus": gpus,
        "cache": str(cache_directory()),
        "ops": ops,
    }
    print(json.dumps(facts, indent=2) if args.json else _as_text(facts))
    return int(not facts["ok"])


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


def _as_text(facts: dict[str, Any]) -> str:
    no_gpu = "none is visible" if torch.version.cuda else "none: this PyTorch is a build without CUDA"
    rows = [(name, version or "not installed") for name, version in facts["packages"].items()]
    rows += [*facts["toolchain"].items(), *(("GPU", gpu) for gpu in facts["gpus"] or [no_gpu])]
    rows += [("cache", facts["cache"]), *facts["ops"].items()]
    verdict = (
        "the kernels can run" if facts["ok"] else "the kernels cannot run here; on the CPU, a reference does"
    )
    return "\n".join([*(f"{name:16}{text}" for name, text in rows), "", verdict])
