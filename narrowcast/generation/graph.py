"""Captures a CUDA graph, and leaves the process usable if that fails."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch


def capture(call: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Runs `call` once, and returns a function that replays it. Each replay overwrites the same result."""
    graph, stream = torch.cuda.CUDAGraph(), _stream(torch.cuda.current_device())
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        try:
            call()  # compiles, tunes and makes this stream's workspaces
        finally:
            torch.cuda.synchronize()
        torch.cuda.empty_cache()  # a graph has its own pool, and cannot free the usual one
        with _undisturbed():
            graph.capture_begin(capture_error_mode="thread_local")  # NCCL's watchdog polls meanwhile
            try:
                result = call()
            finally:
                graph.capture_end()
    torch.cuda.synchronize()

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay


@cache
def _stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A capture that CUDA itself aborts leaves PyTorch's allocator and random generator mid-capture.

    So PyTorch is told to raise before a synchronisation gets that far, and no old graph is collected.
    """
    collecting, mode = gc.isenabled(), torch.cuda.get_sync_debug_mode()
    gc.disable()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        if collecting:
            gc.enable()
