"""Captures a CUDA graph, and leaves the process usable if that fails."""

import gc
import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ..ops.moe import in_order
from ..ops.runtime import capture_lock

SYNC_WARNING = "called a synchronizing"  # how PyTorch's begins

# A graph's end can free its stream's cuBLAS workspace, so no two live graphs share a stream.
_spare_streams: dict[int, list[torch.cuda.Stream]] = {}


def capture_step(step: Callable[[], torch.Tensor], model: Any) -> Callable[[], torch.Tensor]:
    """Captures a forward pass of `model`."""
    with torch.cuda.device(model.device):
        replay = capture(step)
    fetches_experts = any(getattr(module, "on_host", None) for module in model.modules())
    return in_order(model.device)(replay) if fetches_experts else replay


def capture(call: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Runs `call` twice, and returns a function that replays it. Each replay overwrites the same result."""
    caller = torch.cuda.current_stream()
    with capture_lock:
        spare = _spare_streams.setdefault(torch.cuda.current_device(), [])
        # PyTorch hands out a few streams of each priority in turn, and other threads use the default one's.
        graph, stream = torch.cuda.CUDAGraph(), spare.pop() if spare else torch.cuda.Stream(priority=-1)
        caller.synchronize()
        with torch.cuda.stream(stream):
            try:
                call()  # compiles, tunes and makes this stream's workspaces
                _check_no_sync(call)
            finally:
                stream.synchronize()
            torch.cuda.empty_cache()  # a graph has its own pool, and cannot free the usual one
            with ExitStack() as after:
                if gc.isenabled():  # destroying an old graph would abort the capture
                    gc.disable()
                    after.callback(gc.enable)
                graph.capture_begin(capture_error_mode="thread_local")  # other threads use CUDA meanwhile
                after.callback(graph.capture_end)
                result = call()
        stream.synchronize()

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    weakref.finalize(replay, spare.append, stream)
    return replay


def _check_no_sync(call: Callable[[], object]) -> None:
    """Runs `call`, and raises if it synchronizes with the GPU.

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
    if waits:
        raise RuntimeError(waits[0])
