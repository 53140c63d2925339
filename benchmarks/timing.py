"""Times decode steps and kernels. A kernel is replayed in a graph from a cold L2, in turn with its peers."""

import json
import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch

WORKLOADS = json.loads(Path(__file__).with_name("workloads.json").read_text())
PROMPT_TOKENS, FEW_TOKENS, MANY_TOKENS = 128, 8, 136

Call = Callable[[], object]


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def capture(call: Call) -> torch.cuda.CUDAGraph:
    """Not through torch.cuda.graph, whose emptying of the allocator takes longer than most timings."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin()
        call()
        graph.capture_end()
    return graph


def microseconds(contenders: Mapping[str, Call], repeats: int = 15) -> dict[str, float]:
    # Past graphs keep their memory until this, and a capture that runs short cannot free it.
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties().total_memory / 2:
        torch.cuda.empty_cache()
    graphs = {name: capture(call) for name, call in contenders.items()}
    # Evicting by reading: a write would bill its write-back to the kernel.
    evictor = torch.ones(64 * 2**20, device="cuda")
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in graphs}
    names = list(graphs)
    for repeat in range(repeats):
        first = repeat % len(names)  # nobody always follows the hottest contender
        for name in names[first:] + names[:first]:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            evictor.sum()
            start.record()
            graphs[name].replay()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: 1e3 * statistics.median(a.elapsed_time(b) for a, b in pairs) for name, pairs in events.items()
    }


def roofline_microseconds(weight_bytes: int, flops: int) -> float:
    """For an H100 SXM: a launch, and the slower of reading the weights and multiplying in FP8."""
    return 4 + max(weight_bytes / 3.1e6, flops / 1500e6)


def check_close(name: str, given: torch.Tensor, expected: torch.Tensor, tolerance: float) -> float:
    error = float((given.float() - expected.float()).norm() / expected.float().norm())
    if not error <= tolerance:
        raise AssertionError(f"{name} is wrong: its relative error is {error:.3g}")
    return error


class Clock(list[float]):
    """A streamer that notes when each token reaches the host."""

    def put(self, tokens: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def step_milliseconds(generate: Any, prompts: torch.Tensor, repeats: int = 3, **options: Any) -> float:
    """From the 8th new token to the 136th. A step reads far more than L2 holds, so nothing needs evicting."""
    steps = []
    for _ in range(repeats):
        clock = Clock()  # whose first entry is for the prompts
        generate(prompts, max_new_tokens=MANY_TOKENS, min_new_tokens=MANY_TOKENS, streamer=clock, **options)
        steps.append(1e3 * (clock[MANY_TOKENS] - clock[FEW_TOKENS]) / (MANY_TOKENS - FEW_TOKENS))
    return statistics.median(steps)
