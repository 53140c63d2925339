"""Carries out a plan a weight at a time, so that the original and the result are never both whole."""

import warnings
from collections.abc import Callable, Iterable

import torch
from rich.console import Console
from rich.progress import track
from torch import nn

from .. import ops
from ..op_builder.all_ops import ExpertCacheBuilder, QuantizerBuilder, RoutingBuilder
from ..ops.gemm import KERNELS, fp8_train
from ..ops.moe import copy_to_host
from ..ops.runtime import load_together
from .auto_ep import check_not_replaced, trained_blocks, watch_blocks
from .config import Config, ConfigError
from .expert_marks import copy_marks
from .layers import (
    CODES,
    SCALES,
    Storage,
    check_tags_before_loading,
    convert,
    make_sparse,
    start_training,
    stop_training,
)
from .planning import (
    REWRITTEN,
    Plan,
    Report,
    Step,
    Target,
    check_offload,
    check_values,
    is_offloaded,
    keep_on_host,
    make_caches,
    make_plan,
    make_report,
    storage_of,
    stored_view,
    whole_bytes,
)
from .quantizers import quantize_weight, relative_error

Supply = Callable[[list[Step]], Iterable[Step]]  # yields each step once its weight is in the model


def already_loaded(steps: list[Step]) -> Iterable[Step]:
    if any(step.trained for step in steps):  # training needs no values yet, and they may be sharded
        return steps
    for step in steps:
        check_values(step.sites[0].name, stored_view(step.sites[0]))
    console = Console(stderr=True)
    return track(steps, "quantizing", console=console, transient=True, disable=not console.is_terminal)


def quantize_model(
    model: nn.Module, config: Config, target: Target, supply: Supply = already_loaded
) -> Report:
    if config.training == "fp8":
        check_not_replaced(model)
    plan = make_plan(model, config, target)
    parallel_blocks = trained_blocks(plan, target.auto_ep_experts) if target.auto_ep_experts else set()
    if config.offload_experts:
        check_offload(plan.steps)
    if config.training and any(getattr(step.sites[0].module, "on_host", None) for step in plan.steps):
        raise ConfigError(
            "this model's experts are in host memory; to train it, reload it without offload_experts"
        )
    if target.device.type == "cuda":  # a build that fails must fail before the first change
        kernels = [KERNELS[choice.name] for step in plan.steps for choice in step.kernels]
        builders = [kernel.builder for kernel in kernels if kernel.builder]
        builders += [ExpertCacheBuilder] if config.offload_experts else []
        builders += fp8_train.BUILDERS if config.training == "fp8" else ()
        load_together([QuantizerBuilder, RoutingBuilder, *builders])
    _warn_of_surprises(model, plan)
    remaining = [step for step in plan.steps if storage_of(step.sites[0]) is None]
    supplied = supply(remaining)  # which may still refuse
    stop_training(model)
    for step in supplied:
        if step.trained:
            for site in step.sites:
                start_training(site.module, site.attribute, site.kind, site.transposed)
        else:
            _quantize(step, target, to_host=bool(config.offload_experts) and is_offloaded(step))
    watch_blocks(model, parallel_blocks)
    if config.offload_experts:
        make_caches(model, config.offload_experts, target.device)
    make_sparse(model)
    if remaining and config.training != "fp8":
        check_tags_before_loading(model)
    return make_report(model, plan, target.device)


def _warn_of_surprises(model: nn.Module, plan: Plan) -> None:
    if unmet := next((step.sites[0].name for step in plan.steps if step.unmet), None):
        advice = "reload the model to change it"
        warnings.warn(f"{unmet} is already quantized under another scheme; {advice}", stacklevel=5)
    if adapted := next((name for name, why in plan.left_alone.items() if why == REWRITTEN), None):
        advice = "inject first, and then call narrowcast.get_peft_model"
        warnings.warn(f"{adapted} stays unquantized, since {REWRITTEN}; {advice}", stacklevel=5)
    unknown = {name: whole_bytes(model.get_parameter(name)) for name in plan.unsupported}
    if (
        plan.steps
        and unknown
        and (share := sum(unknown.values()) / sum(map(whole_bytes, model.parameters()))) > 0.25
    ):
        reason = plan.left_alone[max(unknown, key=unknown.__getitem__)]
        warnings.warn(f"{share:.0%} of the model stays unquantized: {reason}", stacklevel=5)


def _quantize(step: Step, target: Target, to_host: bool) -> None:
    first = step.sites[0]
    original = first.module.get_parameter(first.attribute)
    weight = stored_view(first)
    if step.read_packed:
        q, error = step.read_packed(), None
    else:
        weight = (weight if weight.is_cuda else weight.to(target.device)).contiguous()
        q = quantize_weight(weight, step.scheme)
        error = relative_error(weight, q)
    storage = Storage(step.scheme, q.shape, weight.dtype, q.scales.dtype, error)
    packed = _frozen_parameters(q if to_host or original.is_meta else q.to(original.device), original)
    # Before the layer changes, since the host may have no room.
    on_host = {suffix: copy_to_host(p.data, target.device) for suffix, p in packed.items() if to_host}
    for site in step.sites:
        layer = convert(site.module, site.kind, site.transposed)
        if site.attribute not in layer.storage:  # a module may be in the model twice
            delattr(layer, site.attribute)
            for suffix, parameter in packed.items():
                if to_host:
                    keep_on_host(layer, site.attribute + suffix, on_host[suffix], q.shape[0], target.device)
                else:
                    layer.register_parameter(site.attribute + suffix, parameter)
            layer.storage[site.attribute] = storage
            layer.read_dtype = weight.dtype


def _frozen_parameters(q: ops.QuantizedTensor, original: nn.Parameter) -> dict[str, nn.Parameter]:
    packed = {CODES: nn.Parameter(q.codes, False), SCALES: nn.Parameter(q.scales.view(torch.int32), False)}
    copy_marks(original, packed.values())
    return packed
