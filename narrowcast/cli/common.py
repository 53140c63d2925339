"""What several commands share."""

import argparse
import math
from contextlib import suppress
from typing import Any, NamedTuple


class Result(NamedTuple):
    """What a command prints with `--json` and without, and whether it exits with 1."""

    data: dict[str, Any]
    lines: list[object]
    failed: bool = False


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def gigabytes(text: str) -> int:
    """In bytes."""
    with suppress(ValueError):
        if 0 < (size := float(text) * 1e9) < math.inf:
            return round(size)
    raise argparse.ArgumentTypeError(f"must be a positive number, not {text!r}")


def load_tokenizer(repository: Any) -> Any:
    from transformers import AutoTokenizer  # which is optional

    from ..integrations.transformers.hub import TOKENIZER_FILES

    if not any(map(repository.find, TOKENIZER_FILES)):
        raise ValueError(f"{repository.name} has no tokenizer; save one into it")
    return AutoTokenizer.from_pretrained(repository.name)
