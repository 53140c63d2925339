"""What verifying digests adds to loading a quantized checkpoint that is in the page cache.

python benchmarks/load_digests.py [--model NAME] [--weights fp8] [--runs 9]
"""

import argparse
import gc
import itertools
import statistics
import tempfile
import time
from contextlib import nullcontext
from unittest import mock

import narrowcast
from narrowcast.checkpoint import digests, reader

CLOCKS = {"wall": time.perf_counter, "CPU": time.process_time}


def load(folder: str, verifies: bool) -> dict[str, float]:
    """Without digests, it takes the path of a version 1 checkpoint."""
    no_digests = mock.patch.object(digests, "from_metadata", lambda _: {})
    not_required = mock.patch.object(reader.Checkpoint, "require_digests")
    gc.collect()
    with nullcontext() if verifies else no_digests, not_required:
        starts = {name: clock() for name, clock in CLOCKS.items()}
        model = narrowcast.from_pretrained(folder)
        seconds = {name: clock() - starts[name] for name, clock in CLOCKS.items()}
    del model
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--weights", default="fp8")
    parser.add_argument("--runs", type=int, default=9, help="of each kind, in turn")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        narrowcast.from_pretrained(args.model, {"narrowcast": {"weights": args.weights}}).save_pretrained(
            folder
        )
        load(folder, True)
        runs: dict[bool, list[dict[str, float]]] = {False: [], True: []}
        for index in range(args.runs):
            for verifies in (False, True) if index % 2 else (True, False):
                runs[verifies].append(load(folder, verifies))
    for name, summary in itertools.product(CLOCKS, (min, statistics.median)):
        without, verified = (summary(run[name] for run in runs[verifies]) for verifies in runs)
        change = f"{without:.2f} s without digests, {verified:.2f} s with ({verified / without - 1:+.1%})"
        print(f"{summary.__name__} {name} time: {change}")
