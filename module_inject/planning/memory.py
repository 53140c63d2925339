"""Predicts a model's memory and decode speed from the shapes of its weights, and refuses what cannot fit.

Loading counts the weights alone, so that nothing which could run is refused. `narrowcast plan` adds a job.
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ...ops.moe import MAX_EXPERTS
from ...ops.quant import ceil_div, get_format
from ..config import BLOCK, ConfigError, Offload, Scheme, parse_block
from ..layers import QuantizedExperts
from ..settings import EXPERT_PARALLEL, TENSOR_PARALLEL, Parallelism, Settings
from .gpus import Gpu
from .offload import auto_cache_bytes, check_offload, gpu_memory
from .plan import Plan, make_plan
from .report import Report, Row, size_text, step_row
from .split import plan_split, sizes_that_divide

HEADROOM_SHARE, HEADROOM_BYTES = 0.15, 3 * 2**30  # for a prefill's activations, the logits and the graphs
NARROWER_FORMATS = ("fp8", "fp6_e2m3", "nvfp4", "fp4", "int4")  # most accurate first
MAX_ADDED_RANKS = 15


class DoesNotFitError(MemoryError):
    """The weights alone exceed the memory. None has been read."""


@dataclass(frozen=True)
class Memory:
    """The bytes that may be used."""

    gpu: int | None  # by each rank; None without a GPU
    host: int  # by all the ranks of a host together

    @classmethod
    def detect(cls, device: torch.device) -> "Memory":
        return cls(gpu_memory(device)[0] if device.type == "cuda" else None, _host_memory())


@dataclass(frozen=True)
class Placement:
    """Where the parameters are put."""

    ranks: int = 1
    ranks_per_host: int = 1
    sharded: bool = False
    offloaded: bool = False  # the shards, to the host
    on_nvme: bool = False  # the codes among them, further on
    parallelism: Parallelism | None = None  # by which narrowcast splits them instead
    offload_experts: Offload | None = None

    @classmethod
    def of(cls, settings: Settings, ranks: int, ranks_per_host: int) -> "Placement":
        offloaded, on_nvme = settings.offload in ("cpu", "nvme"), settings.offload == "nvme"
        sharded, experts = settings.stage == 3, settings.block.offload_experts
        return cls(ranks, ranks_per_host, sharded, offloaded, on_nvme, settings.parallelism, experts)

    def grown(self, ranks: int) -> "Placement":
        """With so many more ranks on this host."""
        return replace(self, ranks=self.ranks + ranks, ranks_per_host=self.ranks_per_host + ranks)


def pool_limit(free: float) -> int:
    """The most that generation's pool takes of a GPU's `free` bytes."""
    return int(free - max(HEADROOM_SHARE * free, min(HEADROOM_BYTES, free / 2)))


class Footprint(NamedTuple):
    """The bytes that a job takes on one rank, besides the model's weights."""

    gpu: Mapping[str, int] = {}  # by what they hold
    host: int = 0


JobMemory = Callable[[Placement], Footprint]


@dataclass(frozen=True)
class Budget:
    """The memory that one rank needs, and the traffic for one token at batch 1."""

    report: Report
    placement: Placement
    memory: Memory
    gpu: int
    host: int
    host_peak: int  # until the engine starts
    cache: int  # of experts; part of `gpu`
    job: Footprint  # part of `gpu` and `host`
    gpu_traffic: int
    link_traffic: int  # from the host
    peer_traffic: int  # from other ranks

    @property
    def max_pool(self) -> int:
        """The bytes up to which generation's pool of pages may grow, beside the weights."""
        return pool_limit(max((self.memory.gpu or 0) - self.gpu + sum(self.job.gpu.values()), 0))

    @property
    def shortages(self) -> list[str]:
        ranks = self.placement.ranks_per_host
        needs = [
            ("GPU memory", self.gpu, self.memory.gpu or 0),
            ("host memory" + f" for {ranks} ranks" * (ranks > 1), self.host_peak * ranks, self.memory.host),
        ]
        if self.memory.gpu is not None and self.gpu <= self.memory.gpu:
            needs.append(("KV cache in the pool of pages", self.job.gpu.get("kv_cache", 0), self.max_pool))
        return [
            f"{size_text(needed)} of {what} ({size_text(there)} is available)"
            for what, needed, there in needs
            if needed > there
        ]

    @property
    def fits(self) -> bool:
        return not self.shortages

    def tokens_per_second(self, gpu: Gpu, exchange_seconds: float = 0.0) -> float | None:
        """The time in which ZeRO-3 gathers weights from other ranks is left out."""
        if self.memory.gpu is None:
            return None
        reading = self.gpu_traffic / gpu.bytes_per_second + self.link_traffic / gpu.link_bytes_per_second
        return 1 / (reading + exchange_seconds)


