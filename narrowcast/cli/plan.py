"""Show each layer's scheme and kernel, the memory needed and the speed, without loading a weight."""

import argparse
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import torch

from ..injection import describe_kv_cache
from ..module_inject.planning import (
    GPU_BYTES_PER_SECOND,
    LINK_BYTES_PER_SECOND,
    Budget,
    Memory,
    Placement,
    Plan,
    explain,
    find_remedies,
    make_budget,
    make_plan,
    size_text,
)
from ..module_inject.settings import NO_CONFIG, Settings
from .common import count, gigabytes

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
            f"--{name}-memory-gb",
            metavar="GB",
            type=gigabytes,
            dest=name,
            help=f"of {what} (default: detected)",
        )


def run(args: argparse.Namespace) -> int:
    plan = _plan(args.model, args.config)
    device, detected = plan.device, Memory.detect(plan.device)
    memory = Memory(args.gpu or detected.gpu, args.host or detected.host)
    placement = Placement.of(plan.settings, args.ranks, args.ranks)
    budget = make_budget(plan, placement, memory)
    budget = replace(budget, report=replace(budget.report, kv_cache=describe_kv_cache(plan)))
    remedies = [] if budget.fits else find_remedies(plan, placement, memory)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    if args.json:
        print(json.dumps(_as_data(budget, name, remedies), indent=2))
    else:
        print(
            budget.report, "", *_summary(budget, name, trains=plan.settings.block.training == "fp8"), sep="\n"
        )
        print("\nthe weights fit" if budget.fits else f"\n{explain(budget.shortages, remedies)}")
    return 0 if budget.fits else DOES_NOT_FIT


def _plan(name: str, file: str | None) -> Plan:
    from ..checkpoint import Pretrained  # these need transformers, which is optional
    from ..integrations.transformers.models import meta_model

    settings, pretrained = Settings.parse(file or NO_CONFIG), Pretrained(name)
    if pretrained.quantization:
        if not os.path.isdir(name):
            raise ValueError(
                f"{name} is quantized, and only its weights' files say in which layers; "
                "download it, and name its directory"
            )
        return make_plan(pretrained.model, settings, pretrained.schemes)
    if file is None:
        raise ValueError(f"{name} is not quantized; give --config")
    try:
        model = meta_model(pretrained.config, settings.dtype)
    except Exception as error:  # a model's constructor may raise anything on a bad config.json
        raise ValueError(f"cannot build {name}: {error}") from error
    return make_plan(model, settings)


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
