"""Runs the scheduler's passes: a long prefill as it comes, and a decode step as a CUDA graph."""

import inspect
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from ...integrations.patching import assigned
from ...integrations.transformers import generation as hf
from ...module_inject.parallel import parallel_group, tensor_parallel_group
from ...ops.attention import PAGE_TOKENS
from ...ops.runtime import upload
from ...ops.sampling import Download
from .. import support
from ..decode_copy import CastAdapters, keep_experts_on_device
from ..fused import Attend, Fusion, attention_calls
from . import graph
from .attention import Attention, LatentAttention
from .batch import ForwardBatch, Span, StepInputs, to_device
from .layers import PassThroughCache, current_batch, make_paged_copy
from .layout import Layout
from .pool import Capacity, KVPool, StatePool
from .sampler import Sampler
from .scheduler import Scheduler
from .short_prefill import ShortPrefill

GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)  # a step is padded to the next
PREFILL_TOKENS = 8192


class Runner:
    def __init__(
        self,
        model: Any,
        layout: Layout,
        fusion: Fusion,
        formats: dict[int, tuple[str, int]],
        capacity: Capacity,
    ) -> None:
        self.model, self.layout, self.capacity, self.device = model, layout, capacity, model.device
        self.kv = KVPool(layout.kv, formats, *capacity, self.device)
        self.states = StatePool(layout.states, capacity.rows, self.device)
        self.sampler = Sampler(capacity.rows, layout.vocabulary, self.device, tensor_parallel_group(model))
        self._inputs = StepInputs(capacity.rows, self.device)
        self._per_row = [self.sampler.tokens, self.sampler.table, *self.kv.per_row, *self.states.tensors()]
        self._table = np.zeros(self.kv.block_table.shape, np.int32)  # as the device has it
        self._fusion, self._adapters = fusion, CastAdapters()
        self._prefill_copy = self._make_copy(False)
        self._keeps_logits = "logits_to_keep" in inspect.signature(type(model).forward).parameters
        shared = {call.cache_index for call in layout.attentions if not call.appends}
        self._attentions = [
            LatentAttention(
                call, self.kv.layers[call.cache_index], self._prefill_copy.get_submodule(call.module)
            )
            if call.is_latent
            else Attention(call, self.kv.layers[call.cache_index], call.cache_index in shared)
            for call in layout.attentions
        ]
        self._graphs, self._steps = graph.Graphs(model), dict[int, graph.Step]()
        self.has_graphs = False
        self._short_prefills: dict[int, ShortPrefill | None] = {}  # by their size
        self._pads_prefills = not (shared or parallel_group(model))  # shared keys must outlast their layer

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self._per_row, *self.kv.paged))

    def prepare(self, compiled: bool, graphs: bool) -> None:
        """Makes a decode step of each size, or raises. No request may be running: trials write states."""
        self._steps = {}
        model = self._decode_copy = self._make_copy(compiled)  # kept, since the graphs read its tensors
        if graphs:
            keep_experts_on_device(model)
        self._inputs.set([])
        # In rising order the layers compile twice: for one row, and then with the count left symbolic.
        sizes = [*(size for size in GRAPH_SIZES if size < self.capacity.rows), self.capacity.rows]
        # No step refers to the runner, so that its pools are freed at once with it.
        run = partial(_decode, model, self.layout, self._attentions, self.sampler, self._inputs)
        steps: list[graph.Step] = [partial(run, rows) for rows in sizes]
        if graphs and self.device.type == "cuda":
            steps = self._graphs.capture(steps, compiled and not self._fusion.is_whole)
        else:
            steps[0]()  # one trial, whatever the capacity, since other ranks may take part in it
        self._steps = dict(zip(sizes, steps, strict=True))

    def start(self, capacity: Capacity, chunk: int | None) -> Scheduler:
        """An empty scheduler for one call, which uses no more than `capacity`."""
        self._adapters.refresh()
        for attention in self._attentions:
            attention.refresh()
        self._inputs.forget()
        self._table.fill(0)
        self.kv.block_table.zero_()
        chunk = (chunk or PREFILL_TOKENS) if self.layout.splits_prompts else None
        return Scheduler(
            self, capacity.rows, capacity.pages, self.capacity.width, chunk, self.layout.rescale_at
        )

    def copy_row(self, source: int, target: int) -> None:
        for tensor in self._per_row:
            tensor[target] = tensor[source]

    def copy_page(self, source: int, target: int) -> None:
        for tensor in self.kv.paged:
            tensor[target] = tensor[source]

    def prefill(self, spans: list[Span], block_table: np.ndarray) -> torch.Tensor:
        """Returns the logits after each span, [spans, vocabulary]."""
        batch = self.prefill_batch(spans, block_table)
        assert batch.chunks is not None
        last = batch.chunks[:, 1].long() - 1
        forward = partial(_forward, self._prefill_copy, self.layout)
        if not self._keeps_logits:
            return forward(_bound(self._attentions, batch), batch)[last]
        size = ShortPrefill.size_for(len(batch.tokens), len(spans))
        # What keeps a decode step out of a graph would fail this capture too.
        is_capturable = self._pads_prefills and self.has_graphs and self._fusion.is_whole
        if size and is_capturable and size not in self._short_prefills:
            waits = any(support.unsupported_kernels(self.model, size))
            self._short_prefills[size] = (
                None if waits else ShortPrefill(forward, self._attentions, size, self.model, self._graphs)
            )
        if size and (short := self._short_prefills.get(size)):
            return short(batch, last)
        return forward(_bound(self._attentions, batch), batch, logits_to_keep=last)

    def prefill_batch(self, spans: list[Span], block_table: np.ndarray) -> ForwardBatch:
        self._upload_table(block_table)
        columns = [
            np.array([request.tokens[start:end], range(start, end), [request.length] * (end - start)])
            for request, start, end in spans
        ]
        tokens, indices, seq_lens = to_device(np.concatenate(columns, 1), self.device)
        counts = [end - start for _, start, end in spans]
        padding = np.repeat([span.request.padding for span in spans], counts)
        offsets = indices + to_device(padding - np.arange(len(padding)), self.device)
        bounds = pairwise(accumulate(counts, initial=0))
        table = [(*pair, span.request.row, span.start) for pair, span in zip(bounds, spans, strict=True)]
        chunks = to_device(table, self.device, torch.int32)
        return ForwardBatch(tokens, indices, indices, seq_lens, offsets, spans, chunks)

    def decode(self, spans: list[Span], block_table: np.ndarray) -> torch.Tensor:
        """Queues a step of the first rows. The next one overwrites its logits, [spans, vocabulary]."""
        rows = min(size for size in self._steps if size >= len(spans))
        self._upload_table(block_table)
        self._inputs.set(spans)
        if len(spans) < rows:  # equal tokens choose the same experts, so that padding reads few others
            self.sampler.tokens[len(spans) : rows] = 0
        logits = self._steps[rows]()
        self._inputs.note_step()
        return logits[: len(spans)]

    def chosen(self, rows: int) -> Download | None:
        """The tokens of the step that was just queued, if it chooses any."""
        return self.sampler.download(rows, self._inputs.turn - 1) if self.sampler.is_in_step else None

    def _make_copy(self, compiled: bool) -> Any:
        max_tokens = self.capacity.width * PAGE_TOKENS
        copy = make_paged_copy(self.model, self.layout, self.states, self._fusion, max_tokens, compiled)
        self._adapters.put_into(copy)
        return copy

    def _upload_table(self, block_table: np.ndarray) -> None:
        if not np.array_equal(self._table[: len(block_table)], block_table):
            self._table[: len(block_table)] = block_table
            upload(self._table, self.kv.block_table)


def _decode(
    model: Any, layout: Layout, attentions: list[Attention], sampler: Sampler, inputs: StepInputs, rows: int
) -> torch.Tensor:
    batch = inputs.batch(sampler.tokens[:rows])
    logits = _forward(model, layout, _bound(attentions, batch), batch)
    sampler.end_step(logits, inputs.device_turn)
    inputs.advance()
    return logits


def _bound(attentions: list[Attention], batch: ForwardBatch) -> Iterator[Attend]:
    return (partial(attention, batch) for attention in attentions)


def _forward(
    model: Any, layout: Layout, calls: Iterator[Attend], batch: ForwardBatch, **options: Any
) -> torch.Tensor:
    inputs = {"input_ids": batch.tokens[None], "position_ids": batch.positions[None]}
    if layout.needs_mask:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    options[hf.CACHE_KEY] = PassThroughCache(batch.offsets, layout.skipped)
    with assigned(current_batch, batch), assigned(attention_calls, calls):
        logits: torch.Tensor = model(**inputs, **options, use_cache=True, return_dict=True).logits
    return logits[0]