class _Tensor(NamedTuple):
    """A parameter, as it will be after injection."""

    module: str
    length: int
    itemsize: int
    share_read: float  # for each token
    packed_experts: int = 0  # how many, if it holds quantized experts

    def size(self, shards: int = 1) -> int:
        return ceil_div(self.length, shards) * self.itemsize  # ZeRO-3 pads the last shard


class _Forecast(NamedTuple):
    report: Report
    tensors: list[_Tensor]


def make_budget(plan: Plan, placement: Placement, memory: Memory, job: JobMemory | None = None) -> Budget:
    """Predicts the memory of a plan whose model is not yet quantized, and may be on the meta device."""
    return _place(_forecast(plan, placement.parallelism), placement, memory, job)


def forecast_report(plan: Plan) -> Report:
    return _forecast(plan, None).report


def check_fits(plan: Plan, placement: Placement, memory: Memory) -> None:
    if shortages := make_budget(plan, placement, memory).shortages:
        raise DoesNotFitError(explain(shortages, find_remedies(plan, placement, memory)))


def explain(shortages: list[str], remedies: list[str], is_job: bool = False) -> str:
    subject = "the job does not fit: it needs" if is_job else "the weights do not fit: they need"
    problem = f"{subject} {' and '.join(shortages)}"
    if not remedies:
        changes = "single change" if is_job else "narrower format, offloading or sharding"
        return f"{problem}. No {changes} is enough"
    return "\n  ".join([f"{problem}. {'It fits' if is_job else 'They fit'} with any one of:", *remedies])


def find_remedies(
    plan: Plan, placement: Placement, memory: Memory, job: JobMemory | None = None, trains: bool = False
) -> list[str]:
    """For each kind of change to the weights' settings, the mildest with which they and the job fit."""
    trains = trains or bool(plan.settings.block.training)
    forecasts = {"": _forecast(plan, placement.parallelism)} | dict(_narrower_formats(plan, placement))

    def fits(format_text: str, placement: Placement) -> bool:
        return _place(forecasts[format_text], placement, memory, job).fits

    enough = [text for text in forecasts if fits(text, placement)]
    remedies = [*islice(_wider_splits(plan, placement, memory, job, trains), 1), *enough[:1]]
    if placement.parallelism:  # which goes with neither ZeRO-3 nor offloading
        return remedies
    for moves in _moves(forecasts[""], placement, memory, trains):
        choices = product((text for text in forecasts if text not in enough), moves)
        working = ((move, text) for text, move in choices if fits(text, moves[move]))
        remedies += [" and ".join(filter(None, parts)) for parts in islice(working, 1)]
    on_nvme = replace(placement, sharded=True, offloaded=True, on_nvme=True, offload_experts=None)
    if not remedies and not trains and fits("", on_nvme):  # the slowest by far
        return ['"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": "..."}}']
    return remedies


def _narrower_formats(plan: Plan, placement: Placement) -> Iterator[tuple[str, _Forecast]]:
    block = plan.settings.block
    present = [block.weights] if block.weights else [scheme.weights for scheme in plan.stored.values()]
    bits = max((get_format(name).bits for name in set(present)), default=math.inf)
    for name in () if block.training == "fp8" else NARROWER_FORMATS:
        if get_format(name).bits < bits:
            keys = {"weights": name} | ({"requantize": True} if plan.stored else {})
            with suppress(ConfigError):  # the config's kernel or group size may rule out the format
                changed = replace(
                    plan.settings, block=parse_block({BLOCK: block.model_dump(exclude_unset=True) | keys})
                )
                replanned = make_plan(plan.model, changed, plan.stored, plan.device)
                yield json.dumps(keys)[1:-1], _forecast(replanned, placement.parallelism)


