"""`deepspeed --module narrowcast.run SCRIPT ARGUMENTS` runs a script that does not import narrowcast."""

import argparse
import os
import runpy
import sys
from itertools import takewhile
from pathlib import Path
from typing import Any

from .integrations.script import Script, running
from .module_inject.settings import read_deepspeed_config

USAGE = "usage: deepspeed --module narrowcast.run SCRIPT [ARGUMENTS]"
CONFIG_OPTIONS = ("--deepspeed", "--deepspeed_config", "--deepspeed-config")


def main() -> None:
    # A launcher puts the rank before the script's name, and the script expects it among its own arguments.
    rank = list(takewhile(lambda word: word.startswith(("--local_rank=", "--local-rank=")), sys.argv[1:]))
    path, *arguments = sys.argv[1 + len(rank) :] or [""]
    if not os.path.isfile(path):
        sys.exit(f"there is no script {path}\n{USAGE}" if path and not path.startswith("-") else USAGE)
    sys.argv, sys.path[0] = [path, *rank, *arguments], str(Path(path).resolve().parent)
    with running(Script(named_config(arguments))):
        runpy.run_path(path, run_name="__main__")


def named_config(arguments: list[str]) -> dict[str, Any] | None:
    """The DeepSpeed config that a script's `arguments` name, or else accelerate's launcher."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(*CONFIG_OPTIONS, dest="values", action="append", nargs="?", default=[])
    values = [
        os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE"),
        *parser.parse_known_args(arguments)[0].values,
    ]
    # To some scripts --deepspeed is a flag, and to others the name of a preset.
    files = [value for value in values if value and value.endswith("json") and os.path.isfile(value)]
    return read_deepspeed_config(files[-1]) if files else None


if __name__ == "__main__":
    main()
