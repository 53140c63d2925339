"""Captures CUDA graphs, and leaves the process usable if that fails."""

import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ..ops.moe import in_order
from ..ops.runtime import capture_lock

SYNC_WARNING = "called a synchronizing"  # how PyTorch's begins

Step = Callable[[], torch.Tensor]
PausingStep = Callable[[Callable[[], None]], torch.Tensor]  # it calls its argument between its pieces

# A graph's end can free its stream's cuBLAS workspace, so only graphs that end together share a stream.
_spare_streams: dict[int, list[torch.cuda.Stream]] = {}


class Graphs:
    """Captures graphs of one model that end together. They are replayed one at a time."""

    def __init__(self, model: Any) -> None:
        self._device = model.device
        self._fetches_experts = any(getattr(module, "on_host", None) for module in model.modules())
        self._stream: torch.cuda.Stream | None = None
        self._pool_of_pieces: Any = None

    def capture(self, steps: list[Step], is_compiled: bool) -> list[Step]:
        """Tries each forward pass, and returns functions that replay them.

        The steps come in rising size. A replay of any of them overwrites the last result.
        """
        graphs: list[tuple[list[torch.cuda.CUDAGraph], torch.Tensor]] = []

        def replay(index: int) -> torch.Tensor:
            (graph,), result = graphs[index]
            graph.replay()
            return result

        with self._on_own_stream():
            for step in steps:
                # The first pass probes, tunes and makes this stream's workspaces. A second may compile again.
                if _first_sync(step) or is_compiled:
                    _check_no_sync(step)
            pool = torch.cuda.graph_pool_handle()
            _free_cached_memory()
            for step in reversed(steps):  # the others fit in the memory of the largest
                graphs.insert(0, _capture(lambda _: step(), pool))  # noqa: B023
        ordered = in_order(self._device)(replay) if self._fetches_experts else replay
        return [partial(ordered, index) for index in range(len(steps))]

    def capture_in_pieces(self, step: PausingStep) -> PausingStep:
        """The same for a step that is partly outside graphs. Only those parts may change anything."""

        def replay(between: Callable[[], None]) -> torch.Tensor:
            graphs[0].replay()
            for graph in graphs[1:]:
                between()
                graph.replay()
            return result

        with self._on_own_stream():
            _check_no_sync(partial(step, lambda: None))
            self._pool_of_pieces = self._pool_of_pieces or torch.cuda.graph_pool_handle()
            _free_cached_memory()
            graphs, result = _capture(step, self._pool_of_pieces)
        return replay

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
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


def _free_cached_memory() -> None:
    """Graphs have their own pool, and a capture cannot free what the usual one has cached."""
    torch.cuda.current_stream().synchronize()
    torch.cuda.empty_cache()


def _capture(step: PausingStep, pool: Any) -> tuple[list[torch.cuda.CUDAGraph], torch.Tensor]:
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


def _check_no_sync(call: Callable[[], object]) -> None:
    if wait := _first_sync(call):
        raise RuntimeError(wait)


def _first_sync(call: Callable[[], object]) -> str | None:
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
