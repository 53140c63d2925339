"""Time and memory of calibrating Qwen3-30B-A3B, from a few of its layers with random weights.

python benchmarks/calibration.py [--layers 6] [--tokens 131072] [--fit]

It runs the pipeline of `narrowcast quantize`, from a checkpoint on disk into another. The whole model's time
is that of the measured layers, start-up and the embeddings included, scaled to 48. The process is held to
what a 24 GB card leaves beside the CUDA context.
"""

import argparse
import gc
import resource
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import narrowcast
from narrowcast.checkpoint import LayerWriter, Pretrained, encoder_of, locked
from narrowcast.cli.text import BATCH_TOKENS
from narrowcast.injection import run_pipeline
from narrowcast.module_inject.planning import make_plan
from narrowcast.module_inject.quantizers import measure_divergences
from narrowcast.module_inject.settings import Settings
from tables import Table, add_results_option, print_header, print_row
from whole_model import qwen3_30b_a3b

ALL_LAYERS, WINDOW_TOKENS = 48, 512
MAX_GPU_BYTES = 23e9
PEAKS = "peak GPU GB", "peak host GB"


def peaks() -> list[str]:
    on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return [f"{size / 1e9:.1f}" for size in (torch.cuda.max_memory_reserved(), on_host)]


class TimedWriter(LayerWriter):
    start = 0.0

    def __call__(self, layer: nn.Module) -> None:
        super().__call__(layer)
        if hasattr(layer, "self_attn"):
            seconds, held = time.perf_counter() - self.start, torch.cuda.memory_allocated() / 1e9
            print_row([layer.self_attn.layer_idx, f"{seconds:.1f}", f"{held:.1f}", *peaks()])
            self.start += seconds


def measure(folder: Path, args: argparse.Namespace) -> None:
    pretrained = Pretrained(folder / "original")
    config = {"narrowcast": {"weights": args.weights}}
    plan = make_plan(pretrained.model, Settings.parse(config))
    tokens = torch.randint(pretrained.config.vocab_size, (args.tokens // WINDOW_TOKENS, WINDOW_TOKENS))
    batches = tokens.split(BATCH_TOKENS // WINDOW_TOKENS)

    narrowcast.inject(nn.Sequential(nn.Linear(2048, 2048, dtype=torch.bfloat16)), config)  # builds kernels
    print_header("layer", "seconds", "GPU GB kept", *PEAKS)
    start = time.perf_counter()
    if args.fit:
        measure_divergences(plan, batches[0], pretrained.loader.peek)
    with locked(folder / "quantized") as directory:
        sink = TimedWriter(plan, encoder_of("narrowcast"), directory, {})
        sink.start = time.perf_counter()
        report = run_pipeline(plan, pretrained.loader, sink, batches)
        sink.writer.commit()
    seconds = time.perf_counter() - start

    print(report.calibration)
    columns = "layers", "tokens", "seconds", "minutes for all layers", *PEAKS
    minutes = seconds / 60 * ALL_LAYERS / args.layers
    Table(args.results, "calibration", *columns).add(
        args.layers, tokens.numel(), f"{seconds:.0f}", f"{minutes:.1f}", *peaks()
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
        torch.manual_seed(0)
        # In small shards, since each passes through host memory.
        qwen3_30b_a3b(args.layers).save_pretrained(Path(folder, "original"), max_shard_size="500MB")
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction(min(MAX_GPU_BYTES / torch.cuda.mem_get_info()[1], 1.0))
        measure(Path(folder), args)


if __name__ == "__main__":
    main()
