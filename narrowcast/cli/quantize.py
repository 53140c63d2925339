"""Turn a checkpoint into a quantized one, a layer at a time."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from ..injection import run_pipeline
from ..module_inject.config import ConfigError
from ..module_inject.planning import make_plan, size_text
from ..module_inject.settings import NO_CONFIG, PRECISIONS, Settings
from .calibration_file import make_batches, read_documents
from .common import count, load_tokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "exit code: 0 written, 2 bad input"
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a checkpoint's directory")
    parser.add_argument("output", metavar="OUTPUT", type=Path, help="a new or empty directory")
    parser.add_argument("--config", metavar="FILE", help="a DeepSpeed config; optional if MODEL is quantized")
    parser.add_argument(
        "--format",
        default="narrowcast",
        help="narrowcast (the default), or compressed-tensors for other servers, in FP8 only",
    )
    calibration = parser.add_argument_group("calibration")
    calibration.add_argument(
        "--calibration", metavar="FILE", type=Path, help="text, or JSON Lines of text or chats"
    )
    calibration.add_argument(
        "--calibration-tokens", metavar="N", type=count, default=131072, help="at most (default: 131072)"
    )
    calibration.add_argument("--window-tokens", metavar="N", type=count, default=512, help="default: 512")


def run(args: argparse.Namespace) -> int:
    from ..checkpoint import LayerWriter, Pretrained, encoder_of, locked  # needs the optional transformers

    encoder = encoder_of(args.format)
    documents = read_documents(args.calibration) if args.calibration else None
    with locked(args.output) as directory:  # which clears up after a run that was killed
        if directory.names():
            raise ValueError(f"{args.output} is not empty, and its files could be lost; name a new directory")
        settings, pretrained = _storage_only(Settings.parse(args.config or NO_CONFIG)), Pretrained(args.model)
        if not args.config:
            pretrained.check_is_quantized()
        # The first plan finds the config's errors before the download, which may then untie weights.
        if not make_plan(pretrained.model, settings, pretrained.schemes).steps:
            raise ConfigError('the config quantizes no weights; add "weights": "fp8"')
        batches = None
        if documents:
            tokenizer = load_tokenizer(pretrained.repository)
            batches = make_batches(documents, tokenizer, args.calibration_tokens, args.window_tokens)
        plan = make_plan(pretrained.model, settings, pretrained.loader.schemes)
        sink = LayerWriter(plan, encoder, directory, pretrained.repository)
        report = run_pipeline(plan, pretrained.loader, sink, batches)
        sink.writer.commit()
    size = sink.writer.bytes

    if args.json:
        result = {"output": str(args.output), "format": args.format, "bytes_written": size}
        result |= {"calibration": asdict(report.calibration)} if report.calibration else {}
        print(json.dumps(result | {"layers": [asdict(row) for row in report.layers]}, indent=2))
    else:
        print(report, f"wrote {size_text(size)} to {args.output}", sep="\n\n")
    return 0


def _storage_only(settings: Settings) -> Settings:
    """Sharding and offloading concern whoever loads the result."""
    if settings.block.training == "fp8":
        raise ConfigError('"training": "fp8" keeps the weights unquantized; remove it from the config')
    precision = {key: settings.get(key) for key in PRECISIONS}
    return Settings(precision, settings.block.model_copy(update={"offload_experts": None}))
