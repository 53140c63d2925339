"""Chooses between our loop and transformers' own, and keeps the last step's graph for the next call."""

import inspect
import sys
import threading
import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin, StoppingCriteriaList, StopStringCriteria

from ..integrations.peft import base_model
from ..integrations.transformers import generation as hf
from ..module_inject.parallel import tensor_parallel_group
from ..ops.runtime import capture_lock
from . import compiler, support
from .decode_copy import fingerprint, make_decode_copy, with_packed_attention
from .fixed_cache import FixedCache, FixedQuantizedCache
from .kv_plan import KVPlan, plan_kv_cache
from .loop import decode, length_limit
from .runner import DecodeStep, capacity_for

MAX_KEPT_SHARE = 1 / 16  # of the GPU's memory: a larger cache is freed when its call ends
POSITIONAL = tuple(inspect.signature(GenerationMixin.generate).parameters)[2:]  # after the prompt


class Generator:
    """`model.generate` for a transformers model or a PEFT model around one, with any quantized KV cache."""

    def __init__(self, model: Any, kv_cache: str | None = None) -> None:
        self._model = model
        self._plan = plan_kv_cache(model, kv_cache) if kv_cache else None
        self._lock = threading.RLock()
        self._warned: set[str] = set()
        self._fingerprint: list[Any] = []
        # These hold while the fingerprint does.
        self._copies: dict[bool, Any] = {}  # by whether they are compiled
        self._failures: dict[tuple[int, bool], str] = {}  # by batch size, and whether compiled
        self._kept: DecodeStep | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The prompt stays in its place, where PEFT looks for it.
        prompt, kwargs = args[:1], dict(zip(POSITIONAL, args[1:], strict=False), **kwargs)
        if self._plan and "past_key_values" in kwargs:
            kwargs[hf.CACHE_KEY] = kwargs.pop("past_key_values")
        model = base_model(self._model)
        with self._lock:
            config, others = hf.split_arguments(model, kwargs)
            plan = self._plan_for(config, others)
            reasons = chain(support.unsupported_model(model), support.unsupported_call(config, others))
            if reason := next(reasons, None):
                self._warn("CUDA graphs", reason)
                if plan and kwargs.get(hf.CACHE_KEY) is None:
                    kwargs[hf.CACHE_KEY] = plan.new_cache()
                with _stock_lock(model, config):
                    return self._for_stock_loop(self._model, plan).generate(*prompt, **kwargs)

            # transformers hands a custom loop no streamer, and then forgets the tokenizer too.
            if config.stop_strings is not None and kwargs.get("tokenizer") is not None:
                strings = StopStringCriteria(kwargs["tokenizer"], config.stop_strings)
                criteria = StoppingCriteriaList([strings, *(kwargs.get("stopping_criteria") or ())])
                kwargs |= {"stop_strings": None, "stopping_criteria": criteria}
            loop = partial(self._loop, plan, kwargs.get("streamer"))
            return self._model.generate(*prompt, **kwargs | {"custom_generate": loop})

    def _plan_for(self, config: Any, arguments: dict[str, Any]) -> KVPlan | None:
        """The plan of the quantized cache, if there is one and this call can use it."""
        if self._plan is None:
            return None
        default = None if self._plan.quantizes else "the model's heads are too small or too wide for it"
        if reason := next(support.unsupported_by_kv_cache(self._model, config, arguments), default):
            self._warn_once(f"generate runs without the quantized KV cache, because {reason}")
        return None if reason else self._plan

    def _for_stock_loop(self, model: Any, plan: KVPlan | None) -> Any:
        if plan is None or plan.why_dequantized:
            return model
        modules = base_model(model).named_modules()
        replaced = next((name or "the model" for name, module in modules if "forward" in vars(module)), None)
        if replaced is None:
            return with_packed_attention(model)
        # A copy would call the original, whose attention takes only tensors.
        self._warn_once(f"the KV cache is dequantized for each token, because {replaced} has its own forward")
        return model

    def _loop(
        self,
        plan: KVPlan | None,
        streamer: Any,
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Any:
        arguments = input_ids, logits_processor, stopping_criteria, generation_config
        new_cache = plan.new_cache if plan else partial(DynamicCache, config=model.config)

        def stock(reason: str | None = None) -> Any:
            if reason:
                self._warn("CUDA graphs", reason)
            proxy, inputs[hf.CACHE_KEY] = self._for_stock_loop(model, plan), new_cache()
            with _stock_lock(model, generation_config):
                return hf.run_stock_loop(proxy, *arguments, streamer=streamer, **inputs)

        (batch, length), max_length = input_ids.shape, length_limit(stopping_criteria)
        if length + 1 >= max_length:  # the prompt's pass is the only one
            return stock()
        # Again, because PEFT adds hooks and swaps methods inside its generate.
        if reason := next(support.unsupported_model(model), None):
            return stock(reason)
        if (now := [plan is None, *fingerprint(model)]) != self._fingerprint:
            self._fingerprint, self._copies, self._failures, self._kept = now, {}, {}, None
        if plan and plan.why_dequantized:
            return stock(f"the KV cache is dequantized for each token: {plan.why_dequantized}")
        if reason := next(support.unsupported_step(model, batch, inputs), self._failures.get((batch, False))):
            return stock(reason)

        # Nothing is kept while it runs, so neither an error nor a nested call can leave it half used.
        step, self._kept = self._kept, None
        if step is None or not step.suits(batch, length, max_length):
            kind = FixedQuantizedCache if plan else FixedCache
            step = DecodeStep(kind(batch, capacity_for(length, max_length), model.device))
        inputs[hf.CACHE_KEY] = new_cache()
        logits = hf.prefill(model, input_ids, generation_config, inputs)
        if (mask := inputs["attention_mask"]) is None:  # transformers may drop one that hides nothing
            mask = torch.ones_like(input_ids)
        step.start(inputs[hf.CACHE_KEY], mask, inputs["position_ids"], max_length)
        compiled = compiler.is_enabled_on(model.device) and not generation_config.disable_compile
        if reason := self._prepare(step, model, compiled):
            del step
            return stock(reason)
        output = decode(step, logits, *arguments, streamer, _positions(model), tensor_parallel_group(model))
        self._kept = step if _is_small(step) else None
        if not generation_config.return_dict_in_generate:
            return output.sequences
        output[hf.CACHE_KEY] = new_cache()
        step.cache.copy_to(output[hf.CACHE_KEY], output.sequences.shape[1] - 1)
        return output

    def _prepare(self, step: DecodeStep, model: Any, wants_compiled: bool) -> str | None:
        """Gives `step` the fastest decode copy that works, or says why none does."""
        batch, reason = len(step.tokens), None
        for compiled in (True, False) if wants_compiled else (False,):
            if (batch, compiled) in self._failures:
                continue
            if compiled not in self._copies:
                run_layer = compiler.run_compiled_layer if compiled else compiler.run_layer
                self._copies[compiled] = make_decode_copy(model, run_layer)
            try:
                if step.model is not self._copies[compiled]:
                    step.prepare(self._copies[compiled])
            except Exception as error:
                if isinstance(error, torch.OutOfMemoryError) and tensor_parallel_group(model):
                    raise  # the other ranks have gone on, and wait in a collective
                reason = support.describe_trial(error)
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
    """The lock that keeps captures away while transformers' loop may draw random numbers."""
    draws = config.do_sample or model.training
    return capture_lock if draws and model.device.type == "cuda" else nullcontext()


def _positions(model: Any) -> int:
    return int(getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize)


def _is_small(step: DecodeStep) -> bool:
    device = step.tokens.device
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    return step.cache.nbytes <= max(MAX_KEPT_SHARE * memory, 2**28)
