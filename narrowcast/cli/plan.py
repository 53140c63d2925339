"""Show each layer's scheme and kernel, whether a job fits and its speed, without loading a weight."""

import argparse
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import Any

import torch

from ..injection import describe_kv_cache
from ..module_inject.planning import (
    GPUS,
    Budget,
    Exchanges,
    Gpu,
    Link,
    Memory,
    Placement,
    Plan,
    count_exchanges,
    explain,
    find_remedies,
    make_budget,
    make_plan,
    plan_split,
    size_text,
)
from ..module_inject.settings import NO_CONFIG, Settings
from ..ops.runtime import absent_gpu
from .common import Result, count, gigabytes
from .job_options import add_job_options, read_job

LATENCY_US = 10  # assumed; benchmarks/parallel.py measures it
PARTS = {
    "kv_cache": "KV cache",
    "adapters": "adapters",
    "gradients": "gradients",
    "optimizer_state": "optimizer's state",
    "zero_buffers": "ZeRO's buffers",
    "activations": "activations",
    "optimizer_step": "more for the optimizer's step",
}
# Where these are installed, transformers calls their kernels, which need real tensors.
KERNEL_PACKAGES = ("causal_conv1d", "fla", "mamba_ssm")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "exit code: 0 fits, 1 does not fit, 2 bad input"
    parser.add_argument(
        "model", metavar="MODEL", help="a Hugging Face name, or a directory with a config.json"
    )
    parser.add_argument("--config", metavar="FILE", help="a DeepSpeed config; optional if MODEL is quantized")
    parser.add_argument("--ranks", metavar="N", type=count, help="on one host, with a GPU each")
    parser.add_argument(
        "--gpu", type=str.lower, choices=GPUS, metavar="NAME", help=f"plan for one of: {', '.join(GPUS)}"
    )
    for name, what in (("gpu", "each GPU"), ("host", "the host")):
        parser.add_argument(
            f"--{name}-memory-gb",
            metavar="GB",
            type=gigabytes,
            dest=f"{name}_bytes",
            help=f"of {what} (default: detected)",
        )
    add = parser.add_argument_group("the link between the ranks of a split model").add_argument
    add(
        "--link-gb-per-second",
        metavar="GB",
        type=gigabytes,
        help="out of a rank (default: NVLink's, or PCIe's)",
    )
    add(
        "--link-latency-us", metavar="N", type=count, default=LATENCY_US, help="of a collective (default: 10)"
    )
    add_job_options(parser)


def run(args: argparse.Namespace) -> Result:
    for package in filter(find_spec, set(KERNEL_PACKAGES) - sys.modules.keys()):
        sys.modules[package] = None  # type: ignore[assignment]
    from ..footprint import Training, estimate, find_job_remedies  # needs transformers, which is optional

    named = GPUS.get(args.gpu)
    plan = _plan(args.model, args.config, absent_gpu(named.is_hopper) if named else None)
    detected = Memory.detect(torch.device("cpu") if named else plan.device)
    gpu_bytes = args.gpu_bytes or (named.memory if named else detected.gpu)
    memory = Memory(gpu_bytes, args.host_bytes or detected.host)
    group = plan.settings.parallelism.size if plan.settings.parallelism else 1
    if (ranks := args.ranks or group) % group:
        raise ValueError(f"--ranks is {ranks}, but {plan.settings.parallelism} needs a multiple of {group}")
    placement = Placement.of(plan.settings, ranks, ranks)

    job = read_job(args, plan, ranks)
    job_memory, trains = estimate(plan, job) if job else None, isinstance(job, Training)
    budget = make_budget(plan, placement, memory, job_memory)
    device = torch.device("cuda") if named else plan.device
    budget = replace(budget, report=replace(budget.report, kv_cache=describe_kv_cache(plan), device=device))
    remedies = []
    if not budget.fits:
        remedies += find_job_remedies(plan, job, placement, memory) if job else []
        remedies += find_remedies(plan, placement, memory, job_memory, trains)

    name = named.name if named else torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    timed, split = named or GPUS["h100"], plan_split(plan)
    bandwidth = args.link_gb_per_second or timed.nvlink_bytes_per_second or timed.link_bytes_per_second
    link, exchanges = Link(bandwidth, args.link_latency_us / 1e6), None
    if split and isinstance(job, Training):  # of a micro-batch
        exchanges = count_exchanges(split, job.batch * job.length, 1 + job.gradient_checkpointing, True)
    elif split:  # of decoding one token
        exchanges = count_exchanges(split, 1)
    speed = budget.tokens_per_second(timed, exchanges.seconds(link) if exchanges and not trains else 0.0)

    data = {"fits": budget.fits, "remedies": remedies, "device_name": name, "job": job and asdict(job)}
    data |= {"tokens_per_second": speed} | _budget_data(budget, timed)
    whose = "the" if named else "this machine's"
    kernels = f"kernels      for {whose} {name}" + "; for a GPU's, give --gpu" * (device.type != "cuda")
    lines = [budget.report, "", kernels, *_memory_lines(budget, job)]
    if speed is not None and not trains and plan.settings.block.training != "fp8":  # it generates on a GPU
        data["bytes_available"] = asdict(memory) | {"pool": budget.max_pool}
        lines += _generation_lines(budget, timed, speed)
    if exchanges:
        data["exchanges"] = exchanges._asdict() | {"seconds": exchanges.seconds(link), "link": link._asdict()}
        lines += _exchange_lines(exchanges, link, trains)
    fits = "the job fits" if job else "the weights fit"
    lines += ["", fits if budget.fits else explain(budget.shortages, remedies, bool(job))]
    return Result(data, lines, failed=not budget.fits)


