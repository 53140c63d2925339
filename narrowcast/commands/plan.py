"""Show each layer's scheme and kernel, the memory needed and the speed, without loading a weight."""

import argparse
import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from ..injection import checked_block, describe_kv_cache, engine_dtype, target_of
from ..loading import open_checkpoint
from ..module_inject.config import read_deepspeed_config
from ..module_inject.planning import (
    GPU_BYTES_PER_SECOND,
    LINK_BYTES_PER_SECOND,
    Budget,
    Memory,
    Placement,
    explain,
    find_remedies,
    make_budget,
    size_text,
)
from .common import count

DOES_NOT_FIT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "exit code: 0 fits, 1 does not fit, 2 bad input"
    parser.add_argument(
        "model", metavar="MODEL", help="a Hugging Face name, or a directory with a config.json"
    )
    parser.add_argument("--config", metavar="FILE", help="a DeepSpeed config; optional if MODEL is quantized")
    parser.add_argument("--ranks", metavar="N", type=count, default=1, help="on one host, with a GPU each")
    for name, what in (("gpu", "each GPU"), ("host", "the host")):
        parser.add_argument(
            f"--{name}-memory-gb", metavar="GB", type=_bytes, dest=name, help=f"of {what} (default: detected)"
        )
    parser.add_argument("--json", action="store_true", help="print one JSON object, with sizes in bytes")


def _bytes(gigabytes: str) -> int:
    with suppress(ValueError):
        if 0 < (size := float(gigabytes) * 1e9) < math.inf:
            return round(size)
    raise argparse.ArgumentTypeError(f"must be a positive number, not {gigabytes!r}")


def run(args: argparse.Namespace) -> int:
    model, whole, is_stored = _model_and_config(args.model, args.config)
    block = checked_block(whole)
    target = target_of(model, whole)
    device = target.device
    detected = Memory.detect(device)
    memory = Memory(args.gpu or detected.gpu, args.host or detected.host)
    case = model, block, target, Placement.of(whole, args.ranks, args.ranks), memory
    budget = make_budget(*case)
    budget = replace(budget, report=replace(budget.report, kv_cache=describe_kv_cache(model, block)))
    remedies = [] if budget.fits else find_remedies(*case, is_stored)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    if args.json:
        print(json.dumps(_as_data(budget, name, remedies), indent=2))
    else:
        print(budget.report, "", *_summary(budget, name, trains=block.training == "fp8"), sep="\n")
        print("\nthe weights fit" if budget.fits else f"\n{explain(budget.shortages, remedies)}")
    return 0 if budget.fits else DOES_NOT_FIT


def _model_and_config(name: str, file: str | None) -> tuple[nn.Module, dict[str, Any], bool]:
    # These import transformers, which is optional.
    from ..checkpoint.meta import meta_model, read_config, take_quantization
    from ..checkpoint.source import Source

    described = read_config(Source(name))
    if take_quantization(described):
        if not os.path.isdir(name):
            raise ValueError(
                f"{name} is quantized, and only its weights' files say in which layers; "
                "download it, and name its directory"
            )
        model, _, whole = open_checkpoint(name, file, lambda *_: None)
        return model, whole, True
    if file is None:
        raise ValueError(f"{name} is not quantized; give --config")
    whole = read_deepspeed_config(file)
    try:
        return meta_model(described, engine_dtype(whole)), whole, False
    except Exception as error:  # a model's constructor may raise anything on a bad config.json
        raise ValueError(f"cannot build {name}: {error}") from error


def _summary(budget: Budget, device_name: str, trains: bool) -> Iterator[str]:
    memory, ranks = budget.memory, budget.placement.ranks
    on_cpu = budget.report.device.type != "cuda"
    yield f"kernels      for this machine's {device_name}" + "; a GPU would get others" * on_cpu
    each = f" on each of {ranks} ranks" * (ranks > 1)
    if memory.gpu is None:
        yield "GPU memory   there is no GPU; to plan for one, give --gpu-memory-gb"
    else:
        cache = f", with {size_text(budget.cache)} of cached experts" * bool(budget.cache)
        yield f"GPU memory   {size_text(budget.gpu)} of {size_text(memory.gpu)}{each}{cache}"
    host = f"{size_text(budget.host_peak * ranks)} of {size_text(memory.host)}"
    host += f" ({size_text(budget.host_peak)} for each rank)" * (ranks > 1)
    later = f" while loading, then {size_text(budget.host * ranks)}" * (budget.host < budget.host_peak)
    yield f"host memory  {host}{later}"
    if trains:
        yield "             weights only: gradients, the optimizer's state and activations need far more"
        return
    yield "             weights only: activations, the KV cache and the process itself need more"
    if (speed := budget.tokens_per_second) is None:
        return
    rate = f"{speed:.2f}" if speed < 10 else f"{speed:.0f}"
    yield f"decoding     at most {rate} tokens a second at batch 1, assuming an H100:"
    traffic = size_text(budget.gpu_traffic)
    yield f"             {traffic} a token in GPU memory, at {GPU_BYTES_PER_SECOND / 1e12} TB/s"
    if budget.link_traffic:
        link = f"{size_text(budget.link_traffic)} from the host, at {LINK_BYTES_PER_SECOND / 1e9:.0f} GB/s"
        yield f"             {link}" + ", if routing is uniform" * bool(budget.cache)
    if budget.peer_traffic:
        yield f"             {size_text(budget.peer_traffic)} from other ranks, whose time is not counted"


def _as_data(budget: Budget, device_name: str, remedies: list[str]) -> dict[str, Any]:
    report = budget.report
    return {
        "fits": budget.fits,
        "remedies": remedies,
        "device": str(report.device),
        "device_name": device_name,
        "ranks": budget.placement.ranks,
        "bytes_before": report.bytes_before,
        "bytes_after": report.bytes_after,
        **({"kv_cache": report.kv_cache} if report.kv_cache else {}),
        "bytes_per_rank": {
            "gpu": budget.gpu,
            "host": budget.host,
            "host_while_loading": budget.host_peak,
            "expert_cache": budget.cache,
        },
        "bytes_available": asdict(budget.memory),
        "bytes_per_token": {
            "gpu": budget.gpu_traffic,
            "host_link": budget.link_traffic,
            "other_ranks": budget.peer_traffic,
        },
        "assumed_bytes_per_second": {"gpu": GPU_BYTES_PER_SECOND, "host_link": LINK_BYTES_PER_SECOND},
        "tokens_per_second": budget.tokens_per_second,
        "layers": [
            {key: value for key, value in asdict(row).items() if key != "relative_error"}
            for row in report.layers
        ],
    }
