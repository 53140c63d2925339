"""Carries out a plan a weight at a time, so that the original and the result are never both whole."""

import warnings

import torch
from torch import nn

from .. import ops
from ..op_builder.all_ops import QuantizerBuilder, RoutingBuilder
from ..ops.kernels import KERNELS
from ..ops.launch import load
from .config import Config
from .layers import CODES, SCALES, QuantizedLayer, Storage, convert
from .plan import Plan, Step, Target, make_plan, storage_of, stored_view
from .report import Report, Row
from .weights import quantize_weight, relative_error

LARGE_SHARE = 0.001  # of the model: a parameter this large is explained in the report if it is left alone


def quantize_model(model: nn.Module, config: Config, target: Target) -> Report:
    plan = make_plan(model, config, target)
    if target.device.type == "cuda":  # a build that fails must fail before the first change
        builders = {builder for step in plan.steps for builder in KERNELS[step.kernel.name].builders}
        for builder in (QuantizerBuilder, RoutingBuilder, *builders):
            load(builder)
    if unmet := next((step for step in plan.steps if step.unmet), None):
        warnings.warn(
            f"{unmet.sites[0].name} is already quantized under another scheme, which it keeps; "
            "reload the model to change it",
            stacklevel=3,
        )
    for step in plan.steps:
        if storage_of(step.sites[0]) is None:
            _quantize(step, target.device)
    return _report(model, plan, target.device)


def _quantize(step: Step, device: torch.device) -> None:
    first = step.sites[0]
    original = first.module.get_parameter(first.attribute)
    weight = stored_view(first)
    weight = (weight if weight.is_cuda else weight.to(device)).contiguous()
    q = quantize_weight(weight, step.scheme)
    storage = Storage(step.scheme, q.shape, weight.dtype, relative_error(weight, q))
    packed = _frozen_parameters(q.to(original.device), original)
    for site in step.sites:
        layer = convert(site.module, site.kind, site.transposed)
        if site.attribute not in layer.storage:  # a module may be in the model twice
            delattr(layer, site.attribute)
            for suffix, parameter in packed.items():
                layer.register_parameter(site.attribute + suffix, parameter)
            layer.storage[site.attribute] = storage


def _frozen_parameters(q: ops.QuantizedTensor, original: nn.Parameter) -> dict[str, nn.Parameter]:
    packed = {CODES: nn.Parameter(q.codes, False), SCALES: nn.Parameter(q.scales.view(torch.int32), False)}
    # Without DeepSpeed's marks on an expert's parameters, rank 0's experts would overwrite the others'.
    marks = {key: value for key, value in vars(original).items() if key in ("allreduce", "group_name")}
    for parameter in packed.values():
        vars(parameter).update(marks)
    return packed


def _report(model: nn.Module, plan: Plan, device: torch.device) -> Report:
    sizes = {
        name: _whole_bytes(parameter) for name, parameter in model.named_parameters(remove_duplicate=False)
    }
    after = sum(map(_whole_bytes, model.parameters()))
    rows = {step.sites[0].name + CODES: _quantized_row(step, sizes) for step in plan.steps}
    before = after + sum(row.bytes_before - row.bytes_after for row in rows.values())
    rows |= {
        name: Row(name, sizes.get(name, 0), sizes.get(name, 0), note=why)
        for name, why in plan.left_alone.items()
    }

    explained = {
        id(parameter) for name, parameter in model.named_parameters(remove_duplicate=False) if name in rows
    }
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if (
            sizes[name] >= LARGE_SHARE * before
            and id(parameter) not in explained
            and not isinstance(owner, QuantizedLayer)
        ):
            is_matrix = len(getattr(parameter, "ds_shape", parameter.shape)) > 1
            why = (
                "embedding"
                if isinstance(owner, nn.Embedding)
                else f"in {type(owner).__name__}, not a Linear or experts"
            )
            if is_matrix:
                rows[name] = Row(name, sizes[name], sizes[name], note=why)
    position = {name: index for index, name in enumerate(sizes)}
    return Report(
        tuple(rows[name] for name in sorted(rows, key=lambda name: position.get(name, 0))),
        before,
        after,
        device,
    )


def _quantized_row(step: Step, sizes: dict[str, int]) -> Row:
    site, *tied = step.sites
    held = storage_of(site)
    assert held is not None
    notes = [f"{name} {reason}" for name, reason in step.kernel.passed_over.items()]
    notes += [f"tied to {other.name}" for other in tied]
    before, after = (
        held.shape.numel() * held.dtype.itemsize,
        sizes[site.name + CODES] + sizes[site.name + SCALES],
    )
    return Row(
        site.name,
        before,
        after,
        str(held.scheme),
        step.kernel.activations,
        step.kernel.name,
        held.relative_error,
        "; ".join(notes),
    )


def _whole_bytes(parameter: nn.Parameter) -> int:
    return (
        getattr(parameter, "ds_numel", parameter.numel()) * parameter.element_size()
    )  # ZeRO-3 keeps it in shards
