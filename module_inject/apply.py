"""The pipeline that carries out a plan: for each layer, load, quantize, and hand on.

It goes a weight at a time, so that the original and the result are never both whole.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

import torch
from torch import nn

from .. import ops
from ..op_builder import all_ops
from ..ops.gemm import KERNELS, fp8_train
from ..ops.moe import copy_to_host
from ..ops.runtime import load_together
from .auto_ep import trained_blocks, watch_blocks
from .config import ConfigError
from .expert_marks import copy_marks
from .layers import (
    CODES,
    SCALES,
    HostExperts,
    QuantizedExperts,
    Storage,
    call_flat_experts,
    check_tags,
    convert,
    make_sparse,
    packed_tensors,
    quantized_layers,
    start_training,
    stop_training,
)
from .planning import (
    REWRITTEN,
    Plan,
    Report,
    Step,
    check_offload,
    check_values,
    make_caches,
    make_report,
    whole_bytes,
)
from .progress import with_progress
from .quantizers import Batches, Calibrator, Quantized, quantize_step

ALWAYS_BUILT = (
    all_ops.QuantizerBuilder,
    all_ops.RoutingBuilder,
    all_ops.SamplingBuilder,
    all_ops.DecodeBuilder,
)

Sink = Callable[[nn.Module], None]  # takes each finished layer, as ZeRO-3 or a file does


class Source(Protocol):
    """Where a model on the meta device gets its tensors."""

    def load_weight(self, step: Step) -> Quantized | None:
        """Returns the weight if it is stored quantized, and otherwise puts it into the model."""

    def load_rest(self, layer: nn.Module) -> None:
        """Puts the layer's tensors into it, but for those that have been loaded or packed."""

    def peek(self, names: list[str]) -> torch.Tensor | ops.QuantizedTensor:
        """Returns the tensor that has these names, and leaves the model as it is."""


def apply(
    plan: Plan, source: Source | None = None, sink: Sink | None = None, calibration: Batches | None = None
) -> Report:
    """Carries out `plan`.

    Without a source the weights are in the model already, and without a sink they stay there.
    """
    model, block, experts = plan.model, plan.settings.block, plan.settings.auto_ep_experts
    steps = [step for step in plan.steps if step.site.storage is None]
    packs = bool(steps) and block.training != "fp8"

    # All that can fail comes before the first change.
    parallel_blocks = trained_blocks(plan, experts) if experts else set()
    _check(plan)
    _build_kernels(plan)
    _warn_of_surprises(plan)
    if packs and source is None:  # training needs no values yet, and they may be sharded
        for step in steps:
            check_values(step.site.name, step.site.stored_view())
    calibrator = (
        None if calibration is None else Calibrator(plan, calibration, source.peek if source else None)
    )
    if calibrator and source is None:  # a model that is being loaded needs no such care
        calibrator.run_to_the_end()

    stop_training(model)
    for layer, own_steps in with_progress(_by_layer(model, steps), "loading" if source else "quantizing"):
        for step in own_steps:
            stored = source.load_weight(step) if source else None
            if step.trained:
                for site in step.sites:
                    start_training(site.module, site.attribute, site.kind, site.transposed)
            else:
                _pack(
                    plan,
                    step,
                    stored or quantize_step(step, plan.device, calibrator.take(step) if calibrator else None),
                )
        if source:
            source.load_rest(layer)
        if sink:
            sink(layer)

    watch_blocks(model, parallel_blocks)
    if block.offload_experts:
        make_caches(model, block.offload_experts, plan.device)
    make_sparse(model)
    call_flat_experts(model)
    if packs:  # a layer's own check comes only after the modules before it have been overwritten
        model.register_load_state_dict_pre_hook(check_tags)
    for layer in quantized_layers(model):
        layer.needs_adapters &= block.training is None
    return replace(make_report(plan), calibration=calibrator.summary if calibrator else None)


def _by_layer(model: nn.Module, steps: list[Step]) -> list[tuple[nn.Module, list[Step]]]:
    """A tied weight goes with the first layer that holds it."""
    layers: list[tuple[nn.Module, list[Step]]] = [(layer, []) for layer in _layers(model)]
    first: dict[nn.Module, int] = {}
    for index, (layer, _) in enumerate(layers):
        for module in layer.modules():
            first.setdefault(module, index)
    for step in steps:
        layers[min(first[site.module] for site in step.sites)][1].append(step)
    return layers


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists, and every module outside them, children first."""
    for child in module.children():
        yield from [child] if isinstance(module, nn.ModuleList) else _layers(child)
    yield module


def _check(plan: Plan) -> None:
    block = plan.settings.block
    if block.offload_experts:
        check_offload(plan.steps)
    if block.training and any(getattr(step.site.module, "on_host", None) for step in plan.steps):
        raise ConfigError(
            "this model's experts are in host memory; to train it, reload it without offload_experts"
        )


def _build_kernels(plan: Plan) -> None:
    if plan.device.type == "cuda":
        kernels = [KERNELS[choice.name] for step in plan.steps for choice in step.kernels]
        builders = [kernel.builder for kernel in kernels if kernel.builder]
        builders += [all_ops.ExpertCacheBuilder] if plan.settings.block.offload_experts else []
        builders += fp8_train.BUILDERS if plan.settings.block.training == "fp8" else ()
        load_together([*ALWAYS_BUILT, *builders])


def _warn_of_surprises(plan: Plan) -> None:
    model = plan.model
    if unmet := next((step.site.name for step in plan.steps if step.unmet), None):
        advice = "reload the model to change it"
        warnings.warn(f"{unmet} is already quantized under another scheme; {advice}", stacklevel=5)
    if adapted := next((name for name, why in plan.left_alone.items() if why == REWRITTEN), None):
        advice = 'to quantize it, remove "training": "fp8"'
        warnings.warn(f"{adapted} stays unquantized, since {REWRITTEN}; {advice}", stacklevel=5)
    unknown = {name: whole_bytes(model.get_parameter(name)) for name in plan.unsupported}
    share = sum(unknown.values()) / max(sum(map(whole_bytes, model.parameters())), 1)
    if plan.steps and share > 0.25:
        reason = plan.left_alone[max(unknown, key=unknown.__getitem__)]
        warnings.warn(f"{share:.0%} of the model stays unquantized: {reason}", stacklevel=5)


def _pack(plan: Plan, step: Step, quantized: Quantized) -> None:
    """Replaces a weight by its codes and scales."""
    (q, error), original = quantized, step.site.parameter
    storage = Storage(step.scheme, q.shape, original.dtype, q.scales.dtype, error)
    to_host = plan.settings.block.offload_experts and issubclass(step.site.kind, QuantizedExperts)
    tensors = packed_tensors(q if to_host or original.is_meta else q.to(original.device))
    # Before the layer changes, since the host may have no room.
    on_host = {
        suffix: copy_to_host(tensors.pop(suffix), plan.device) for suffix in (CODES, SCALES) if to_host
    }
    parameters = {suffix: nn.Parameter(tensor, False) for suffix, tensor in tensors.items()}
    copy_marks(original, parameters.values())
    for site in step.sites:
        layer, name = convert(site.module, site.kind, site.transposed), site.attribute
        if name in layer.storage:  # a module may be in the model twice
            continue
        delattr(layer, name)
        for suffix, parameter in parameters.items():
            layer.register_parameter(name + suffix, parameter)
        if to_host:
            layer.on_host = layer.on_host or HostExperts(q.shape[0], plan.device)
            layer.on_host.add({name + suffix: tensor for suffix, tensor in on_host.items()})
        layer.storage[name], layer.read_dtype = storage, original.dtype
