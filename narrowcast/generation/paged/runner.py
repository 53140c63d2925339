"""Runs the scheduler's passes: a prefill as it comes, and a decode step as a CUDA graph."""

import inspect
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from ...integrations.transformers import generation as hf
from ...ops.attention import PAGE_TOKENS
from .. import graph
from ..decode_copy import keep_experts_on_device
from .attention import Attention, LatentAttention
from .batch import ForwardBatch, Span, to_device
from .capacity import Capacity
from .kv_pool import KVPool
from .layers import PassThroughCache, forward_context, make_paged_copy
from .layout import Layout
from .scheduler import Scheduler
from .state_pool import StatePool

GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)  # a step is padded to the next
PREFILL_TOKENS = 8192


class Runner:
    def __init__(
        self, model: Any, layout: Layout, formats: dict[int, tuple[str, int]], capacity: Capacity
    ) -> None:
        self.model, self.layout, self.capacity, self.device = model, layout, capacity, model.device
        self.kv = KVPool(layout.kv, formats, *capacity, self.device)
        self.states = StatePool(layout.states, capacity.rows, self.device)
        self.tokens = torch.zeros(capacity.rows, dtype=torch.int64, device=self.device)  # each row's newest
        self._inputs = self.tokens.new_zeros(4, capacity.rows)  # the other tensors of a decode step's batch
        self._per_row = [self.tokens, *self.kv.per_row, *self.states.tensors()]
        self._table = np.zeros(self.kv.block_table.shape, np.int32)  # as the device has it
        self._make_copy = partial(make_paged_copy, model, layout, self.states, capacity.width * PAGE_TOKENS)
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
        self._steps: dict[int, graph.Step] = {}
        self.has_graphs = False

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self._per_row, *self.kv.paged))

    def prepare(self, compiled: bool, graphs: bool) -> None:
        """Makes a decode step of each size, or raises. No request may be running: trials write states."""
        self._steps = {}
        model = self._decode_copy = self._make_copy(compiled)  # kept, since the graphs read its tensors
        if graphs:
            keep_experts_on_device(model)
        self._upload_step([])
        # In rising order the layers compile twice: for one row, and then with the count left symbolic.
        sizes = [*(size for size in GRAPH_SIZES if size < self.capacity.rows), self.capacity.rows]
        # No step refers to the runner, so that its pools are freed at once with it.
        run = partial(_decode, model, self.layout, self._attentions)
        steps: list[graph.Step] = [partial(run, self.tokens[:rows], self._inputs[:, :rows]) for rows in sizes]
        if graphs and self.device.type == "cuda":
            steps = graph.capture(steps, model)
        else:
            steps[0]()  # one trial, whatever the capacity, since other ranks may take part in it
        self._steps = dict(zip(sizes, steps, strict=True))

    def start(self, capacity: Capacity, chunk: int | None) -> Scheduler:
        """An empty scheduler for one call, which uses no more than `capacity`."""
        for attention in self._attentions:
            attention.refresh()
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
        last = to_device(list(accumulate(end - start for _, start, end in spans)), self.device) - 1
        if self._keeps_logits:
            return _forward(self._prefill_copy, self.layout, self._attentions, batch, logits_to_keep=last)
        return _forward(self._prefill_copy, self.layout, self._attentions, batch)[last]

    def prefill_batch(self, spans: list[Span], block_table: np.ndarray) -> ForwardBatch:
        self._upload_table(block_table)
        columns = [
            np.array([request.tokens[start:end], range(start, end), [request.length] * (end - start)])
            for request, start, end in spans
        ]
        tokens, indices, seq_lens = to_device(np.concatenate(columns, 1), self.device)
        padding = np.repeat(
            [span.request.padding for span in spans], [end - start for _, start, end in spans]
        )
        offsets = indices + to_device(padding - np.arange(len(padding)), self.device)
        return ForwardBatch(tokens, indices, indices, seq_lens, offsets, spans)

    def decode(self, spans: list[Span], block_table: np.ndarray) -> torch.Tensor:
        """Queues a step of the first rows. The next one overwrites its logits, [spans, vocabulary]."""
        rows = min(size for size in self._steps if size >= len(spans))
        self._upload_table(block_table)
        self._upload_step(spans)
        return self._steps[rows]()[: len(spans)]

    def _upload_step(self, spans: list[Span]) -> None:
        inputs = np.zeros(self._inputs.shape, np.int64)
        inputs[1, : len(spans)] = [span.start for span in spans]
        inputs[0, : len(spans)] = [span.start + span.request.position_offset for span in spans]
        inputs[2:] = inputs[1] + 1, inputs[1] - np.arange(inputs.shape[1])
        inputs[3, : len(spans)] += np.array([span.request.padding for span in spans], np.int64)
        _upload(inputs, self._inputs)

    def _upload_table(self, block_table: np.ndarray) -> None:
        if not np.array_equal(self._table[: len(block_table)], block_table):
            self._table[: len(block_table)] = block_table
            _upload(self._table, self.kv.block_table)


def _upload(values: np.ndarray, target: torch.Tensor) -> None:
    source = torch.from_numpy(values)
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=target.is_cuda)


def _decode(
    model: Any, layout: Layout, attentions: list[Attention], tokens: torch.Tensor, inputs: torch.Tensor
) -> torch.Tensor:
    positions, indices, seq_lens, offsets = inputs
    return _forward(model, layout, attentions, ForwardBatch(tokens, positions, indices, seq_lens, offsets))


def _forward(
    model: Any, layout: Layout, attentions: list[Attention], batch: ForwardBatch, **options: Any
) -> torch.Tensor:
    inputs = {"input_ids": batch.tokens[None], "position_ids": batch.positions[None]}
    if layout.needs_mask:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    options[hf.CACHE_KEY] = PassThroughCache(batch.offsets, layout.skipped)
    with forward_context(batch, (partial(attention, batch) for attention in attentions)):
        logits: torch.Tensor = model(**inputs, **options, use_cache=True, return_dict=True).logits
    return logits[0]
