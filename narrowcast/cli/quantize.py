"""Turn a checkpoint into a quantized one, a layer at a time."""

import argparse
from dataclasses import asdict, replace
from pathlib import Path

from ..injection import run_pipeline
from ..module_inject.config import ConfigError, parse_block
from ..module_inject.planning import make_plan, size_text
from ..module_inject.settings import NO_CONFIG, PRECISIONS, Settings
from .common import Result, count, gigabytes, load_tokenizer
from .fitting import Fit, as_json
from .text import check_takes_windows, make_batches, read_documents

FITTED_CONFIG = "narrowcast.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "exit code: 0 written, 2 bad input"
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a checkpoint's directory")
    parser.add_argument("output", metavar="OUTPUT", type=Path, help="a new or empty directory")
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="a DeepSpeed config; optional if MODEL is quantized, or with --fit-gb",
    )
    parser.add_argument(
        "--format",
        default="narrowcast",
        help="narrowcast (the default), or compressed-tensors for other servers, in FP8, INT4 or NVFP4",
    )
    calibration = parser.add_argument_group("calibration")
    calibration.add_argument(
        "--calibration", metavar="FILE", type=Path, help="text, or JSON Lines of text or chats"
    )
    calibration.add_argument(
        "--calibration-tokens", metavar="N", type=count, default=131072, help="at most (default: 131072)"
    )
    calibration.add_argument("--window-tokens", metavar="N", type=count, default=512, help="default: 512")
    calibration.add_argument(
        "--fit-gb", metavar="GB", type=gigabytes, help="choose each weight's format to fit this size"
    )


def run(args: argparse.Namespace) -> Result:
    from ..checkpoint import LayerWriter, Pretrained, encoder_of, locked  # needs the optional transformers

    encoder = encoder_of(args.format)
    if args.fit_gb and not args.calibration:
        raise ValueError("--fit-gb measures each weight's effect on some text; give --calibration too")
    if args.fit_gb and args.format != "narrowcast":
        raise ValueError(f"--fit-gb mixes formats, which {args.format} cannot hold; leave out one of the two")
    documents = read_documents(args.calibration) if args.calibration else None
    with locked(args.output) as directory:  # which clears up after a run that was killed
        if directory.names():
            raise ValueError(f"{args.output} is not empty, and its files could be lost; name a new directory")
        settings, pretrained = _storage_only(Settings.parse(args.config or NO_CONFIG)), Pretrained(args.model)
        if args.fit_gb and pretrained.quantization and not settings.block.requantize:
            raise ValueError(
                f"{args.model} is already quantized, so --fit-gb would round its weights twice; "
                'name its original, or give a --config with "requantize": true'
            )
        if args.fit_gb and settings.block.weights is None:
            settings = replace(settings, block=settings.block.model_copy(update={"weights": "int4"}))
        elif not args.config:
            pretrained.check_is_quantized()
        # The first plan finds the config's errors before the download, which may then untie weights.
        if not (plan := make_plan(pretrained.model, settings, pretrained.schemes)).steps:
            raise ConfigError('the config quantizes no weights; add "weights": "fp8"')
        if args.fit_gb:
            Fit(plan, args.fit_gb)
        batches = None
        if documents:
            tokenizer = load_tokenizer(pretrained.repository)
            batches = make_batches(documents, tokenizer, args.calibration_tokens, args.window_tokens)
            check_takes_windows(pretrained.model, batches[0].shape[1], needs_head=bool(args.fit_gb))
        plan = make_plan(pretrained.model, settings, pretrained.loader.schemes)
        files = pretrained.repository.companions()
        if args.fit_gb and batches:
            config = Fit(plan, args.fit_gb).config(batches[0], pretrained.loader.peek)
            plan = make_plan(plan.model, replace(settings, block=parse_block(config)), plan.stored)
            files[FITTED_CONFIG] = as_json(config)
        sink = LayerWriter(plan, encoder, directory, files)
        report = run_pipeline(plan, pretrained.loader, sink, batches)
        sink.writer.commit()

    data = {"output": str(args.output), "format": args.format, "bytes_written": sink.writer.bytes}
    data |= {"calibration": asdict(report.calibration)} if report.calibration else {}
    lines = [report, "", f"wrote {size_text(sink.writer.bytes)} to {args.output}"]
    if args.fit_gb:
        lines.append(f"the chosen formats are the rules in {args.output / FITTED_CONFIG}")
    return Result(data | {"layers": [asdict(row) for row in report.layers]}, lines)


def _storage_only(settings: Settings) -> Settings:
    """Sharding and offloading concern whoever loads the result."""
    if settings.block.training == "fp8":
        raise ConfigError('"training": "fp8" keeps the weights unquantized; remove it from the config')
    precision = {key: settings.get(key) for key in PRECISIONS}
    return Settings(precision, settings.block.model_copy(update={"offload_experts": None}))
