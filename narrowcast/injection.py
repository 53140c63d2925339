"""Runs the pipeline, and prepares its model for the DeepSpeed engine that the settings describe."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from .integrations.deepspeed.groups import join_group
from .integrations.deepspeed.zero import (
    Sharder,
    check_libaio,
    check_sharded,
    mark_moe_blocks_as_leaves,
    put_a_float_first,
)
from .integrations.gradient_checkpointing import upgrade_checkpointing
from .integrations.ranks import check_all_ranks_call, start_alone_if_not_launched
from .module_inject.apply import Sink, Source, apply
from .module_inject.auto_ep import check_not_replaced
from .module_inject.config import ConfigError
from .module_inject.frozen import has_adapters
from .module_inject.layers import quantized_layers
from .module_inject.parallel import split_adapters, split_layer
from .module_inject.planning import Plan, Report, make_plan, plan_split, unwrapped
from .module_inject.quantizers import Batches, checked_batches, checksums
from .module_inject.scatter import ScatteringSource
from .module_inject.settings import Settings
from .module_inject.sharding import is_sharded


def inject_model(model: nn.Module, settings: Settings, calibration: Batches | None = None) -> Report:
    """Injects a model that has its weights. An engine may have changed it already."""
    block, modules = settings.block, dict(model.named_modules())
    is_adapted = block.training != "fp8" and has_adapters(model)
    with unwrapped(model, settings) as bare, ExitStack() as stack:
        if is_sharded(*bare.parameters()):
            if not quantized_layers(bare) and block.training != "fp8" and block.changes_weights:
                raise ConfigError(
                    "ZeRO-3 has already sharded this model; load it with narrowcast.from_pretrained, "
                    "or build it outside zero.Init and inject before the engine starts"
                )
            check_sharded(bare, settings)
        if block.training == "fp8":
            check_not_replaced(bare)
        plan = make_plan(bare, settings)
        to_pack = [site for step in plan.steps for site in step.sites if site.storage is None]
        if is_adapted and to_pack:
            from .integrations.peft.lora import quantizing_under_adapters  # PEFT is optional

            stack.enter_context(quantizing_under_adapters(modules, to_pack))
        report = run_pipeline(plan, calibration=calibration)
    split_adapters(model)
    return report


def run_pipeline(
    plan: Plan, source: Source | None = None, sink: Sink | None = None, calibration: Batches | None = None
) -> Report:
    model, settings = plan.model, plan.settings
    # The engine would shard with a swapper of its own.
    shards_to_nvme = settings.offload == "nvme" and sink is None and not is_sharded(*model.parameters())
    if shards_to_nvme:
        check_libaio()
        start_alone_if_not_launched()
        check_all_ranks_call("inject")
    kv_cache = describe_kv_cache(plan)  # first, since it may refuse the model
    if split := plan_split(plan):
        plan, group = split.plan, join_group(split.parallelism, plan.device)
        if calibration is not None:  # or the shards of a weight would come from different calibrations
            calibration = checked_batches(calibration, model)
            if len(set(group.all_gather_object(checksums(calibration)))) > 1:
                raise ValueError("the ranks were given different calibration batches; give each all of them")
        if source and calibration is None:  # which every rank does for itself, on whole layers
            source = ScatteringSource(source, split, group)
        sink = partial(split_layer, split.cuts, group, isinstance(source, ScatteringSource))

    report = apply(plan, source, sink, calibration)
    report = replace(report, kv_cache=kv_cache, split=split.report_lines() if split else ())

    if settings.stage == 3:
        put_a_float_first(model, settings.dtype or torch.float32)
        mark_moe_blocks_as_leaves(model)
    if shards_to_nvme:
        Sharder(model, settings, settings.dtype)(model)
    if quantized_layers(model):
        upgrade_checkpointing(model)
    # With a static cache, transformers would capture a graph, in which the reference cannot read group sizes.
    if report.device.type == "cuda" and any(row.kernel == "reference" for row in report.layers):
        for module in filter(quantized_layers, model.modules()):
            if (generation := vars(module).get("generation_config")) is not None:
                generation.disable_compile = True
    return report


def describe_kv_cache(plan: Plan) -> tuple[str, ...]:
    if (format := plan.settings.block.kv_cache) is None:
        return ()
    from .generation import plan_kv_cache  # imports transformers, which is optional

    return tuple(plan_kv_cache(plan.model, format).report_lines())
