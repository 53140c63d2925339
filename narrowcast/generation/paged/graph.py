"""The CUDA graphs of a model's decode steps and short prefills."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...ops.moe import in_order
from ...ops.runtime import CaptureStream, capture_graphs, check_no_sync, first_sync, free_cached_memory

Step = Callable[[], torch.Tensor]
PausingStep = Callable[[Callable[[], None]], torch.Tensor]  # it calls its argument between its pieces


class Graphs:
    """Captures graphs of one model that end together. They are replayed one at a time."""

    def __init__(self, model: Any) -> None:
        self._device = model.device
        self._fetches_experts = any(getattr(module, "on_host", None) for module in model.modules())
        self._stream = CaptureStream(model.device)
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

        with self._stream.entered():
            for step in steps:
                # The first pass probes, tunes and makes this stream's workspaces. A second may compile again.
                if first_sync(step) or is_compiled:
                    check_no_sync(step)
            pool = torch.cuda.graph_pool_handle()
            free_cached_memory()
            for step in reversed(steps):  # the others fit in the memory of the largest
                graphs.insert(0, capture_graphs(lambda _: step(), pool))  # noqa: B023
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

        with self._stream.entered():
            check_no_sync(partial(step, lambda: None))
            self._pool_of_pieces = self._pool_of_pieces or torch.cuda.graph_pool_handle()
            free_cached_memory()
            graphs, result = capture_graphs(step, self._pool_of_pieces)
        return replay
