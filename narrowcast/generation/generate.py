"""`generate` and `generate_batch` of an engine. Chooses between our loops and transformers' own."""

import gc
import inspect
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from transformers import DynamicCache, GenerationMixin, StoppingCriteriaList, StopStringCriteria

from ..integrations.deepspeed.gathering import gathered, has_shards
from ..integrations.peft import base_model
from ..integrations.transformers import generation as hf
from ..integrations.transformers import stock_generate
from ..integrations.transformers.fingerprint import Fingerprint
from ..integrations.transformers.generation import LoopCall
from ..module_inject.parallel import expert_parallel_group, parallel_group
from ..ops.runtime import capture_lock
from . import batch_job, memory, support
from .decode_copy import shallow_copy, with_packed_attention
from .facts import ModelFacts
from .fused import Fusion
from .hf_cache import Fill
from .kv_plan import KVPlan, plan_kv_cache
from .loop import decode
from .paged import PaddedPrompts, PagedEngine, Probes
from .support import UnsupportedError
from .waiting import PoolFullError, finish_in_halves, why_no_row_waits

POSITIONAL = tuple(inspect.signature(GenerationMixin.generate).parameters)[2:]  # after the prompt


class Generator:
    """`model.generate` for a transformers model or a PEFT model around one, with any quantized KV cache."""

    def __init__(self, model: Any, kv_cache: str | None = None, keeps_memory: bool = True) -> None:
        """Unless it `keeps_memory`, each call frees its cache and its graphs, as a training step needs."""
        self._model, self._kv_cache, self._keeps_memory = model, kv_cache, keeps_memory
        self._plan = plan_kv_cache(model, kv_cache) if kv_cache else None
        self._lock = threading.RLock()
        # Each is given once, but as an error it is raised every time.
        self._warn = cache(lambda message: warnings.warn(f"narrowcast: {message}", stacklevel=2))
        self._slower = partial(_warn_slower, self._warn)
        self._facts = ModelFacts()  # remembered only while there is an engine
        self._fingerprint: Fingerprint | None = None
        self._plan_of_engine: KVPlan | None = None
        self._probes: Probes | None = None
        self._is_kept = keeps_memory  # after the current call
        self._engine: PagedEngine | None = None  # which holds while the fingerprint does
        self.report = ""  # which layers the last call fused, and why not the others

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The prompt stays in its place, where PEFT looks for it.
        prompt, kwargs = args[:1], dict(zip(POSITIONAL, args[1:], strict=False), **kwargs)
        if self._plan and "past_key_values" in kwargs:
            kwargs[hf.CACHE_KEY] = kwargs.pop("past_key_values")
        model = base_model(self._model)
        config, others = hf.split_arguments(hf.without_config_check(shallow_copy(model)), kwargs)
        with self._turn(
            partial(memory.cache_of_call, model, config, *prompt, *others.values())
        ) as was_gathered:
            if was_gathered:  # no rank needs another until the call ends
                kwargs["synced_gpus"] = others["synced_gpus"] = False
            plan = self._plan_for(config, others)
            reason = self._unsupported_model() or next(support.unsupported_call(model, config, others), None)
            if not reason and self._facts.ask(expert_parallel_group, model):
                reason = support.SIZED_ON_THE_HOST
            if reason:
                self._slower("CUDA graphs", reason)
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

    def generate_batch(
        self,
        prompts: Sequence[Sequence[int]],
        generation_config: Any = None,
        *,
        max_new_tokens: int | Sequence[int] | None = None,
        max_batch_size: int = batch_job.MAX_BATCH_SIZE,
        max_cache_tokens: int | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Continues each prompt, with continuous batching. `options` override the generation config."""
        model = base_model(self._model)
        with self._turn(), torch.no_grad():  # first, since under ZeRO-3 the other ranks wait for this one
            with batch_job.refusing_together(model):
                job = batch_job.BatchJob(model, prompts, generation_config, max_new_tokens, options)
                job.check(max_batch_size, max_cache_tokens)
            job.check_same_on_all_ranks(max_batch_size, max_cache_tokens)
            try:
                if reason := self._unsupported_model():
                    raise UnsupportedError(reason)
                job.run(self._engine_for(model, self._plan), max_batch_size, max_cache_tokens)
            except UnsupportedError as error:
                self._slower("continuous batching", str(error))
                with _stock_lock(model, job.config):
                    job.run_one_by_one(self._model, self._plan)
        return job.outputs()

    def free_memory(self) -> None:
        """Drops the cache and the graphs that are kept for the next call."""
        with self._lock:
            self._engine = None

    @contextmanager
    def _turn(self, cache_bytes: Callable[[], int] = int) -> Iterator[bool]:
        """Holds the lock, and any sharded weights that fit beside the cache. Says if it gathered them."""

        def room(device: torch.device) -> int:
            return int(memory.WEIGHTS_SHARE * memory.pool_budget(device)) - cache_bytes()

        with self._lock, stock_generate(), ExitStack() as stack:
            model = self._model
            if self._engine:
                self._facts.refresh(model)
            else:  # a call that has to capture, or falls back, gains nothing from them
                self._facts.forget()
            was_gathered = self._facts.ask(has_shards, model) and stack.enter_context(gathered(model, room))
            # Gathered weights move, and NCCL cannot shut down while a graph holds its collectives.
            is_split = self._facts.ask(parallel_group, model) is not None
            self._is_kept = self._keeps_memory and not was_gathered and not is_split
            try:
                yield was_gathered
            finally:
                if self._probes:
                    self._note(self._probes.fusion)
                if not self._is_kept:
                    self.free_memory()
                if is_split:  # every rank must probe, or none
                    self._probes = None

    def _unsupported_model(self) -> str | None:
        return self._facts.ask(support.unsupported_model, self._model) or support.unsupported_context()

    def _note(self, fusion: Fusion) -> None:
        is_rank_0 = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        report, is_on_gpu = fusion.report(), base_model(self._model).device.type == "cuda"
        if is_rank_0 and is_on_gpu and not fusion.is_whole and report not in ("", self.report):
            logging.getLogger("narrowcast").warning("narrowcast: some layers decode more slowly\n%s", report)
        self.report = report

    def _engine_for(self, model: Any, plan: KVPlan | None) -> PagedEngine:
        before, now = self._fingerprint, self._facts.ask(Fingerprint, model)
        has_same_plan = plan is self._plan_of_engine
        if before is None or self._probes is None or now.structure != before.structure or not has_same_plan:
            self._engine, self._probes = None, Probes(model)
        elif now.addresses != before.addresses:
            self._engine = None
        if self._engine is None:
            # It gets a copy, since a model that holds its generator must not be held by it.
            self._engine = PagedEngine(
                shallow_copy(model), self._probes, self._kv_cache if plan else None, self._slower
            )
        self._fingerprint, self._plan_of_engine, self._engine.is_kept = now, plan, self._is_kept
        return self._engine

    def _plan_for(self, config: Any, arguments: dict[str, Any]) -> KVPlan | None:
        """The plan of the quantized cache, if there is one and this call can use it."""
        if self._plan is None:
            return None
        default = None if self._plan.quantizes else "the model's heads are too small or too wide for it"
        if reason := next(support.unsupported_by_kv_cache(self._model, config, arguments), default):
            self._warn(f"generate runs without the quantized KV cache, because {reason}")
        return None if reason else self._plan

    def _for_stock_loop(self, model: Any, plan: KVPlan | None) -> Any:
        if plan is None or plan.why_dequantized:
            return model
        modules = base_model(model).named_modules()
        replaced = next((name or "the model" for name, module in modules if "forward" in vars(module)), None)
        if replaced is None:
            return with_packed_attention(model)
        # A copy would call the original, whose attention takes only tensors.
        self._warn(f"the KV cache is dequantized for each token, because {replaced} has its own forward")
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
        """The custom loop that transformers' `generate` calls once it has prepared the arguments."""
        call = LoopCall(input_ids, logits_processor, stopping_criteria, generation_config, streamer, inputs)
        return self._run(model, plan, call)

    def _run(self, model: Any, plan: KVPlan | None, call: LoopCall) -> Any:
        # If the prompt's pass is the only one, it pays only for graphs that are there already. A seed
        # must give the same token either way, so sampling never takes them.
        is_warm = self._engine is not None and self._engine.prefills_in_graphs(call.input_ids)
        if call.input_ids.shape[1] + 1 >= call.max_length and (call.config.do_sample or not is_warm):
            return self._run_stock(model, plan, call)
        # An error's frames hold the pool, so the call goes on only after its handler.
        try:
            return self._run_paged(model, plan, call)
        except UnsupportedError as error:
            reason, full = str(error), None
        except PoolFullError as error:
            reason, full = str(error), error.with_traceback(None)
        if full and _can_go_on_in_halves(call, full):
            self._slower("one pass for the whole batch", reason)
            return self._run_in_halves(model, plan, call, full)
        self._slower("CUDA graphs", reason)
        return self._run_stock(model, plan, call)

    def _run_paged(self, model: Any, plan: KVPlan | None, call: LoopCall) -> Any:
        # Again, because PEFT adds hooks inside its generate.
        if model is not self._model and (reason := support.unsupported_model(model)):
            raise UnsupportedError(reason)
        _check_inputs(plan, call.inputs)
        engine = self._engine_for(model, plan)
        output, pool = _decode(engine, call)
        if not call.config.return_dict_in_generate:
            return output.sequences
        output[hf.CACHE_KEY] = engine.lend(_new_cache(model, plan), pool)
        return output

    def _run_in_halves(self, model: Any, plan: KVPlan | None, call: LoopCall, full: PoolFullError) -> Any:
        def run(texts: torch.Tensor, **changes: Any) -> Any:
            changes[hf.CACHE_KEY] = _new_cache(model, plan)  # in case it runs in transformers' loop
            return self._run(model, plan, call._replace(input_ids=texts, inputs=call.inputs | changes))

        return finish_in_halves(run, full, call)

    def _run_stock(self, model: Any, plan: KVPlan | None, call: LoopCall) -> Any:
        inputs = call.inputs | ({hf.CACHE_KEY: plan.new_cache()} if plan else {})
        with _stock_lock(model, call.config):
            return hf.run_stock_loop(self._for_stock_loop(model, plan), call._replace(inputs=inputs))


class ModelGenerator(Generator):
    """What a quantized model's own `generate` keeps. It holds the model only during a call."""

    def __init__(self) -> None:
        super().__init__(None)

    def run(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        with self._lock, patch.object(self, "_model", model):
            return self(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the model makes its own

    def __del__(self) -> None:
        """Frees the weights with the model. The copies of its layers hold them, and refer to themselves."""
        if self._fingerprint is not None and not sys.is_finalizing():
            self._engine = self._fingerprint = None
            self._facts.forget()
            if gc.isenabled():  # which it is not during a capture
                gc.collect()


def _decode(engine: PagedEngine, call: LoopCall) -> tuple[Any, dict[int, Fill]]:
    """The output without its cache, and how to read each layer of that from the pool."""
    with engine.lockstep(call) as (step, logits):
        output, returns_cache = decode(engine.model, step, logits, call), call.config.return_dict_in_generate
        return output, step.fills(output.sequences.shape[1] - 1) if returns_cache else {}


def _can_go_on_in_halves(call: LoopCall, full: PoolFullError) -> bool:
    """If not, transformers' loop starts over. It raises if it is too late for that too."""
    reason = why_no_row_waits(call)
    if not PaddedPrompts(call.input_ids, 0, call.inputs).is_packed:
        reason = "the prompts are not plain text"
    if reason and full.new_tokens:
        advice = "use a smaller batch or fewer new tokens, or generate_batch, in which requests wait"
        raise torch.OutOfMemoryError(f"{full}, and no row can wait, since {reason}; {advice}")
    return not reason and (bool(full.new_tokens) or len(call.input_ids) > 1)


def _new_cache(model: Any, plan: KVPlan | None) -> Any:
    return plan.new_cache() if plan else DynamicCache(config=model.config)


def _check_inputs(plan: KVPlan | None, inputs: dict[str, Any]) -> None:
    if plan and plan.why_dequantized:
        raise UnsupportedError(f"the KV cache is dequantized for each token: {plan.why_dequantized}")
    if "attention_mask" not in inputs or inputs.get("position_ids") is None:
        raise UnsupportedError("the model does not take a mask and positions")


def _warn_slower(warn: Callable[[str], None], missing: str, reason: str) -> None:
    warn(f"generate runs without {missing}, and so more slowly, because {reason}")


def _stock_lock(model: Any, config: Any) -> AbstractContextManager[Any]:
    """The lock that keeps captures away while transformers' loop may draw random numbers."""
    draws = getattr(config, "do_sample", True) or model.training
    return capture_lock if draws and model.device.type == "cuda" else nullcontext()
