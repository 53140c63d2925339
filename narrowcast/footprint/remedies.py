"""Finds the changes to a job with which it fits."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ..module_inject.planning import Memory, Placement, Plan, make_budget
from .estimate import estimate
from .job import Generation, Job

OFFLOAD_OPTIMIZER = '"zero_optimization": {{"stage": {}, "offload_optimizer": {{"device": "cpu"}}}}'


def find_job_remedies(plan: Plan, job: Job, placement: Placement, memory: Memory) -> list[str]:
    """For each kind of change, the mildest that is enough. Those to the weights are `find_remedies`' own."""

    def fits(plan: Plan, job: Job) -> bool:
        with suppress(ValueError):  # the model cannot take the change
            return make_budget(plan, placement, memory, estimate(plan, job)).fits
        return False

    if not make_budget(plan, placement, memory).fits:
        return []
    remedies = []
    for choices in _changes(plan, job):
        if text := next((text for text, changed in choices.items() if fits(*changed)), None):
            remedies.append(text)
    if batch := bisect_left(range(1, job.batch), True, key=lambda n: not fits(plan, replace(job, batch=n))):
        remedies.append(f"--batch {batch}")
    return remedies


def _changes(plan: Plan, job: Job) -> Iterator[dict[str, tuple[Plan, Job]]]:
    settings = plan.settings
    if isinstance(job, Generation):
        blocks = {name: settings.block.model_copy(update={"kv_cache": name}) for name in ("fp8", "int4")}
        yield {
            f'"kv_cache": "{name}"': (replace(plan, settings=replace(settings, block=block)), job)
            for name, block in blocks.items()
        }
        return
    if not job.gradient_checkpointing:
        yield {"--gradient-checkpointing": (plan, replace(job, gradient_checkpointing=True))}
    stage = 3 if settings.stage == 3 else 2
    zero = (settings.get("zero_optimization") or {}) | {
        "stage": stage,
        "offload_optimizer": {"device": "cpu"},
    }
    offloading = replace(settings, deepspeed=settings.deepspeed | {"zero_optimization": zero})
    yield {OFFLOAD_OPTIMIZER.format(stage): (replace(plan, settings=offloading), job)}
