"""Time and memory of calibrating Qwen3-30B-A3B, from a few of its layers with random weights.

python benchmarks/calibration.py [--layers 6] [--tokens 131072] [--fit]

It runs the pipeline of `narrowcast quantize`, from a checkpoint on disk into another. The whole model's time
is that of the measured layers, start-up and the embeddings included, scaled to 48.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import torch
from load_memory import resident_bytes

import narrowcast
from narrowcast.checkpoint import LayerWriter, Pretrained, encoder_of, locked
from narrowcast.cli.text import BATCH_TOKENS
from narrowcast.injection import run_pipeline
from narrowcast.module_inject.planning import make_plan
from narrowcast.module_inject.quantizers import measure_divergences
from narrowcast.module_inject.settings import Settings
from tables import Table, add_results_option
from whole_model import qwen3_30b_a3b

ALL_LAYERS, WINDOW_TOKENS = 48, 512


def write_checkpoint(layers: int, folder: Path) -> None:
    torch.manual_seed(0)
    qwen3_30b_a3b(layers).save_pretrained(folder)


def measure(folder: Path, args: argparse.Namespace) -> None:
    pretrained = Pretrained(folder / "original")
    config = {"narrowcast": {"weights": args.weights}}
    plan = make_plan(pretrained.model, Settings.parse(config))
    tokens = torch.randint(pretrained.config.vocab_size, (args.tokens // WINDOW_TOKENS, WINDOW_TOKENS))
    batches = tokens.split(BATCH_TOKENS // WINDOW_TOKENS)

    narrowcast.inject(
        torch.nn.Sequential(torch.nn.Linear(2048, 2048, dtype=torch.bfloat16)), config
    )  # builds the kernels
    start = time.perf_counter()
    if args.fit:
        measure_divergences(plan, batches[0], pretrained.loader.peek)
    with locked(folder / "quantized") as directory:
        sink = LayerWriter(plan, encoder_of("narrowcast"), directory, {})
        report = run_pipeline(plan, pretrained.loader, sink, batches)
        sink.writer.commit()
    seconds = time.perf_counter() - start

    print(report.calibration)
    columns = "layers", "tokens", "seconds", "minutes for all layers", "peak GPU GB", "peak host GB"
    sizes = (f"{size / 1e9:.1f}" for size in (torch.cuda.max_memory_reserved(), resident_bytes("VmHWM")))
    minutes = seconds / 60 * ALL_LAYERS / args.layers
    Table(args.results, "calibration", *columns).add(
        args.layers, tokens.numel(), f"{seconds:.0f}", f"{minutes:.1f}", *sizes
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=131072)
    parser.add_argument("--weights", default="int4")
    parser.add_argument("--fit", action="store_true", help="also take the measurements of --fit-gb")
    add_results_option(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, whose memory does not count.
        arguments = args.layers, Path(folder, "original")
        writer = multiprocessing.get_context("spawn").Process(target=write_checkpoint, args=arguments)
        writer.start()
        writer.join()
        measure(Path(folder), args)


if __name__ == "__main__":
    main()
