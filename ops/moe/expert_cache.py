"""Brings a layer's routed experts from host memory to the GPU, past a cache of the recently used ones."""

import ctypes
import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ...op_builder.all_ops import ExpertCacheBuilder
from ..runtime import integers, launch, load, register_op

MAX_EXPERTS = 2048  # as in csrc/expert_cache/expert_cache.h
COUNTS = 3  # calls, hits and misses, with which a cache's state starts


def copy_to_host(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Into memory that kernels on `device` can read. Pinned memory takes no more than the tensor's size."""
    if device.type != "cuda" or tensor.numel() == 0:
        return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
    library = load(ExpertCacheBuilder)
    with torch.cuda.device(device):
        address = library.allocate_pinned(tensor.nbytes)
    if not address:
        raise MemoryError(f"cannot pin {tensor.nbytes} more bytes of host memory; use a narrower format")
    memory = (ctypes.c_uint8 * tensor.nbytes).from_address(address)
    weakref.finalize(memory, library.free_pinned, address).atexit = False
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)


def new_cache(
    on_host: Sequence[torch.Tensor], slots: int, device: torch.device
) -> tuple[list[torch.Tensor], torch.Tensor]:
    """A cache's contents, which start as the first experts, and its state: counts, last uses and slots."""
    experts = torch.arange(len(on_host[0]), device="cpu")
    state = torch.cat([experts.new_zeros(COUNTS + len(experts)), experts.where(experts < slots, -1)])
    return [part[:slots].to(device, copy=True) for part in on_host], state.to(device)


_lock = threading.RLock()


@contextmanager
def in_order(device: torch.device) -> Iterator[None]:
    """Orders a use of the expert caches after the last one, from whichever thread or stream that came.

    A capture records no order, so a graph that fetches experts is replayed inside this too.
    """
    with _lock:
        if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            yield
            return
        stream, last_use = torch.cuda.current_stream(device), _last_use(device)
        stream.wait_event(last_use)
        try:
            yield
        finally:
            stream.record_event(last_use)


@functools.cache
def _last_use(device: torch.device) -> torch.cuda.Event:
    return torch.cuda.Event()


def _empty_targets(
    _: object, on_host: list[torch.Tensor], cached: list[torch.Tensor], *__: object
) -> list[torch.Tensor]:
    return [cache.new_empty(host.shape) for host, cache in zip(on_host, cached, strict=True)]


# To its callers this is a pure function, so the changes to the cache are not declared.
@register_op("fetch_experts", _empty_targets)
def fetch_experts(
    expert_ids: torch.Tensor, on_host: list[torch.Tensor], cached: list[torch.Tensor], state: torch.Tensor
) -> list[torch.Tensor]:
    """Up to four tensors [experts, ...] on the device, in which only the named experts are set."""
    targets, ids = _empty_targets(expert_ids, on_host, cached), expert_ids.contiguous()
    experts, slots = len(on_host[0]), len(cached[0])
    if not state.is_cuda:
        with in_order(state.device):
            _fetch_reference(ids, list(zip(on_host, cached, targets, strict=True)), state.data)
    elif ids.numel():
        fetches = state.new_empty(experts, 3, dtype=torch.int32)
        parts = [
            (host.data_ptr(), cache.data_ptr(), target.data_ptr(), host.nbytes // experts)
            for host, cache, target in zip(on_host, cached, targets, strict=True)
        ]
        arguments = *integers(ids), ids.numel(), state.data_ptr(), experts, slots, fetches.data_ptr(), parts
        with in_order(state.device):
            launch(ExpertCacheBuilder, "fetch", state.device, *arguments)
    return targets


def _fetch_reference(
    ids: torch.Tensor, parts: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]], state: torch.Tensor
) -> None:
    counts, (last_used, slot_of) = state[:COUNTS], state[COUNTS:].chunk(2)
    needed, was_cached = torch.isin(torch.arange(len(slot_of)), ids), slot_of >= 0
    hits, misses = needed & was_cached, needed & ~was_cached
    counts += torch.stack([counts.new_ones(()), hits.sum(), misses.sum()])
    last_used[needed] = counts[0]
    kept = (2 * last_used + was_cached).argsort(stable=True).argsort() >= len(slot_of) - len(parts[0][1])
    admitted, evicted = kept & ~was_cached, was_cached & ~kept
    slot_of[admitted], slot_of[evicted] = slot_of[evicted], -1
    for host, cache, target in parts:
        target[hits], target[misses] = cache[slot_of[hits]], host[misses]
        cache.data[slot_of[admitted]] = host[admitted]
