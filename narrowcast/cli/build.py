"""Build the kernels ahead of time, as for an image without nvcc."""

import argparse
import re
from concurrent.futures import ThreadPoolExecutor

from ..module_inject.progress import with_progress
from ..op_builder.all_ops import ALL_OPS
from ..op_builder.builder import CUDAOpBuilder
from ..op_builder.toolchain import BuildError, target_architectures
from .common import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "exit code: 0 built, 1 an op failed, 2 bad input"
    parser.add_argument(
        "--arch",
        metavar="X.Y",
        nargs="+",
        type=_architecture,
        help="compute capabilities (default: the visible GPUs')",
    )
    parser.add_argument(
        "--ops", metavar="OP", nargs="+", choices=[op.NAME for op in ALL_OPS], help="default: all"
    )


def run(args: argparse.Namespace) -> Result:
    if not (args.arch or target_architectures()):
        raise ValueError("no GPU is visible; name the ones to build for, as in --arch 8.0 9.0")
    builders = [op(args.arch) for op in ALL_OPS if op.NAME in (args.ops or [op.NAME])]
    with ThreadPoolExecutor() as pool:
        outcomes = list(with_progress(pool.map(_build, builders), "building", len(builders)))
    by_name = {builder.name: outcome for builder, outcome in zip(builders, outcomes, strict=True)}
    lines = (
        f"{name:16}{kind:9}{text}" for name, outcome in by_name.items() for kind, text in outcome.items()
    )
    kinds = {kind for outcome in outcomes for kind in outcome}
    return Result(by_name, [*lines], failed="failed" in kinds or "built" not in kinds)


def _build(builder: CUDAOpBuilder) -> dict[str, str]:
    try:
        return {"built": str(builder._library())}
    except BuildError as error:
        return {"failed" if builder._targets() else "skipped": str(error)}


def _architecture(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+)\.(\d)a?", text)):
        raise argparse.ArgumentTypeError(f"must be a compute capability such as 9.0, not {text!r}")
    return int(match[1] + match[2])
