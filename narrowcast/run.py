"""`deepspeed --module narrowcast.run SCRIPT ARGUMENTS` runs a script that does not import narrowcast."""

import argparse
import os
import runpy
import sys
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any

from .integrations.script import Script, running
from .module_inject.settings import read_deepspeed_config

USAGE = "usage: deepspeed --module narrowcast.run (SCRIPT | -m MODULE) [ARGUMENTS]"
CONFIG_OPTIONS = ("--deepspeed", "--deepspeed_config", "--deepspeed-config")


def main() -> None:
    # A launcher puts the rank before the script's name, and the script expects it among its own arguments.
    rank = list(takewhile(lambda word: word.startswith(("--local_rank=", "--local-rank=")), sys.argv[1:]))
    words = sys.argv[1 + len(rank) :]
    is_module = words[:1] == ["-m"]
    name, *arguments = (words[1:] if is_module else words) or [""]
    if not name or name.startswith("-") or (is_module and name.startswith(".")):
        sys.exit(USAGE)
    if not (_is_importable(name) if is_module else os.path.isfile(name)):
        sys.exit(f"there is no {'module' if is_module else 'script'} {name}\n{USAGE}")
    sys.argv = [name, *rank, *arguments]
    with running(Script(named_config(arguments))):
        if is_module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = str(Path(name).resolve().parent)
            runpy.run_path(name, run_name="__main__")


def _is_importable(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except (
        ModuleNotFoundError
    ) as error:  # find_spec imports the packages around it, whose own errors are shown
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        return False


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
