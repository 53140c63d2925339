"""Chooses between our loop and transformers' own, and keeps the last step's graph for the next call."""

import inspect
import sys
import threading
import traceback
import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin, StoppingCriteriaList, StopStringCriteria

from ..ops.runtime import capture_lock
from . import attention, compiler, objections
from .cache import CACHE_KEY, FixedCache
from .loop import decode, length_limit
from .step import Step, capacity_for
from .twin import fingerprint, make_twin

KEPT_SHARE = 1 / 16  # of the GPU's memory: a larger cache is freed when its call ends
POSITIONAL = tuple(inspect.signature(GenerationMixin.generate).parameters)[1:]


class Generator:
    """`model.generate`, for a transformers model or a PEFT model around one."""

    ATTENTION = attention.NAME  # of a step
    FIXED_CACHE = FixedCache

    def __init__(self, model: Any) -> None:
        self._model = model
        self._lock = threading.RLock()
        self._warned: set[str] = set()
        self._fingerprint: list[Any] = []
        # These hold while the fingerprint does.
        self._twins: dict[bool, Any] = {}  # by whether they are compiled
        self._failures: dict[tuple[int, bool], str] = {}  # by batch size, and whether compiled
        self._kept: Step | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._base_model()
        named = dict(zip(POSITIONAL[1:], args[1:], strict=False), **kwargs)
        config, others = model._prepare_generation_config(**{"generation_config": None} | named)
        if reason := next(chain(objections.to_model(model), objections.to_call(config, others)), None):
            self._warn("CUDA graphs", reason)
            with _stock_lock(model, config):
                return self._stock_generate(*args, **kwargs)

        # transformers hands a custom loop no streamer, and then forgets the tokenizer too.
        if config.stop_strings is not None and named.get("tokenizer") is not None:
            strings = StopStringCriteria(named["tokenizer"], config.stop_strings)
            criteria = StoppingCriteriaList([strings, *(named.get("stopping_criteria") or ())])
            named |= {"stop_strings": None, "stopping_criteria": criteria}
        loop = partial(self._loop, named.get("streamer"))
        with self._lock:
            # The prompt stays in its place, where PEFT looks for it.
            return self._model.generate(*args[:1], **named | {"custom_generate": loop})

    def _base_model(self) -> Any:
        return self._model.get_base_model() if hasattr(self._model, "get_base_model") else self._model

    def _empty_cache(self) -> Any:
        return DynamicCache(config=self._base_model().config)

    def _stock_generate(self, *args: Any, **kwargs: Any) -> Any:
        return self._for_stock_loop(self._model).generate(*args, **kwargs)

    def _for_stock_loop(self, model: Any) -> Any:
        return model

    def _loop(
        self,
        streamer: Any,
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Any:
        arguments = input_ids, logits_processor, stopping_criteria, generation_config

        def stock(**changed: Any) -> Any:
            with _stock_lock(model, generation_config):
                return self._for_stock_loop(model)._sample(*arguments, streamer=streamer, **inputs | changed)

        max_length = length_limit(stopping_criteria)
        if input_ids.shape[1] + 1 >= max_length:  # the prompt's pass is the only one
            return stock()
        # Again, because PEFT adds hooks and swaps methods inside its generate.
        if reason := next(objections.to_model(model), None):
            self._warn("CUDA graphs", reason)
            return stock()
        if (now := fingerprint(model)) != self._fingerprint:
            self._fingerprint, self._twins, self._failures, self._kept = now, {}, {}, None

        batch = len(input_ids)
        if not (reason := self._failures.get((batch, False)) or self._objection(model, batch, inputs)):
            step = self._take_step(batch, input_ids.shape[1], max_length, model.device)
            logits = model._prefill(input_ids, generation_config, inputs).logits[:, -1]
            if (mask := inputs["attention_mask"]) is None:  # transformers may drop one that hides nothing
                mask = torch.ones_like(input_ids)
            step.start(inputs[CACHE_KEY], mask, inputs["position_ids"], max_length)
            compiled = compiler.pays_on(model.device) and not generation_config.disable_compile
            if not (reason := self._prepare(step, model, compiled)):
                output = decode(step, logits, *arguments, streamer, _positions(model))
                self._kept = step if _is_small(step) else None
                if not generation_config.return_dict_in_generate:
                    return output.sequences
                output[CACHE_KEY] = self._empty_cache()
                step.cache.copy_to(output[CACHE_KEY], output.sequences.shape[1] - 1)
                return output
            del step
        self._warn("CUDA graphs", reason)
        return stock(**{CACHE_KEY: self._empty_cache()})

    def _objection(self, model: Any, batch: int, inputs: dict[str, Any]) -> str | None:
        positions = inputs.get("position_ids")
        if "attention_mask" not in inputs or positions is None or positions.ndim != 2:
            return "the model does not take a mask and one position for each token"
        return next(objections.to_kernels(model, batch), None)

    def _take_step(self, batch: int, length: int, max_length: int, device: torch.device) -> Step:
        """Nothing is kept while it runs, so neither an error nor a nested call can leave it half used."""
        kept, self._kept = self._kept, None
        if kept is not None and kept.suits(batch, length, max_length):
            return kept
        return Step(self.FIXED_CACHE(batch, capacity_for(length, max_length), device))

    def _prepare(self, step: Step, model: Any, wants_compiled: bool) -> str | None:
        """Gives `step` the fastest twin that works, or says why none does."""
        batch, reason = len(step.tokens), None
        for compiled in (True, False) if wants_compiled else (False,):
            if (batch, compiled) in self._failures:
                continue
            if compiled not in self._twins:
                self._twins[compiled] = make_twin(model, compiled, self.ATTENTION)
            try:
                if step.twin is not self._twins[compiled]:
                    step.prepare(self._twins[compiled])
            except Exception as error:
                reason = _describe(error)
                if not isinstance(error, torch.OutOfMemoryError):  # which a shorter call may not meet
                    self._failures[batch, compiled] = reason
            else:
                if reason:
                    self._warn("torch.compile", reason)
                return None
        return reason

    def _warn(self, missing: str, reason: str) -> None:
        self._warn_once(f"generate runs without {missing}, and so more slowly, because {reason}")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            # First, so that as an error it is raised every time.
            warnings.warn(f"narrowcast: {message}", stacklevel=3)
            self._warned.add(message)


def _stock_lock(model: Any, config: Any) -> AbstractContextManager[Any]:
    """transformers' loop may draw random numbers at any moment, so no graph is captured while it does."""
    draws = config.do_sample or model.training
    return capture_lock if draws and model.device.type == "cuda" else nullcontext()


def _positions(model: Any) -> int:
    return int(getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize)


def _is_small(step: Step) -> bool:
    device = step.tokens.device
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    return step.cache.nbytes <= max(KEPT_SHARE * memory, 2**28)


def _describe(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    summary = " ".join(str(error).split())[:400]
    return f"a trial step raised {type(error).__name__} in {place.name}: {summary}"
