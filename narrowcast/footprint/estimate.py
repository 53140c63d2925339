"""Adds up a job's memory from a dry run, the KV cache's plan and DeepSpeed's settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..generation import plan_kv_cache
from ..generation.paged.runner import PREFILL_TOKENS
from ..integrations.transformers.generation import is_stateful
from ..module_inject.config import ConfigError
from ..module_inject.planning import Footprint, JobMemory, Plan
from ..ops.attention import PAGE_TOKENS, KVCache
from ..ops.quant import ceil_div
from ..ops.runtime import suggestion
from .dry_run import DryRun
from .job import Generation, Job, Training, is_named
from .optimizer import TrainingMemory
from .tracker import MAX_COMPUTED

PROBE_TOKENS = 128


def estimate(plan: Plan, job: Job) -> JobMemory:
    """The memory of `job`, for any placement. The plan's model is on the meta device."""
    if job.batch * job.length > MAX_COMPUTED:
        raise ValueError(f"a job may have {MAX_COMPUTED} tokens at once; give a smaller batch or length")
    return _generation(plan, job) if isinstance(job, Generation) else _training(plan, job)


def _generation(plan: Plan, job: Generation) -> JobMemory:
    format = plan.settings.block.kv_cache
    job = replace(job, length=ceil_div(job.length, PAGE_TOKENS) * PAGE_TOKENS)  # the pool gives whole pages
    with _explaining(plan):
        run = DryRun(plan)
        activations, _ = run.prefill(*_largest_pass(plan, job), use_cache=False)
        states, keys_and_values = _cache(run, job)
    cache = states + (sum(_quantized_cache(run, format, job)) if format else keys_and_values)
    return lambda placement: Footprint({"kv_cache": cache, "activations": activations})


def _largest_pass(plan: Plan, job: Generation) -> tuple[int, int]:
    """Its batch and length. Over the pool, prompts run in chunks; transformers' loop runs them whole."""
    model, settings = plan.model, plan.settings
    sends_tokens = settings.parallelism and not settings.parallelism.is_tensor
    if getattr(model.config, "is_encoder_decoder", False) or settings.stage == 3 or sends_tokens:
        return job.batch, job.prompt_length
    # Not every recurrent layer can go on from its state.
    length = job.prompt_length if is_stateful(model) else min(job.prompt_length, PREFILL_TOKENS)
    return min(job.batch, ceil_div(PREFILL_TOKENS, length)), length


def _cache(run: DryRun, job: Generation) -> tuple[int, int]:
    """Any recurrent state, and what the tokens add. Short runs give both, and a long one can be slow."""
    short, long = (run.prefill(job.batch, n * PROBE_TOKENS, use_cache=True)[1] for n in (1, 2))
    return 2 * short - long, (long - short) * job.length // PROBE_TOKENS


def _quantized_cache(run: DryRun, format: str, job: Generation) -> Iterator[int]:
    for layer in plan_kv_cache(run.model, format).layers.values():
        if layer.head_size is None:
            yield job.batch * job.length * 2 * layer.heads * (layer.key_size + layer.value_size)
        else:
            tokens = min(job.length, layer.window or job.length)
            yield KVCache.contiguous(format, job.batch, layer.heads, tokens, layer.head_size, "meta").nbytes


def _training(plan: Plan, job: Training) -> JobMemory:
    if plan.settings.block.offload_experts:
        raise ConfigError("offload_experts is for inference only; remove it to plan for training")
    if (parallelism := plan.settings.parallelism) and parallelism.is_tensor:
        raise ConfigError("tensor_parallel is for inference; use expert_parallel to plan for training")
    sites = plan.sites.values()
    for target in job.lora.targets if job.lora else ():
        if not any(is_named(site, target) for site in sites):
            parts = {part for site in sites for part in site.name.split(".") if not part.isdecimal()}
            raise ValueError(
                f"no Linear or expert weight is named {target!r}; {suggestion(target, sorted(parts))}"
            )
    with _explaining(plan):
        run = DryRun(plan, job.lora)
        activations, graph_pool = run.train(job.batch, job.length, job.gradient_checkpointing)
    return TrainingMemory(plan, run, activations, graph_pool)


@contextmanager
def _explaining(plan: Plan) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # a model's code may raise anything
        name, cause = type(plan.model).__name__, f"{type(error).__name__}: {error}".splitlines()[0]
        raise ValueError(
            f"cannot count activations, since this job fails on a {name} without weights ({cause}); "
            "change the job, or give --weights-only"
        ) from error
