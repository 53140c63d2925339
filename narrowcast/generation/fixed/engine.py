"""Makes the decode step of a call, and keeps a small one for the next."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ...integrations.transformers import generation as hf
from ...module_inject.parallel import parallel_group
from .. import attention, compiler, memory, support
from ..decode_copy import decoder_layers, keep_experts_on_device, make_decode_copy
from .cache import FixedCache, FixedLayer, FixedQuantizedCache, FixedQuantizedLayer
from .step import DecodeStep, capacity_for


class FixedEngine:
    """It holds for as long as the model's fingerprint does."""

    def __init__(self, model: Any, is_quantized: bool, warn: Callable[[str, str], None]) -> None:
        self._model, self._warn = model, warn
        self._kind = FixedQuantizedCache if is_quantized else FixedCache
        self._copies: dict[bool, Any] = {}  # by whether they are compiled
        self._failures: dict[tuple[int, bool], str] = {}  # by batch size, and whether compiled
        self._kept: DecodeStep | None = None

    @contextmanager
    def step(
        self, input_ids: torch.Tensor, max_length: int, config: Any, inputs: dict[str, Any]
    ) -> Iterator[tuple[DecodeStep, torch.Tensor]]:
        """Runs the prompts into the empty cache in `inputs`, and gives the step and their last logits.

        Nothing is kept while it runs, so neither an error nor a nested call can leave it half used.
        """
        model, (batch, length) = self._model, input_ids.shape
        if reason := next(support.unsupported_kernels(model, batch), self._failures.get((batch, False))):
            raise support.UnsupportedError(reason)
        step, self._kept = self._kept, None
        if step is None or not step.suits(batch, length, max_length):
            step = DecodeStep(self._kind(batch, capacity_for(length, max_length), model.device))
        logits = hf.prefill(model, input_ids, config, inputs)
        if (mask := inputs["attention_mask"]) is None:  # transformers may drop one that hides nothing
            mask = torch.ones_like(input_ids)
        step.start(inputs[hf.CACHE_KEY], mask, inputs["position_ids"], max_length)
        self._prepare(step, not config.disable_compile and compiler.compiles(model, self._warn))
        yield step, logits
        self._kept = step if memory.is_worth_keeping(step.cache.nbytes, model) else None

    def _prepare(self, step: DecodeStep, wants_compiled: bool) -> None:
        """Gives `step` the fastest decode copy that works."""
        batch, reason = len(step.tokens), None
        for compiled in (True, False) if wants_compiled else (False,):
            if (batch, compiled) in self._failures:
                continue
            if compiled not in self._copies:
                self._copies[compiled] = _make_copy(self._model, compiled)
            try:
                if step.model is not self._copies[compiled]:
                    step.prepare(self._copies[compiled])
            except Exception as error:
                if isinstance(error, torch.OutOfMemoryError) and parallel_group(self._model):
                    raise  # the other ranks have gone on, and wait in a collective
                reason = support.describe_failure(error)
                if not isinstance(error, torch.OutOfMemoryError):  # which a shorter call may not meet
                    self._failures[batch, compiled] = reason
            else:
                if reason:
                    self._warn("torch.compile", reason)
                return
        raise support.UnsupportedError(reason)


def _make_copy(model: Any, compiled: bool) -> Any:
    result = make_decode_copy(model, attention.CHECKED)
    keep_experts_on_device(result)
    run = _run_compiled if compiled else compiler.run_layer
    for index, layer in enumerate(decoder_layers(result)):
        vars(layer)["forward"] = partial(_with_its_own_cache, run, layer, index)
    return result


def _with_its_own_cache(run: Any, layer: torch.nn.Module, index: int, /, *args: Any, **kwargs: Any) -> Any:
    def narrow(given: Any) -> Any:
        return given.layers[index] if isinstance(given, FixedCache) else given

    return run(layer, [narrow(given) for given in args], {name: narrow(v) for name, v in kwargs.items()})


def _run_compiled(layer: torch.nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
    for given in (*args, *kwargs.values()):  # the cache's length is symbolic from the start
        if isinstance(given, FixedLayer):
            torch._dynamo.maybe_mark_dynamic(given.keys, 2)
            torch._dynamo.maybe_mark_dynamic(given.values, 2)
        elif isinstance(given, FixedQuantizedLayer):
            torch._dynamo.maybe_mark_dynamic(given.pages.cache.pool, 0)
            torch._dynamo.maybe_mark_dynamic(given.pages.cache.block_table, 1)
        elif isinstance(given, torch.Tensor) and given.dtype == torch.bool and given.ndim == 4:
            torch._dynamo.maybe_mark_dynamic(given, 3)
    return compiler.run_compiled_layer(layer, args, kwargs)
