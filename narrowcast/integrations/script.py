"""The script that `narrowcast.run` is running: what the patches know of it, and what they tell its user."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..module_inject.planning import Report, size_text


@dataclass
class Script:
    config: dict[str, Any] | None  # the DeepSpeed config that its command line names
    has_engine: bool = False


current: Script | None = None


@contextmanager
def running(script: Script) -> Iterator[None]:
    global current
    current = script
    try:
        yield
    except SystemExit as exit:
        if exit.code:
            raise
    finally:
        current = None
    if not script.has_engine:
        _say("the script started no DeepSpeed engine; give it a DeepSpeed config that has the block")


def report_engine(report: Report | None) -> None:
    """Says what an engine's model holds. Without a report, the engine had no block."""
    if current is None:
        return
    current.has_engine = True
    if report is None:
        return _say("the engine's config has no narrowcast block, so its model is not quantized")
    schemes = Counter(row.scheme or "unquantized" for row in report.layers)
    weights = ", ".join(f"{count} {scheme}" for scheme, count in schemes.most_common())
    kernels = ", ".join(sorted({row.kernel for row in report.layers if row.kernel})) or "none"
    sizes = f"{size_text(report.bytes_before)} -> {size_text(report.bytes_after)}"
    _say(f"{sizes}; weights: {weights}; kernels on {report.device}: {kernels}")


def _say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"narrowcast: {text}", file=sys.stderr, flush=True)
