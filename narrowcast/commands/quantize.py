"""Turn a checkpoint into a quantized one, a layer at a time."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from ..injection import PRECISIONS, checked_block, inject_from, target_of
from ..loading import load_layers, open_checkpoint
from ..module_inject.config import BLOCK, ConfigError, read_deepspeed_config
from ..module_inject.planning import Plan, Report, make_plan, size_text, stored_view
from .common import TOKENIZER_FILES

if TYPE_CHECKING:
    from ..checkpoint.directory import Directory
    from ..checkpoint.source import Source

PROCESSOR_FILES = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "normalizer.json", "source.spm", "target.spm"),
)
TEMPLATES = "additional_chat_templates"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "exit code: 0 written, 2 bad input"
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a checkpoint's directory")
    parser.add_argument("output", metavar="OUTPUT", type=Path, help="a new or empty directory")
    parser.add_argument("--config", metavar="FILE", help="a DeepSpeed config; optional if MODEL is quantized")
    parser.add_argument(
        "--format",
        choices=["narrowcast", "compressed-tensors"],
        default="narrowcast",
        help="compressed-tensors is for other servers, and takes FP8 only (default: narrowcast)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, with sizes in bytes")


def run(args: argparse.Namespace) -> int:
    from ..checkpoint.directory import locked  # needs transformers, which is optional

    with locked(args.output) as directory:  # which clears up after a run that was killed
        if directory.names():
            raise ValueError(f"{args.output} is not empty, and its files could be lost; name a new directory")
        report, size = _quantize(args, directory)

    if args.json:
        result = {"output": str(args.output), "format": args.format, "bytes_written": size}
        print(json.dumps(result | {"layers": [asdict(row) for row in report.layers]}, indent=2))
    else:
        print(report, f"wrote {size_text(size)} to {args.output}", sep="\n\n")
    return 0


def _quantize(args: argparse.Namespace, directory: "Directory") -> tuple[Report, int]:
    from ..checkpoint.saving import ENCODERS, SHARD_BYTES, by_module, describe, unsaved_keys
    from ..checkpoint.writer import Writer

    model, conversion, whole = open_checkpoint(args.model, args.config and _storage_only(args.config), _plan)
    if not (sites := [(site, step.scheme) for step in _plan(model, whole).steps for site in step.sites]):
        raise ConfigError('the config quantizes no weights; add "weights": "fp8"')
    encoder = ENCODERS[args.format](model, {s.name: (scheme, stored_view(s).shape) for s, scheme in sites})
    config, files = describe(model, encoder.quantization_config())
    writer = Writer(directory, config, _companions(conversion.checkpoint.source) | files, SHARD_BYTES)
    path_of, done = {module: path for path, module in model.named_modules()}, unsaved_keys(model)
    blanks = WeakTensorKeyDictionary()  # tied weights share one, so that the report counts them once

    def write_and_free(layer: nn.Module) -> None:
        state = layer.state_dict(prefix=f"{path_of[layer]}.".removeprefix("."))
        for own in by_module({key: tensor for key, tensor in state.items() if key not in done}):
            writer.add(encoder.encode(own))
        done.update(state)
        for module in layer.modules():
            for name, parameter in module.named_parameters(recurse=False):
                if not parameter.is_meta:
                    blank = nn.Parameter(torch.empty_like(parameter, device="meta"), False)
                    setattr(module, name, blanks.setdefault(parameter, blank))

    report = inject_from(model, whole, lambda steps: load_layers(model, conversion, write_and_free, steps))
    writer.commit()
    return report, writer.bytes


def _companions(source: "Source") -> dict[str, bytes]:
    """The tokenizer's and the processors' files, by their names."""
    from transformers.utils.hub import list_repo_templates

    if source.directory:
        templates = [path.stem for path in (source.directory / TEMPLATES).glob("*.jinja")]
    else:
        templates = list_repo_templates(source.name, local_files_only=False, revision=source.hub["revision"])
    files = (
        *TOKENIZER_FILES,
        *PROCESSOR_FILES,
        *(f"{TEMPLATES}/{name.removesuffix('.jinja')}.jinja" for name in templates),
    )
    return {file: Path(path).read_bytes() for file in files if (path := source.find(file))}


def _storage_only(file: str) -> dict[str, Any]:
    """Sharding and offloading concern whoever loads the result."""
    whole = read_deepspeed_config(file)
    block = checked_block(whole)
    if block.training == "fp8":
        raise ConfigError('"training": "fp8" keeps the weights unquantized; remove it from the config')
    precision = {key: whole[key] for key in PRECISIONS if key in whole}
    return precision | {BLOCK: block.model_copy(update={"offload_experts": None})}


def _plan(model: nn.Module, whole: dict[str, Any], *_: bool) -> Plan:
    return make_plan(model, checked_block(whole), target_of(model, whole))