def _wider_splits(
    plan: Plan, placement: Placement, memory: Memory, job: JobMemory | None, trains: bool
) -> Iterator[str]:
    """Those that fit. The job is counted as it is now, though its share may shrink too."""
    settings = plan.settings
    if placement.sharded or settings.block.offload_experts or settings.block.training == "fp8":
        return
    trains = trains or "optimizer" in settings.deepspeed or settings.stage in (1, 2)
    present = placement.parallelism or Parallelism(EXPERT_PARALLEL if trains else TENSOR_PARALLEL, 1)
    for size in sizes_that_divide(plan, present.key):
        if not present.size < size <= placement.ranks + MAX_ADDED_RANKS + 1:
            continue
        wider = replace(placement.grown(-placement.ranks % size), parallelism=present._replace(size=size))
        with suppress(ConfigError):  # there is nothing to split, or a kernel does not take the shards
            if make_budget(plan, wider, memory, job).fits:
                yield f"{wider.ranks} ranks with " * (wider.ranks > placement.ranks) + str(wider.parallelism)


def _moves(
    forecast: _Forecast, now: Placement, memory: Memory, trains: bool
) -> Iterator[dict[str, Placement]]:
    """Each way to move weights elsewhere: its settings, mildest first, and what they come to."""
    if (
        memory.gpu is not None
        and 0 < max(t.packed_experts for t in forecast.tensors) <= MAX_EXPERTS
        and not trains
    ):
        most = min(memory.gpu, forecast.report.bytes_after) // 10**9
        sizes: list[Any] = ["auto", *range(most, -1, -1)]  # a job may need more than "auto" leaves it
        caches = {json.dumps({"gpu_cache_gb": size}): Offload(gpu_cache_gb=size) for size in sizes}
        yield {f'"offload_experts": {text}': replace(now, offload_experts=caches[text]) for text in caches}
    stage_3 = ['"zero_optimization": {"stage": 3}'] * (not now.sharded)
    yield {
        " with ".join([f"{now.ranks + added} ranks"] * bool(added) + stage_3): replace(
            now.grown(added), sharded=True
        )
        for added in range(MAX_ADDED_RANKS + 1)
    }
    if memory.gpu is not None:
        to_host = '"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}'
        yield {to_host: replace(now, sharded=True, offloaded=True)}
        yield {"no offloading": replace(now, offloaded=False, offload_experts=None)}


