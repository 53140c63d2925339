"""Peak host memory of narrowcast.from_pretrained, above that of the imports.

python benchmarks/load_memory.py [--model NAME] [--weights fp6] [--depth 10]
"""

import argparse
import json
import re
import tempfile
import time
from pathlib import Path

from transformers import AutoConfig

import narrowcast
from narrowcast.checkpoint.reader import FLOATS
from narrowcast.integrations.transformers.models import meta_model

ALLOWANCE = 1e9


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def write_deeper_model(name: str, depth: int, folder: Path) -> None:
    """Its weights are zeros, in a sparse file that takes no room on disk."""
    config = AutoConfig.from_pretrained(name)
    config.num_hidden_layers *= depth
    config.save_pretrained(folder)
    types, header, end = {dtype: kind for kind, dtype in FLOATS.items()}, {}, 0
    for key, weight in meta_model(config).named_parameters():
        start, end = end, end + weight.nbytes
        header[key] = {"dtype": types[weight.dtype], "shape": weight.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def measure(name: str, weights: str) -> None:
    config = {"narrowcast": {"weights": weights}}
    imports, start = resident_bytes("VmRSS"), time.perf_counter()
    model = narrowcast.from_pretrained(name, config)
    peak, seconds = resident_bytes("VmHWM") - imports, time.perf_counter() - start
    report = narrowcast.inject(model, config)
    sizes = {"checkpoint": report.bytes_before, "quantized": report.bytes_after, "peak": peak}
    print(*(f"{label} {size / 1e9:.2f} GB," for label, size in sizes.items()), f"{seconds:.0f} s")
    if peak > report.bytes_after + ALLOWANCE:
        raise SystemExit(f"the peak is over {ALLOWANCE / 1e9:.0f} GB above the quantized size")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--weights", default="fp6")
    parser.add_argument("--depth", type=int, help="load a synthetic model with this many times the layers")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.depth:
            write_deeper_model(args.model, args.depth, Path(folder))
        measure(folder if args.depth else args.model, args.weights)
