"""A layer's packed experts in host memory.

They are neither parameters nor buffers, which DeepSpeed would move to the GPU.
"""

from functools import cache
from typing import Any

import torch

from ...ops.moe import copy_to_host, fetch_experts, in_order, new_cache
from ...ops.runtime import INDEX_DTYPES, check_tensor, is_traced, synchronize
from .watched import WatchedTensor, Watcher

WHOLE_LAYER_CHOICES = 4  # per expert: from here on an even routing needs 98% of them


class HostExperts:
    def __init__(self, experts: int, device: torch.device) -> None:
        self.experts, self.device = experts, device
        self.tensors: dict[str, torch.Tensor] = {}  # by the names that they would have as parameters
        self.following: HostExperts | None = None  # the next layer's
        self.slots: int | None = None  # of the cache, once there is one
        self.cache_setting: float | str | None = None  # from which that number came
        # Copies of the whole layer that have been started, by the stream whose memory they are in.
        self._ahead: dict[torch.cuda.Stream, tuple[dict[str, torch.Tensor], torch.cuda.Event]] = {}

    @property
    def expert_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values()) // self.experts

    def add(self, tensors: dict[str, torch.Tensor]) -> None:
        self.tensors |= tensors
        self.slots = None  # any cache lacks these

    def make_cache(self, slots: int) -> None:
        self._drop_copies()
        # A scale for the whole tensor belongs to no one expert.
        self._shared = {name: t.to(self.device) for name, t in self.tensors.items() if len(t) != self.experts}
        self._names = [name for name in self.tensors if name not in self._shared]
        self._on_host = [self.tensors[name] for name in self._names]
        self._cached: list[torch.Tensor] = []  # frees the old one first
        self._cached, self._state = new_cache(self._on_host, slots, self.device)
        self.slots = slots

    def watched_tensors(self) -> dict[str, torch.Tensor]:
        """The tensors for a state dict. A write to one of them reaches the cache too."""
        watcher = Watcher(after_write=self._refill_cache, before_use=self._wait_for_gpu)
        return {name: WatchedTensor.of(tensor, watcher) for name, tensor in self.tensors.items()}

    def load(self, given: dict[str, torch.Tensor]) -> None:
        self._wait_for_gpu()
        for name, values in given.items():
            self.tensors[name].copy_(values)
        self._refill_cache()

    def fetch(self, expert_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        """The tensors on the device. Experts that are not named may hold anything."""
        check_tensor("expert_ids", expert_ids, INDEX_DTYPES, self.device)
        needs_all = not is_traced(expert_ids) and expert_ids.numel() >= WHOLE_LAYER_CHOICES * self.experts
        if needs_all and expert_ids.is_cuda and not torch.cuda.is_current_stream_capturing():
            return self._fetch_whole()
        fetched = fetch_experts(expert_ids, self._on_host, self._cached, self._state)
        return dict(zip(self._names, fetched, strict=True)) | self._shared

    def _wait_for_gpu(self) -> None:
        """An earlier pass may still be reading the host's memory."""
        if self.device.type == "cuda":
            synchronize(self.device)

    def _refill_cache(self) -> None:
        """Refills the cache in place, since a captured graph holds its addresses."""
        with in_order(self.device), torch.inference_mode():  # in which the cache may have been made
            self._drop_copies()
            for name, shared in self._shared.items():
                shared.copy_(self.tensors[name])
            for cached, part in zip(self._cached, self._on_host, strict=True):
                cached.copy_(part[: self.slots])
            self._state.copy_(new_cache([self._on_host[0][:, :0]], self.slots or 0, self.device)[1])

    def _fetch_whole(self) -> dict[str, torch.Tensor]:
        """The copy engine brings the next layer's experts while this layer computes."""
        stream = torch.cuda.current_stream(self.device)
        with in_order(self.device):
            tensors, arrived = self._ahead.pop(stream) if stream in self._ahead else self._start_copy()
            stream.wait_event(arrived)
            if self.following is not None and stream not in self.following._ahead:
                self.following._ahead[stream] = self.following._start_copy()
        return tensors

    def _start_copy(self) -> tuple[dict[str, torch.Tensor], torch.cuda.Event]:
        targets = {name: torch.empty_like(host, device=self.device) for name, host in self.tensors.items()}
        stream = _copy_stream(self.device)
        stream.wait_stream(torch.cuda.current_stream(self.device))  # which may still use that memory
        with torch.cuda.stream(stream):
            for name, target in targets.items():
                target.copy_(self.tensors[name], non_blocking=True)
        return targets, stream.record_event()

    def _drop_copies(self) -> None:
        for _, arrived in self._ahead.values():  # their memory must not be reused while they run
            arrived.synchronize()
        self._ahead.clear()

    __del__ = _drop_copies

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _ahead={})
        self.tensors = {name: copy_to_host(tensor, self.device) for name, tensor in self.tensors.items()}
        self.make_cache(self.slots or 0)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
