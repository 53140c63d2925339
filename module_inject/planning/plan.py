"""Decides each weight's scheme and kernel, and finds the config's errors, before the model is touched."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ...ops.gemm import KernelChoice, Problem, choose, unsupported_device, unsupported_shape
from ...ops.runtime import FLOAT_DTYPES
from ..config import BLOCK, TRAINED_SCHEME, Block, ConfigError, Rule, Scheme
from ..layers import CODES, GroupedLinear, LinearLike, QuantizedLayer, UnfusedExperts
from ..settings import Settings
from ..sharding import is_sharded, whole_shape
from .discovery import ROUTER_CLASSES, Site, find_sites
from .rules import Rules


@dataclass(frozen=True)
class Step:
    """One weight to convert, under all its names. It holds no tensor, so the original can be freed."""

    sites: list[Site]
    scheme: Scheme
    kernels: list[KernelChoice]  # from few rows to many
    unmet: Scheme | None = None  # what the config asks of a weight that is already quantized otherwise
    trained: str | None = None  # if the weight is trained in FP8 and so not packed: how often it is quantized

    @property
    def site(self) -> Site:
        return self.sites[0]


@dataclass(frozen=True)
class Plan:
    model: nn.Module
    settings: Settings
    stored: Mapping[str, Scheme]  # of the weights that a checkpoint holds quantized
    device: torch.device  # where the layers will run
    sites: dict[str, Site]  # by name, with or without a step
    steps: list[Step]
    left_alone: dict[str, str]  # the reason, by parameter name, for every matrix that has no step
    unsupported: set[str]  # those of them that are in a kind of module we do not know

    @cached_property
    def step_of(self) -> dict[str, Step]:
        """By each of a weight's names."""
        return {site.name: step for step in self.steps for site in step.sites}


def make_plan(
    model: nn.Module,
    settings: Settings,
    stored: Mapping[str, Scheme] = {},
    device: torch.device | None = None,
) -> Plan:
    """Decides what happens to each weight.

    The model may be on the meta device: the weights' values are left to `check_values`.
    """
    block, device = settings.block, device or running_device(model)
    names_of = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_of[id(parameter)].append(name)
    sites = {site.name: site for site in find_sites(model)}
    rules = Rules(block.rules)
    modules = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    rules.check_each_matches([*modules, *sites, *(name for names in names_of.values() for name in names)])
    _check_rules_reach_weights(block, rules, sites)

    steps, left_alone, seen = [], {}, set()
    for site in sites.values():
        if site.name in seen:
            continue
        suffix = CODES if site.storage else ""
        parameter_id = id(site.module._parameters.get(site.attribute + suffix))
        names = [name.removesuffix(suffix) for name in names_of.get(parameter_id, [site.name])]
        seen.update(names)
        tied = [sites[name] for name in names if name in sites]
        other_holders = [name for name in names if name not in sites]
        wanted = _decide(tied, other_holders, block, rules)
        for name in filter(stored.__contains__, names):
            if other_holders:
                raise ConfigError(
                    f"{name} is stored quantized, but is tied to {other_holders[0]}; untie them"
                )
            wanted = _keep(name, stored[name], wanted, block)
        if not site.storage and isinstance(wanted, str):
            left_alone[site.name] = wanted
        elif block.training != "fp8":
            steps.append(_packing_step(tied, wanted, settings, device))
        elif reason := _training_unsupported_reason(site):
            left_alone[site.name] = f"training in FP8 {reason}"
        else:
            steps.append(_training_step(tied, settings, device))

    others = dict(_other_matrices(model, seen))
    left_alone |= others
    if not steps and block.changes_weights:
        reasons = "; ".join(sorted(set(left_alone.values()))) or "it has no weights"
        raise ConfigError(f"the config quantizes nothing in this model ({reasons})")
    if not steps and block.kv_cache is None:
        raise ConfigError(f'the {BLOCK} block names no format; add "weights": "fp8", or a rule with one')
    unsupported = {name for name, why in others.items() if why not in ("embedding", "router")}
    return Plan(model, settings, stored, device, sites, steps, left_alone, unsupported)


def running_device(model: nn.Module) -> torch.device:
    """The GPU that the model is on, or else the device to which DeepSpeed will move it."""
    if on_gpu := next((p.device for p in model.parameters() if p.is_cuda), None):
        return on_gpu
    if not torch.cuda.is_available() or os.environ.get("DS_ACCELERATOR") == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))


def _keep(name: str, stored: Scheme, wanted: Scheme | str, block: Block) -> Scheme:
    """The scheme of a weight that a checkpoint holds quantized. Only "requantize" changes its format."""
    if block.training == "fp8":
        raise ConfigError(
            'the checkpoint is already quantized, so "training": "fp8" cannot train it; '
            "load the unquantized one, or train adapters"
        )
    if isinstance(wanted, str) and (block.requantize or not wanted.startswith("rule ")):
        keys = block.model_fields_set & {"activations", "kernel"}
        return stored.model_copy(update={key: getattr(block, key) for key in keys})
    if isinstance(wanted, Scheme) and stored.has_format_of(wanted):
        return wanted.model_copy(update=stored.stored_only)
    if isinstance(wanted, str) or not block.requantize:
        asked = f"its {wanted} leaves it alone" if isinstance(wanted, str) else f"it asks for {wanted}"
        raise ConfigError(
            f"the config contradicts the checkpoint: {name} is stored as {stored}, but {asked}. "
            f'A {BLOCK} block without "weights" and "rules" takes the checkpoint as it is, '
            'and "requantize": true in it replaces the stored schemes with those that it names'
        )
    return wanted


