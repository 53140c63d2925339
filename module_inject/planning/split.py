"""Decides how each layer is split over ranks, and refuses a number that does not divide, before loading.

Linear layers follow the model's own `tp_plan`. Packed experts need none, since we know what they compute.
"""

import copy
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from ...ops.quant import Slicing
from ..config import ConfigError
from ..frozen import has_adapters
from ..layers import (
    CODES,
    BatchedExperts,
    QuantizedExperts,
    QuantizedLinear,
    UnfusedExperts,
    convert,
    expert_weight_names,
)
from ..parallel import Cut, Style, parallel_group, tensor_parallel_group
from ..settings import EXPERT_PARALLEL, TENSOR_PARALLEL, Parallelism
from .discovery import Site
from .plan import Plan, Step, choose_kernels

MAX_SUGGESTED_RANKS = 64
K_MULTIPLE = 64  # of a shard's intermediate size, with which every kernel still takes every format
# The rowwise styles, and what takes their place for a weight whose inputs are in activation order.
WITHOUT_CUTTING_INPUTS = {
    Style.ROWWISE: Style.GATHER_INPUT_AND_OUTPUT,
    Style.ROWWISE_SPLIT_INPUT: Style.COLWISE_GATHER_OUTPUT,
}
STYLES = {style.name.lower(): style for style in Style} | {"packed_colwise": Style.COLWISE}
REPLICATED = ("replicated_with_grad_allreduce", "mla_kv_a_proj")  # these concern only gradients
HEAD_COUNTS = ("num_heads", "num_attention_heads")
KV_PROJECTIONS = ("k_proj", "v_proj")


def _block(name: str, *columns: str, row: str) -> dict[str, str]:
    return {f"{name}.{column}": "colwise" for column in columns} | {f"{name}.{row}": "rowwise"}


ATTENTION = _block("self_attn", "q_proj", *KV_PROJECTIONS, row="o_proj")
# What transformers' plans leave out, by the class of the decoder layer.
ADDED_PLANS = {
    "DeepseekV3DecoderLayer": _block("self_attn", "q_proj", "q_b_proj", "kv_b_proj", row="o_proj"),
    "GptOssDecoderLayer": ATTENTION,
    "GraniteMoeDecoderLayer": ATTENTION,
    "Qwen2MoeDecoderLayer": _block("mlp.shared_expert", "gate_proj", "up_proj", row="down_proj"),
}


class _DoesNotDivide(Exception):
    pass


class _StaysWhole(Exception):
    pass


@dataclass
class Split:
    """How a plan's model is split."""

    plan: Plan  # whose kernels are chosen for the shards
    parallelism: Parallelism
    cuts: dict[nn.Module, Cut] = field(default_factory=dict)
    left_whole: dict[str, str] = field(default_factory=dict)  # the reason, by the name of a weight

    def slicing_of(self, site: Site) -> Slicing | None:
        return self.cuts[site.module].slicings.get(site.attribute) if site.module in self.cuts else None

    def for_shard(self, step: Step) -> Step:
        if (slicing := self.slicing_of(site := step.site)) is None:
            return step
        shape, dtype = (
            slicing.shard_shape(site.shape),
            self.plan.settings.dtype or (site.storage or site.parameter).dtype,
        )
        return replace(step, kernels=choose_kernels(site.name, step.scheme, shape, dtype, self.plan.device))

    def report_lines(self) -> tuple[str, ...]:
        styles = Counter(cut.style for cut in self.cuts.values() if cut.style)
        counts = ", ".join(f"{count} {style.name.lower()}" for style, count in styles.items())
        lines = [f"The sizes are one rank's of {self.parallelism.size}. Split layers: {counts}"]
        names = defaultdict(list)
        for name, reason in self.left_whole.items():
            names[reason].append(name)
        for reason, (first, *others) in names.items():
            lines.append(
                f"Whole on every rank is {first}{f', and {len(others)} more' * bool(others)}: {reason}"
            )
        return tuple(lines)


def plan_split(plan: Plan, wanted: Parallelism | None = None) -> Split | None:
    """None if there is nothing to do, since the config asks for no split or the model has it already."""
    wanted = wanted or plan.settings.parallelism
    if group := parallel_group(plan.model):
        key = TENSOR_PARALLEL if tensor_parallel_group(plan.model) else EXPERT_PARALLEL
        _check_can_stay(plan, Parallelism(key, group.size))
    if group or wanted is None:
        return None
    if not plan.steps:
        raise ConfigError(f'{wanted.key} needs packed weights; add "weights": "fp8"')
    if wanted.is_tensor and has_adapters(plan.model):
        raise ConfigError("tensor_parallel does not split adapters; merge them first, or use expert_parallel")
    if any(getattr(step.site.module, "on_host", None) for step in plan.steps):
        raise ConfigError("this model's experts are in host memory; reload it without offload_experts")
    try:
        split = _Planner(plan).split(wanted)
    except _DoesNotDivide as error:
        sizes = ", ".join(map(str, sizes_that_divide(plan, wanted.key))) or "no other size"
        raise ConfigError(f"{wanted} cannot split {error}. The model divides by {sizes}") from None
    if not split.cuts:
        reasons = "; ".join(sorted(set(split.left_whole.values()))) or "it has no experts"
        raise ConfigError(f"{wanted.key} splits nothing in this model ({reasons}); shard it with ZeRO-3")
    return replace(split, plan=replace(plan, steps=[split.for_shard(step) for step in plan.steps]))


