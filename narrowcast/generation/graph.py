"""Captures a CUDA graph, and leaves the process usable if that fails."""

import gc
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

# A graph's end can free its stream's cuBLAS workspace, so no two live graphs share a stream.
_spare_streams: dict[int, list[torch.cuda.Stream]] = {}


def capture(call: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Runs `call` once, and returns a function that replays it. Each replay overwrites the same result."""
    spare = _spare_streams.setdefault(torch.cuda.current_device(), [])
    graph, stream = torch.cuda.CUDAGraph(), spare.pop() if spare else torch.cuda.Stream()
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

    weakref.finalize(replay, spare.append, stream)
    return replay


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