def _packing_step(sites: list[Site], wanted: Any, settings: Settings, device: torch.device) -> Step:
    site, scheme, unmet = sites[0], wanted, None
    if site.storage:
        scheme = site.storage.scheme
        as_asked = Scheme(**scheme.model_dump(exclude={*scheme.stored_only}))
        unmet = wanted if isinstance(wanted, Scheme) and wanted != as_asked else None
    elif is_sharded(site.parameter):
        raise ConfigError(f"ZeRO-3 has already sharded {site.name}; load the model with this config")
    dtype = _checked_dtype(site)
    return Step(
        sites, scheme, choose_kernels(site.name, scheme, site.shape, settings.dtype or dtype, device), unmet
    )


def _checked_dtype(site: Site) -> torch.dtype:
    if (dtype := (site.storage or site.parameter).dtype) not in FLOAT_DTYPES:
        raise ConfigError(f"{site.name} is {dtype}; load the model in bf16, fp16 or fp32")
    return dtype


def _training_unsupported_reason(site: Site) -> str | None:
    if site.storage:
        raise ConfigError(
            f'{site.name} is already quantized, so "training": "fp8" cannot train it; '
            "reload the model with this config, or train adapters"
        )
    if issubclass(site.kind, LinearLike | GroupedLinear | UnfusedExperts):
        return f"does not take a {type(site.module).__name__}"
    return unsupported_shape(site.shape)


def _training_step(sites: list[Site], settings: Settings, device: torch.device) -> Step:
    site, own_dtype = sites[0], _checked_dtype(sites[0])
    dtype = settings.dtype or (torch.bfloat16 if settings.may_autocast else own_dtype)
    if reason := unsupported_device(torch.bfloat16, device):
        raise ConfigError(f'"training": "fp8" {reason}; on this one, train adapters on quantized weights')
    if reason := unsupported_device(dtype, device):
        raise ConfigError(f'"training": "fp8" {reason}; enable bf16, fp16 or torch_autocast in the config')
    how_often = (
        "for each pass, under ZeRO-3" if settings.stage == 3 else "once for both passes, if there is room"
    )
    kernels = choose_kernels(site.name, TRAINED_SCHEME, site.shape, dtype, device)
    return Step(sites, TRAINED_SCHEME, kernels, trained=how_often)


def _other_matrices(model: nn.Module, sites: set[str]) -> Iterator[tuple[str, str]]:
    """Each matrix that is no Linear's or expert's weight, and what it is."""
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        kind = type(owner).__name__
        is_matrix = len(whole_shape(parameter)) > 1 and not name.endswith("bias")
        if not is_matrix or isinstance(owner, QuantizedLayer):
            continue
        if isinstance(owner, nn.Embedding):
            yield name, "embedding"
        elif name not in sites:
            yield name, "router" if kind.endswith(ROUTER_CLASSES) else f"{kind} is an unknown kind of layer"


def _decide(sites: list[Site], other_holders: list[str], block: Block, rules: Rules) -> Scheme | str:
    """The scheme of one weight, or why it is left alone."""
    skip_reason = next((site.skip_reason for site in sites if site.skip_reason), None)
    winners = (
        next((m for m in rules.matches(site.name) if m.direct or not skip_reason), None) for site in sites
    )
    chosen = {match.pattern: block.scheme(block.rules[match.pattern]) for match in winners if match}
    if len(set(chosen.values())) > 1:
        raise ConfigError(
            f"the rules {' and '.join(map(repr, chosen))} disagree about one tied weight; make them equal"
        )

    unsupported = next((site.unsupported_reason for site in sites if site.unsupported_reason), None)
    unsupported = unsupported or (f"tied to {other_holders[0]}" if other_holders else None)
    for pattern, scheme in chosen.items():
        if scheme is None:
            return f"rule {pattern!r}"
        named = any(pattern in (site.name, site.name.rpartition(".")[0]) for site in sites)
        if unsupported and named:
            raise ConfigError(
                f"rule {pattern!r} names a weight that cannot be quantized ({unsupported}); remove the rule"
            )
        return unsupported or scheme
    needs_rule = next((site.needs_rule for site in sites if site.needs_rule), None)
    return skip_reason or unsupported or needs_rule or block.scheme(Rule()) or "no rule, and no default"


def _check_rules_reach_weights(block: Block, rules: Rules, sites: dict[str, Site]) -> None:
    reaching = {match.pattern for name in sites for match in rules.matches(name)}
    for pattern, rule in block.rules.items():
        if block.scheme(rule) and pattern not in reaching:
            raise ConfigError(
                f"rule {pattern!r} matches no Linear or expert weight; remove it, or make it null"
            )


def check_values(name: str, weight: torch.Tensor) -> None:
    if weight.is_meta:
        raise ConfigError(f"{name} is on the meta device; load the weights before injecting")
    # aminmax keeps a NaN, and needs no copy of the weight if it walks in storage order.
    in_storage_order = weight if weight.is_contiguous() else weight.mT
    if weight.numel() and not all(bound.isfinite() for bound in in_storage_order.aminmax()):
        raise ConfigError(
            f"{name} holds a NaN or an infinity; repair the checkpoint, or give the weight a null rule"
        )


def choose_kernels(
    name: str, scheme: Scheme, shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> list[KernelChoice]:
    problem = Problem(scheme.weights, scheme.group_size, shape, dtype, device, scheme.activations)
    try:
        choices = [choose(problem, 1, scheme.kernel)]
        while (limit := choices[-1].most_rows) is not None:
            choices.append(choose(problem, limit + 1, scheme.kernel))
        return choices
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from None
