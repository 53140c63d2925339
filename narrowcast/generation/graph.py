"""Captures a CUDA graph, and leaves the process usable if that fails."""

import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

# A graph's end can free its stream's cuBLAS workspace, so no two live graphs share a stream.
_spare_streams: dict[int, list[torch.cuda.Stream]] = {}
_one_at_a_time = threading.Lock()


def capture(call: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Runs `call` twice, and returns a function that replays it. Each replay overwrites the same result."""
    spare = _spare_streams.setdefault(torch.cuda.current_device(), [])
    graph, stream = torch.cuda.CUDAGraph(), spare.pop() if spare else torch.cuda.Stream()
    torch.cuda.synchronize()
    with _one_at_a_time, torch.cuda.stream(stream):
        try:
            call()  # compiles, tunes and makes this stream's workspaces
            _refuse_to_wait(call)
        finally:
            torch.cuda.synchronize()
        torch.cuda.empty_cache()  # a graph has its own pool, and cannot free the usual one
        with _no_collection():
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


def _refuse_to_wait(call: Callable[[], object]) -> None:
    """A capture that CUDA itself aborts leaves PyTorch's allocator and random generator mid-capture.

    PyTorch's mode holds for all threads, so it only warns, and this thread's warnings are picked out.
    """
    mode, thread, seen = torch.cuda.get_sync_debug_mode(), threading.get_ident(), []
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_, **__: seen.append((threading.get_ident(), str(message)))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    for source, message in seen:
        if source == thread and message.startswith("called a synchronizing"):
            raise RuntimeError(message)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Destroying an old graph would abort a capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
