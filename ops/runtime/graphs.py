"""Captures CUDA graphs, and leaves the process usable if that fails."""

import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch

from .capture import capture_lock

SYNC_WARNING = "called a synchronizing"  # how PyTorch's begins

Result = TypeVar("Result")

_spare_streams: dict[int, list[torch.cuda.Stream]] = {}


class CaptureStream:
    """A stream for graphs that end together, since one's end can free the stream's cuBLAS workspace."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None

    @contextmanager
    def entered(self) -> Iterator[None]:
        with torch.cuda.device(self._device), capture_lock:
            spare = _spare_streams.setdefault(torch.cuda.current_device(), [])
            # PyTorch hands out a few streams of each priority in turn, and other threads use the default's.
            stream = self._stream or (spare.pop() if spare else torch.cuda.Stream(priority=-1))
            torch.cuda.current_stream().synchronize()
            try:
                with torch.cuda.stream(stream):
                    yield
            finally:
                stream.synchronize()
        if self._stream is None:
            self._stream = stream
            weakref.finalize(self, spare.append, stream)


def free_cached_memory() -> None:
    """Graphs have their own pool, and a capture cannot free what the usual one has cached."""
    torch.cuda.current_stream().synchronize()
    torch.cuda.empty_cache()


def capture_graphs(
    step: Callable[[Callable[[], None]], Result], pool: Any
) -> tuple[list[torch.cuda.CUDAGraph], Result]:
    """A graph for each piece of `step`, which calls its argument between them."""
    graphs: list[torch.cuda.CUDAGraph] = []
    with ExitStack() as after, ExitStack() as piece:
        if gc.isenabled():  # destroying an old graph would abort the capture
            gc.disable()
            after.callback(gc.enable)

        def begin_piece() -> None:
            piece.close()
            graphs.append(graph := torch.cuda.CUDAGraph())
            graph.capture_begin(pool, capture_error_mode="thread_local")  # other threads use CUDA meanwhile
            piece.callback(graph.capture_end)

        begin_piece()
        return graphs, step(begin_piece)


def check_no_sync(call: Callable[[], object]) -> None:
    if wait := first_sync(call):
        raise RuntimeError(wait)


def first_sync(call: Callable[[], object]) -> str | None:
    """Runs `call`, and returns PyTorch's message if it synchronizes with the GPU.

    CUDA would abort its capture, and leave PyTorch's allocator and random generator mid-capture. PyTorch's
    debug mode holds for all threads, so it only warns, and this thread's warnings are picked out.
    """
    mode, thread, waits = torch.cuda.get_sync_debug_mode(), threading.get_ident(), []
    show = warnings.showwarning

    def pick_out(message: Any, *args: Any, **kwargs: Any) -> None:
        is_wait = str(message).startswith(SYNC_WARNING)
        if threading.get_ident() == thread and is_wait:
            waits.append(str(message))
        elif not is_wait:
            show(message, *args, **kwargs)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", SYNC_WARNING)
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        warnings.showwarning = pick_out
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return next(iter(waits), None)
