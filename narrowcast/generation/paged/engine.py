"""Makes the runner of a call, and keeps a small one for the next."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, lru_cache, partial
from typing import Any
from weakref import WeakSet

import torch
from transformers import DynamicCache

from ...integrations.transformers import generation as hf
from ...module_inject.parallel import parallel_group, tensor_parallel_group
from .. import compiler, memory, support
from ..fused import Fusion
from ..hf_cache import Fill, as_view, detach
from ..kv_plan import KVLayerPlan
from ..support import UnsupportedError
from ..waiting import PoolFullError
from .layout import Layout, find_layout
from .lockstep import Lockstep, PaddedPrompts
from .pool import Capacity, page_and_row_bytes, plan_capacity
from .runner import Runner
from .scheduler import pages_for
from .short_prefill import ShortPrefill

MAX_PLANNED_TOKENS = 2**15  # new ones in `generate`, unless the model has more positions


class Probes:
    """What trial passes have shown of a model. It holds wherever the weights lie."""

    def __init__(self, model: Any) -> None:
        self.layout: Layout | str | None = None  # or why there is none
        self.fusion = Fusion(model)


class PagedEngine:
    """It holds for as long as the model's fingerprint does."""

    def __init__(
        self, model: Any, probes: Probes, kv_cache: str | None, warn: Callable[[str, str], None]
    ) -> None:
        self.model, self._probes, self._kv_cache, self._warn = model, probes, kv_cache, warn
        self._compiles = cache(partial(compiler.compiles, model, warn))
        self._group = tensor_parallel_group(model)
        self.is_kept = True  # for later calls
        self._failures: dict[tuple[int, bool, bool], str] = {}  # by rows, whether compiled, whether in graphs
        self._kept: tuple[Runner, Any] | None = None
        self._views = WeakSet[Any]()  # returned caches that read the kept runner's pool

    @property
    def layout(self) -> Layout:
        if self._probes.layout is None:
            try:
                self._probes.layout = find_layout(self.model)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._probes.layout = support.describe_failure(error)
        if isinstance(found := self._probes.layout, str):
            raise UnsupportedError(found)
        return found

    @cached_property
    def formats(self) -> dict[int, tuple[str, int]]:
        """Of each layer whose cache is quantized, with the size of its padded heads."""
        if (format := self._kv_cache) is None:
            return {}
        sizes = {i: KVLayerPlan(format, s.window, *s[:3]).head_size for i, s in self.layout.kv.items()}
        for call in self.layout.attentions:
            if sizes[call.cache_index] and (call.is_latent or call.params.softcap):
                self._warn("the quantized KV cache", "its kernel has no soft cap and no latent attention")
                sizes[call.cache_index] = None
        return {index: (format, size) for index, size in sizes.items() if size}

    @cached_property
    def _bytes_at(self) -> Callable[[int], tuple[int, int]]:
        return lru_cache(partial(page_and_row_bytes, self.layout, self.formats))

    def prefills_in_graphs(self, input_ids: torch.Tensor) -> bool:
        is_short = ShortPrefill.size_for(input_ids.numel(), len(input_ids)) is not None
        has_rows = self._kept is not None and self._kept[0].capacity.rows >= len(input_ids)
        return is_short and has_rows and self._probes.fusion.is_whole

    def plan(self, max_lengths: list[int], rows: range, max_tokens: int | None = None) -> Capacity:
        if not self.layout.rescales_once and max(max_lengths) - 1 > (self.layout.rescale_at or 0):
            raise UnsupportedError(f"dynamic RoPE rescales with each token past {self.layout.rescale_at}")
        budget = memory.pool_budget(self.model.device) + (self._kept[0].nbytes if self._kept else 0)
        if group := self._group:  # whose ranks must schedule alike
            budget = int(group.all_gather(torch.tensor(budget, device=self.model.device)).min())
        return plan_capacity(self._bytes_at, max_lengths, budget, rows, max_tokens)

    @contextmanager
    def runner(
        self, capacity: Capacity, compiles: bool, needs_graphs: bool, may_spare: bool = True
    ) -> Iterator[Runner]:
        """Nothing is kept while it runs, so neither an error nor a nested call can leave it half used."""
        device = self.model.device
        compiles = compiles and self._compiles()
        # The stream is where its memory is, and where its last replay may still run.
        setup = compiles, torch.cuda.current_stream(device) if device.type == "cuda" else None
        for view in list(self._views):
            detach(view)
        kept, self._kept = self._kept, None
        earlier = kept[0].capacity if kept else None
        suits = kept and kept[1] == setup and kept[0].capacity.suits(capacity)
        runner = kept[0] if kept and suits and (kept[0].has_graphs or not needs_graphs) else None
        del kept
        if runner is None:
            size = self._with_spare(capacity, earlier) if may_spare and self.is_kept else capacity
            runner = self._new_runner(size, compiles, needs_graphs)
        try:
            yield runner
        finally:
            if stream := setup[1]:  # a step that was not needed still writes to the runner's pinned memory
                stream.synchronize()
        # NCCL cannot shut down while a graph holds its collectives, so destroy_process_group would hang.
        if not (self._group and device.type == "cuda") and memory.is_worth_keeping(runner.nbytes, device):
            self._kept = runner, setup

    def _with_spare(self, wanted: Capacity, earlier: Capacity | None) -> Capacity:
        """Room that saves later calls a capture, if the runner can then still be kept."""
        for size in (wanted.with_spare(earlier), wanted.with_spare(None)):
            page_bytes, row_bytes = self._bytes_at(size.width)
            nbytes = (size.pages + 1) * page_bytes + size.rows * row_bytes
            fits = nbytes <= memory.pool_budget(self.model.device) // 2
            if fits and memory.is_worth_keeping(nbytes, self.model.device):
                return size
        return wanted

    @contextmanager
    def lockstep(self, call: hf.LoopCall) -> Iterator[tuple[Lockstep, torch.Tensor]]:
        """Runs the padded prompts of `generate`, and gives the decode step and their last logits."""
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or 0
        new_tokens = min(call.max_length - call.input_ids.shape[1], max(positions, MAX_PLANNED_TOKENS))
        prompts, config = PaddedPrompts(call.input_ids, new_tokens, call.inputs), call.config
        layout, requests, returns_cache = self.layout, prompts.requests, config.return_dict_in_generate
        if reason := next(self._unsupported(prompts, returns_cache), None):
            raise UnsupportedError(reason)
        capacity = self.plan([r.max_length for r in requests], range(len(requests), len(requests) + 1))
        if capacity.pages < sum(pages_for(request.length) for request in requests):
            raise PoolFullError("the prompts leave too little memory", [], [False] * len(requests))
        with self.runner(capacity, not config.disable_compile, needs_graphs=True) as runner:
            # A step that was not needed would stay in the returned states, or rescale the returned keys.
            runs_ahead = not (returns_cache and (layout.states or layout.rescale_at))
            step = Lockstep(runner, runner.start(capacity, config.prefill_chunk_size), prompts, runs_ahead)
            yield step, step.prefill() if prompts.is_packed else self._own_prefill(step, call)

    def lend(self, empty: Any, fills: dict[int, Fill]) -> Any:
        """Makes the last call's cache a view of the pool, if that stays in memory anyway."""
        as_view(empty, fills)
        if self._kept:
            self._views.add(empty)
        else:  # the pool may be far larger than the text
            detach(empty)
        return empty

    def _unsupported(self, prompts: PaddedPrompts, returns_cache: bool) -> Iterator[str]:
        layout, requests = self.layout, prompts.requests
        if any(index < 0 for index in layout.kv) and (returns_cache or not prompts.is_packed):
            yield "attention repeats the heads that it has cached, so the pool is unlike transformers' cache"
        longest = requests[0].max_length + requests[0].padding - 1
        if prompts.has_holes and any((call.params.window or longest) < longest for call in layout.attentions):
            yield "the prompts are padded elsewhere than on the left, and a window would count the padding"
        if layout.rescale_at and not prompts.is_packed:
            if max(request.max_length for request in requests) - 1 > layout.rescale_at:
                yield "long RoPE would have to recompute a prompt that is more than its tokens"
            if any(request.position_offset > 0 for request in requests):
                yield "position_ids run ahead of the tokens, and RoPE rescales by them"

    def _own_prefill(self, step: Lockstep, call: hf.LoopCall) -> Any:
        """The model's own pass, which reads the images and knows their mask."""
        cache: Any = DynamicCache(config=self.model.config)
        logits = hf.prefill(self.model, call, cache)
        filled = {
            index for index, layer in enumerate(cache.layers) if getattr(layer, "keys", None) is not None
        }
        if filled != self.layout.kv.keys():
            raise UnsupportedError("some layers attend only to the images")
        step.load(cache)
        return logits

    def _new_runner(self, capacity: Capacity, compiles: bool, needs_graphs: bool) -> Runner:
        """With the fastest decode step that works."""
        reason = next(support.unsupported_kernels(self.model, capacity.rows, 1), None)
        ways = [(True, True)] * compiles + [(False, True)] if reason is None else []
        runner = None
        for way in ways + [(False, False)] * (not needs_graphs):
            if known := self._failures.get((capacity.rows, *way)):
                reason = known
                continue
            try:
                runner = runner or Runner(
                    self.model, self.layout, self._probes.fusion, self.formats, capacity
                )
                runner.prepare(*way)
            except Exception as error:
                reason = support.describe_failure(error)
                if not isinstance(error, torch.OutOfMemoryError):  # which a smaller call may not meet
                    self._failures[capacity.rows, *way] = reason
                elif parallel_group(self.model):
                    raise  # the other ranks have gone on, and wait in a collective
            else:
                runner.has_graphs = way[1]
                if reason:
                    self._warn("torch.compile" if way[1] else "CUDA graphs", reason)
                return runner
        raise UnsupportedError(reason)
