"""CUDA graphs that take turns in one pool of memory."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch

from ...ops.runtime import CaptureStream, capture_graphs, check_no_sync, error_flags, free_cached_memory

Tensors = Sequence[torch.Tensor]
Step = Callable[[Tensors], Tensors]


class GraphPool:
    """A graph keeps nothing here between its replays, not even its inputs and results.

    So the graphs can run in any order, and the pool is as large as the largest needs.
    """

    def __init__(self, device: torch.device) -> None:
        self.generator = torch.cuda.default_generators[device.index]
        self._replay_stream, self._capture_stream = torch.cuda.current_stream(device), CaptureStream(device)
        self._handle, self._lock = torch.cuda.graph_pool_handle(), threading.Lock()
        self._is_empty = True

    @staticmethod
    def is_possible_on(device: torch.device) -> bool:
        return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()

    def serves(self, device: torch.device) -> bool:
        """Whether replays would take turns with the earlier ones."""
        return torch.cuda.current_stream(device) == self._replay_stream

    def capturing(self) -> AbstractContextManager[None]:
        """Surrounds `rehearse` and `capture`."""
        if torch.cuda.get_allocator_backend() != "native":
            raise NotImplementedError("only PyTorch's native allocator lets graphs share memory")
        return self._capture_stream.entered()

    def rehearse(self, call: Callable[[], object]) -> None:
        """Runs `call`, which makes the stream's workspaces, and raises if it waits for the GPU."""
        check_no_sync(call)

    def capture(self, step: Step, examples: Tensors) -> Step:
        """A function that does the GPU's part of `step`, for tensors like `examples`."""

        def on_buffers(_: object) -> tuple[Tensors, Tensors]:
            buffers = [torch.empty_like(example) for example in examples]
            return buffers, step(buffers)

        if self._is_empty:
            free_cached_memory()
        self._is_empty, lock = False, self._lock
        (graph,), held = capture_graphs(on_buffers, self._handle)
        inputs, results = ([_unowned(tensor) for tensor in tensors] for tensors in held)

        def replay(tensors: Tensors) -> Tensors:
            error_flags().raise_if_set()
            with lock:
                torch._foreach_copy_(inputs, list(tensors))
                graph.replay()
                return [result.clone() for result in results]

        return replay


def _unowned(tensor: torch.Tensor) -> torch.Tensor:
    """A view that leaves the pool free to give the same memory to the next graph."""
    held = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(held.data_ptr(), held.device, held.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