def sizes_that_divide(plan: Plan, key: str) -> Iterator[int]:
    planner = _Planner(plan)
    for size in range(2, MAX_SUGGESTED_RANKS + 1):
        with suppress(_DoesNotDivide):
            planner.split(Parallelism(key, size))
            yield size


def _check_can_stay(plan: Plan, present: Parallelism) -> None:
    settings = plan.settings
    moves = (
        settings.stage == 3 or settings.block.offload_experts or settings.parallelism not in (None, present)
    )
    if moves or any(step.site.storage is None for step in plan.steps):
        raise ConfigError(f"this model is already split by {present}; reload it with the new config")


class _Planner:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.model, self.sites = plan, plan.model, plan.sites
        holders = {
            (id(p), id(module)) for module in plan.model.modules() for p in module._parameters.values()
        }
        self.holder_counts = Counter(parameter for parameter, _ in holders)

    def split(self, parallelism: Parallelism) -> Split:
        split, experts = Split(self.plan, parallelism), defaultdict(list)
        for site in self.sites.values():
            if len(site.shape) == 3:
                experts[site.module].append(site)
        for module, sites in experts.items():
            try:
                split.cuts[module] = self._cut_experts(sites, parallelism)
            except _StaysWhole as reason:
                split.left_whole |= {site.name: str(reason) for site in sites}
        if parallelism.is_tensor:
            self._cut_linear_layers(split)
        return split

    def _cut_experts(self, sites: list[Site], parallelism: Parallelism) -> Cut:
        first, size = sites[0], parallelism.size
        if not issubclass(first.kind, QuantizedExperts) or issubclass(first.kind, UnfusedExperts):
            raise _StaysWhole(f"{type(first.module).__name__} has a layout of its own")
        if not all(site.name in self.plan.step_of for site in sites):
            raise _StaysWhole("experts are split only if both their weights are packed")
        if any(map(self._is_tied, sites)):
            raise _StaysWhole("it is tied")
        (up, down), module = expert_weight_names(first.module), first.module
        biases = [name for name in (f"{up}_bias", f"{down}_bias") if module._parameters.get(name) is not None]
        by_index = Cut(dict.fromkeys((up, down, *biases), Slicing(0, size)), Style.EXPERTS_BY_INDEX)
        if not parallelism.is_tensor:
            return self._first_that_divides(sites, [replace(by_index, style=Style.EXPERT_PARALLEL)])
        # Only an activation that is known to work value by value can be given a part of its input.
        activation = convert(copy.copy(module), first.kind, first.transposed).fused_activation
        if activation is None:
            return self._first_that_divides(sites, [by_index])
        outputs = Slicing(1, size, sections=1 if activation.interleaved else 2)
        slicings = {up: outputs, down: Slicing(2, size)} | {n: outputs if up in n else None for n in biases}
        by_intermediate = Cut(slicings, Style.EXPERTS_BY_INTERMEDIATE)
        # That loads all ranks equally. By index, some rank has more than its share of a token's experts.
        keeps_kernels = sites[1].shape[2] % (size * K_MULTIPLE) == 0
        if keeps_kernels or issubclass(first.kind, BatchedExperts):
            return self._first_that_divides(sites, [by_intermediate, by_index])
        return self._first_that_divides(sites, [by_index, by_intermediate])

    def _first_that_divides(self, sites: list[Site], cuts: list[Cut]) -> Cut:
        problems = []
        for cut in cuts:
            reasons = ((site, self._unsupported_reason(site, cut)) for site in sites)
            if (problem := next((f"{site.name}: {why}" for site, why in reasons if why), None)) is None:
                return cut
            problems.append(problem)
        raise _DoesNotDivide(", nor ".join(problems))

    def _cut_linear_layers(self, split: Split) -> None:
        """In a block, the colwise layers feed the rowwise one, so all of them are split or none."""
        blocks, size = defaultdict[str, dict[str, str]](dict), split.parallelism.size
        for name, style in self._styles():
            site = self.sites.get(f"{name}.weight")
            if site and STYLES.get(style) in (Style.COLWISE_GATHER_OUTPUT, Style.ROWWISE_SPLIT_INPUT):
                try:  # these take and return whole activations, so they can as well stay whole
                    split.cuts[site.module] = self._cut_linear(site, style, size)
                except (_StaysWhole, _DoesNotDivide) as reason:
                    split.left_whole[site.name] = str(reason).removeprefix(f"{site.name}: ")
            elif style not in REPLICATED and (site or style in STYLES):
                blocks[name.rpartition(".")[0]][name] = style
        for path, styles in blocks.items():
            try:
                split.cuts |= self._cut_block(path, styles, size)
            except _StaysWhole as reason:
                split.left_whole |= {f"{name}.weight": str(reason) for name in styles}
        for name, site in self.sites.items():
            if site.module not in split.cuts and site.skip_reason != "router":
                split.left_whole.setdefault(name, "the model's plan does not split it")

    def _styles(self) -> Iterator[tuple[str, str]]:
        """The modules that the model's plan names, and their styles."""
        modules, styles = dict(self.model.named_modules(remove_duplicate=False)), dict[str, str]()
        for path, module in modules.items():
            prefix = re.sub(r"(?<![^.])\d+(?![^.])", "*", path) + "." * bool(path)
            for own in (ADDED_PLANS.get(type(module).__name__), getattr(module, "tp_plan", None)):
                styles |= {prefix + pattern: style for pattern, style in (own or {}).items()}
        for name in modules:
            if style := styles.get(re.sub(r"(?<![^.])\d+(?![^.])", "*", name)):
                yield name, style

    def _cut_block(self, path: str, styles: dict[str, str], size: int) -> dict[nn.Module, Cut]:
        if {STYLES.get(style) for style in styles.values()} != {Style.COLWISE, Style.ROWWISE}:
            raise _StaysWhole("the model's plan does not pair colwise layers with a rowwise one")
        if not all(f"{name}.weight" in self.sites for name in styles):
            raise _StaysWhole("the model's plan names a layer that is no Linear")
        block, cuts, kv_shards = self.model.get_submodule(path), {}, size
        sites = {name: self.sites[f"{name}.weight"] for name in styles}
        if "Attention" in type(block).__name__:
            output = next(sites[name] for name, style in styles.items() if style == "rowwise")
            cuts[block], kv_shards = _cut_heads(path, block, output.shape[1], size)
        for name, site in sites.items():
            count = kv_shards if name.endswith(KV_PROJECTIONS) else size
            cuts[site.module] = self._cut_linear(site, styles[name], count)
        return cuts

    def _cut_linear(self, site: Site, style_name: str, count: int) -> Cut:
        if site.kind is not QuantizedLinear or site.unsupported_reason:
            raise _StaysWhole(
                site.unsupported_reason or f"{type(site.module).__name__} is not a plain Linear"
            )
        if self._is_tied(site):
            raise _StaysWhole("it is tied")
        style, step = STYLES[style_name], self.plan.step_of.get(site.name)
        if step and step.scheme.act_order:
            style = WITHOUT_CUTTING_INPUTS.get(style, style)
        slicing = Slicing(
            int(style in WITHOUT_CUTTING_INPUTS), count, sections=2 if style_name == "packed_colwise" else 1
        )
        slicings: dict[str, Slicing | None] = {"weight": slicing}
        if site.module.bias is not None:
            slicings["bias"] = None if slicing.axis else slicing
        outputs, inputs = slicing.shard_shape(site.shape)
        cut = Cut(slicings, style, {"out_features": outputs, "in_features": inputs})
        return self._first_that_divides([site], [cut])

    def _unsupported_reason(self, site: Site, cut: Cut) -> str | None:
        slicing, step = cut.slicings[site.attribute], self.plan.step_of.get(site.name)
        assert slicing is not None
        if step is None:
            return slicing.unsupported_reason(site.shape)
        return slicing.unsupported_reason(site.shape, step.scheme.group_size, step.scheme.act_order)

    def _is_tied(self, site: Site) -> bool:
        parameter = site.module._parameters[site.attribute + CODES] if site.storage else site.parameter
        return self.holder_counts[id(parameter)] > 1


def _cut_heads(path: str, attention: Any, width: int, size: int) -> tuple[Cut, int]:
    """The cut of attention whose heads make `width` values, and the number of shards of its KV heads."""
    head_size = getattr(attention, "v_head_dim", None) or getattr(attention, "head_dim", None)
    if not head_size:
        raise _StaysWhole(f"{type(attention).__name__} does not say how large a head is")
    heads = width // head_size
    kv_heads = heads // getattr(attention, "num_key_value_groups", 1)
    if heads % size or (kv_heads % size and size % kv_heads):
        raise _DoesNotDivide(f"the {heads} heads and {kv_heads} KV heads of {path}")
    kv_shards = min(kv_heads, size)
    own, own_kv = heads // size, kv_heads // kv_shards
    counts = dict.fromkeys(HEAD_COUNTS, own) | {
        "num_key_value_heads": own_kv,
        "num_key_value_groups": own // own_kv,
    }
    # Such as the sinks of GPT-OSS.
    per_head = {
        name: Slicing(0, size) for name, p in attention.named_parameters(recurse=False) if p.shape == (heads,)
    }
    return Cut(
        per_head, attributes={name: n for name, n in counts.items() if name in vars(attention)}
    ), kv_shards