def _plan(name: str, file: str | None, device: torch.device | None) -> Plan:
    from ..checkpoint import Pretrained  # these need transformers, which is optional
    from ..integrations.transformers.models import meta_model

    settings, pretrained = Settings.parse(file or NO_CONFIG), Pretrained(name)
    if pretrained.quantization:
        if not os.path.isdir(name):
            raise ValueError(
                f"{name} is quantized, and only its weights' files say in which layers; "
                "download it, and name its directory"
            )
        return make_plan(pretrained.model, settings, pretrained.schemes, device)
    if file is None:
        raise ValueError(f"{name} is not quantized; give --config")
    try:
        model = meta_model(pretrained.config, settings.dtype)
    except Exception as error:  # a model's constructor may raise anything on a bad config.json
        raise ValueError(f"cannot build {name}: {error}") from error
    return make_plan(model, settings, device=device)


def _memory_lines(budget: Budget, job: object) -> Iterator[str]:
    memory, ranks = budget.memory, budget.placement.ranks
    if job:
        yield f"job          {job}"
    host = f"{size_text(budget.host_peak * ranks)} of {size_text(memory.host)}"
    host += f" ({size_text(budget.host_peak)} for each rank)" * (ranks > 1)
    later = f" while loading, then {size_text(budget.host * ranks)}" * (budget.host < budget.host_peak)
    yield f"host memory  {host}{later}"
    if memory.gpu is None:
        yield "GPU memory   there is no GPU, so the host holds it all; to plan for one, give --gpu"
    else:
        each = f" on each of {ranks} ranks" * (ranks > 1)
        cache = f", with {size_text(budget.cache)} of cached experts" * bool(budget.cache)
        yield f"GPU memory   {size_text(budget.gpu)} of {size_text(memory.gpu)}{each}{cache}"
    if not job:
        yield "             weights only: a job, such as one of a given --length, needs more"
        return
    whole = budget.host - budget.job.host if memory.gpu is None else budget.gpu
    yield f"{size_text(whole - sum(budget.job.gpu.values())):>22}  weights"
    yield from (f"{size_text(size):>22}  {PARTS[part]}" for part, size in budget.job.gpu.items() if size)


def _exchange_lines(exchanges: Exchanges, link: Link, trains: bool) -> Iterator[str]:
    step = "a micro-batch, besides ZeRO's" if trains else "of each token's time"
    yield f"exchanges    {1e3 * exchanges.seconds(link):.2f} ms {step}. Modelled, not measured:"
    sent = f"{size_text(exchanges.bytes_sent)} from each rank at {link.bytes_per_second / 1e9:g} GB/s"
    yield f"             {exchanges.collectives} collectives of {link.latency * 1e6:g} us, and {sent}"


def _generation_lines(budget: Budget, gpu: Gpu, speed: float) -> Iterator[str]:
    if limit := budget.max_pool:
        yield f"KV cache     generation's pool of pages takes what a call can use, up to {size_text(limit)}"
    rate = f"{speed:.2f}" if speed < 10 else f"{speed:.0f}"
    yield f"decoding     at most {rate} tokens a second at batch 1, with the bandwidth of the {gpu.name}:"
    traffic = size_text(budget.gpu_traffic)
    yield f"             {traffic} a token in GPU memory, at {gpu.bytes_per_second / 1e12} TB/s"
    if budget.link_traffic:
        link = (
            f"{size_text(budget.link_traffic)} from the host, at {gpu.link_bytes_per_second / 1e9:.0f} GB/s"
        )
        yield f"             {link}" + ", if routing is uniform" * bool(budget.cache)
    if budget.peer_traffic:
        yield f"             {size_text(budget.peer_traffic)} from other ranks, whose time is not counted"


def _budget_data(budget: Budget, gpu: Gpu) -> dict[str, Any]:
    report = budget.report
    return {
        "device": str(report.device),
        "ranks": budget.placement.ranks,
        "bytes_before": report.bytes_before,
        "bytes_after": report.bytes_after,
        **({"kv_cache": report.kv_cache} if report.kv_cache else {}),
        "bytes_per_rank": {
            "gpu": budget.gpu,
            "host": budget.host,
            "host_while_loading": budget.host_peak,
            "expert_cache": budget.cache,
            **budget.job.gpu,
        },
        "bytes_available": asdict(budget.memory),
        "bytes_per_token": {
            "gpu": budget.gpu_traffic,
            "host_link": budget.link_traffic,
            "other_ranks": budget.peer_traffic,
        },
        "assumed_bytes_per_second": {"gpu": gpu.bytes_per_second, "host_link": gpu.link_bytes_per_second},
        "layers": [
            {key: value for key, value in asdict(row).items() if key != "relative_error"}
            for row in report.layers
        ],
    }
