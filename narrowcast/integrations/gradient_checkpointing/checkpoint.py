"""The checkpoint function of a quantized model, which decides when a layer is captured and replayed."""

import logging
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..transformers.fingerprint import Fingerprint
from .layer_call import LayerCall, Nest, layer_of
from .layer_graphs import LayerGraphs
from .pool import GraphPool, Tensors
from .support import unsupported_reason

MAX_VALUES = 2**24  # in a layer's input. Beyond, the GPU bounds a step, and the pool would only cost memory.
REPEATS, WINDOW = 3, 32  # a call is captured once it has come this often among the last ones
MAX_GRAPHS = 64  # of a layer
# A capture takes the time that this many replays save, counting the one that follows it at once.
CAPTURE_COST = 4
FIRST_CREDIT = 16 * CAPTURE_COST
PLAIN_OPTIONS = {"use_reentrant", "preserve_rng_state"}

# The replays by which a layer is ahead. It outlasts a record: TRL enables checkpointing anew in each step.
_credits = WeakKeyDictionary[nn.Module, int]()


@dataclass
class _Record:
    """What is known of a layer."""

    fingerprint: Fingerprint
    recent: deque[Hashable] = field(default_factory=lambda: deque(maxlen=WINDOW))  # the calls' signatures
    graphs: dict[Hashable, LayerGraphs] = field(default_factory=dict)  # by signature
    misses: int = 0  # calls since the last replay
    refusal: str | None = None  # why a capture failed


class GraphedCheckpoint:
    """Stands in for `stock`, which `gradient_checkpointing_enable` has made, and falls back on it."""

    def __init__(self, stock: partial[Any]) -> None:
        options = dict(stock.keywords)
        self._given, self._is_on = stock, options.pop("cuda_graphs", True)
        self._stock = partial(stock.func, **options)
        self._is_plain = stock.func is checkpoint and options.keys() <= PLAIN_OPTIONS
        self._is_reentrant = options.get("use_reentrant") is not False
        self._records = WeakKeyDictionary[nn.Module, _Record]()
        self._pool: GraphPool | None = None
        self._pool_values = 0  # in the input that the pool was made for
        self._logged: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._given,)  # a copy of the model captures its own graphs

    def __call__(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_on and not (torch.compiler.is_compiling() or kwargs) and layer_of(function) is not None:
            arguments, inputs = Nest.split((args, tuple(function.keywords.values())))
            if inputs and 0 < inputs[0].numel() <= MAX_VALUES and GraphPool.is_possible_on(inputs[0].device):
                call = LayerCall(function, arguments, inputs)
                if graphs := self._graphs_for(call, inputs):
                    return graphs.run(call, inputs)
        return self._stock(function, *args, **kwargs)

    def _graphs_for(self, call: LayerCall, inputs: Tensors) -> LayerGraphs | None:
        if not torch.is_grad_enabled() or not (call.parameters or any(t.requires_grad for t in inputs)):
            return None
        if reason := self._unsupported_reason(call, inputs):
            self._log(call, reason)
            return None
        record, signature = self._record_of(call.layer), call.signature()
        record.recent.append(signature)
        is_due = signature not in record.graphs and record.recent.count(signature) >= REPEATS
        credit = _credits.get(call.layer, FIRST_CREDIT)
        if is_due and credit >= CAPTURE_COST and len(record.graphs) < MAX_GRAPHS:
            self._capture(record, call, inputs)
            credit -= CAPTURE_COST
        graphs = record.graphs.get(signature)
        _credits[call.layer] = credit + bool(graphs)
        record.misses = 0 if graphs else record.misses + 1
        if record.misses == WINDOW:
            self._log(call, "it or its inputs' shapes keep changing; pack or pad batches to a few lengths")
        return graphs

    def _unsupported_reason(self, call: LayerCall, inputs: Tensors) -> str | None:
        if (record := self._records.get(call.layer)) and record.refusal:
            return record.refusal
        if not self._is_plain:
            return "its checkpointing offloads, or has other options"
        if self._pool and not self._pool.serves(call.device):
            return "it runs on another stream or GPU than the first layer did"
        return unsupported_reason(call, inputs)

    def _record_of(self, layer: nn.Module) -> _Record:
        fingerprint = Fingerprint(layer)
        if (record := self._records.get(layer)) is None:
            record = self._records[layer] = _Record(fingerprint)
        elif fingerprint != record.fingerprint:
            if record.graphs:
                self._drop_graphs()
            record.fingerprint = fingerprint
            record.recent.clear()
        return record

    def _capture(self, record: _Record, call: LayerCall, inputs: Tensors) -> None:
        if self._pool is None or inputs[0].numel() > self._pool_values:  # or its blocks would be too small
            self._drop_graphs()
            self._pool, self._pool_values = GraphPool(call.device), inputs[0].numel()
        try:
            record.graphs[call.signature()] = LayerGraphs(call, inputs, self._pool, self._is_reentrant)
        except Exception as error:  # a model's code may raise anything, and a real error will come again
            record.refusal = str(error).partition("\n")[0] or type(error).__name__
            self._log(call, record.refusal)
            self._drop_graphs()

    def _drop_graphs(self) -> None:
        """All of them, since they share a stream."""
        self._pool = None
        for record in self._records.values():
            record.graphs.clear()

    def _log(self, call: LayerCall, reason: str) -> None:
        message = f"narrowcast: {type(call.layer).__name__} trains without CUDA graphs: {reason}"
        if message not in self._logged:
            self._logged.add(message)
            logging.getLogger("narrowcast").warning(message)
