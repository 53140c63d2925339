"""The `narrowcast` command. A subcommand is a module with `add_arguments`, `run` and a docstring."""

import argparse
import json
from collections.abc import Sequence
from typing import NoReturn

from . import build, doctor, evaluate, plan, quantize

COMMANDS = {"plan": plan, "quantize": quantize, "eval": evaluate, "doctor": doctor, "build": build}
BAD_INPUT = 2
INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"{self.prog}: {' '.join(message.split())}\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="narrowcast", description="Quantized Linear and MoE layers for DeepSpeed.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object")
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        result = args.run(args)
        print(json.dumps(result.data, indent=2) if args.json else "\n".join(map(str, result.lines)))
        return int(result.failed)
    except (ValueError, OSError, ImportError, MemoryError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        return INTERRUPTED