def _forecast(plan: Plan, parallelism: Parallelism | None) -> _Forecast:
    """What one rank holds, before ZeRO shards it."""
    split = plan_split(plan, parallelism) if parallelism else None
    plan, cuts = (split.plan, split.cuts) if split else (plan, {})
    model, dtype = plan.model, plan.settings.dtype
    if plan.settings.block.offload_experts:
        check_offload(plan.steps)
    experts = {id(site.module) for site in plan.sites.values() if issubclass(site.kind, QuantizedExperts)}
    head = getattr(getattr(model, "get_output_embeddings", lambda: None)(), "weight", None)
    rows, tensors, before = [], [], 0
    first_names = dict(model.named_parameters())
    for name, parameter in model.named_parameters(remove_duplicate=False):
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        is_expert, share = id(module) in experts, 1.0
        if is_expert and parameter.ndim > 1:
            share = min(routed_experts(model) / len(parameter), 1)
        elif isinstance(module, nn.Embedding) and parameter is not head:
            share = 1 / len(parameter)

        cast = dtype if dtype and parameter.is_floating_point() else parameter.dtype
        slicing = cuts[module].slicings.get(attribute) if module in cuts else None
        unquantized = _Tensor(
            path, parameter.numel() // (slicing.count if slicing else 1), cast.itemsize, share
        )
        if why := plan.left_alone.get(name):
            rows.append(Row(name, unquantized.size(), unquantized.size(), note=why))
        if name not in first_names:  # tied, so counted already
            continue
        before += unquantized.size()
        own, step = [unquantized], plan.step_of.get(name)
        if step and not step.trained:
            shape = slicing.shard_shape(step.site.shape) if slicing else step.site.shape
            (codes, scales), count = packed_bytes(shape, step.scheme), len(parameter) * is_expert
            own = [_Tensor(path, codes, 1, share, count), _Tensor(path, scales // 4, 4, share, count)]
        if step:
            rows.append(step_row(step, unquantized.size(), sum(tensor.size() for tensor in own)))
        tensors += own
    after, lines = sum(t.size() for t in tensors), split.report_lines() if split else ()
    return _Forecast(Report(tuple(rows), before, after, plan.device, split=lines), tensors)


def packed_bytes(shape: torch.Size, scheme: Scheme) -> tuple[int, int]:
    """The bytes of the codes, and those of the scales with any activation order."""
    format = get_format(scheme.weights)
    scales, dtype = scheme.stored_scales(shape)
    codes = shape[:-1].numel() * format.row_bytes(shape[-1])
    perm = 4 * shape[:-2].numel() * shape[-1] * scheme.act_order
    return codes, math.prod(scales) * dtype.itemsize + perm


def routed_experts(model: nn.Module) -> float:
    """How many a token uses in a layer; all of them, if the model does not say."""
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    counts = (
        getattr(config, key, None) for key in ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts")
    )
    return next((count for count in counts if isinstance(count, int)), math.inf)


def _place(forecast: _Forecast, placement: Placement, memory: Memory, job: JobMemory | None) -> Budget:
    offload = placement.offload_experts
    experts = [t for t in forecast.tensors if offload and t.packed_experts]
    rest = [t for t in forecast.tensors if not (offload and t.packed_experts)]
    shards = placement.ranks if placement.sharded else 1
    held, whole = sum(t.size(shards) for t in rest), sum(t.size() for t in rest)
    gpu, host, link_traffic = (0, held, held) if placement.offloaded else (held, 0, 0)
    if placement.offloaded and placement.on_nvme:
        host -= sum(t.size(shards) for t in rest if t.itemsize == 1)
    gpu_traffic = sum(t.size() * t.share_read for t in forecast.tensors)
    if shards > 1 or (placement.offloaded and memory.gpu is not None):  # gathered whole, routed or not
        gpu += _largest_module(rest)
        gpu_traffic += whole

    cache = 0
    if offload and (packed := sum(t.size() for t in experts)):
        layer = 0 if memory.gpu is None else _largest_module(experts)
        if offload.gpu_cache_gb == "auto":
            cache = auto_cache_bytes(memory.gpu or 0, memory.gpu or 0, gpu, layer)
        else:
            cache = int(min(offload.gpu_cache_gb * 1e9, packed))
        slot = sum(t.size() // t.packed_experts for t in experts)  # one expert of every layer
        cache = packed if cache >= packed else cache - cache % slot
        gpu, host = gpu + 2 * layer + cache, host + packed
        link_traffic += round(sum(t.size() * t.share_read for t in experts) * (1 - cache / packed))
    # Only under ZeRO-3 does from_pretrained move a layer to the GPU as soon as it is read.
    loading = 0 if placement.sharded or memory.gpu is None else host + held
    footprint = job(placement) if job else Footprint()
    gpu, host = gpu + sum(footprint.gpu.values()), host + footprint.host
    if memory.gpu is None:
        gpu, host, gpu_traffic, link_traffic = 0, gpu + host, 0, 0
    traffic = round(gpu_traffic), link_traffic, whole - whole // shards
    return Budget(
        forecast.report, placement, memory, gpu, host, max(host, loading), cache, footprint, *traffic
    )


def _largest_module(tensors: list[_Tensor]) -> int:
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.module] += tensor.size()
    return max(sizes.values(), default=0)


def _host_memory(root: Path = Path("/")) -> int:
    """The host's memory in bytes.

    All of it, with swap, since what others use now may be freed. A container may have less.
    """
    fields = dict(line.split(":") for line in (root / "proc/meminfo").read_text().splitlines())
    memory, swap = (1024 * int(fields[key].split()[0]) for key in ("MemTotal", "SwapTotal"))
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroups 2 and 1
        with suppress(OSError, ValueError):  # there is none, or it is "max"
            memory = min(memory, int((root / "sys/fs/cgroup" / limit).read_text()))
    return memory + swap
