"""The `narrowcast` block of a DeepSpeed config, with its rules and schemes."""

import difflib
import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import pydantic
import regex
import torch
from pydantic import AfterValidator, BeforeValidator

from ..ops.gemm import check_kernel_name
from ..ops.quant import FORMATS, GroupSize, get_format, int4, parse_group_size
from ..ops.runtime import suggestion

BLOCK = "narrowcast"
REGEX_PREFIX = "re:"
MAX_REPEATS = 10_000  # in a pattern, since `regex` unrolls `{n}` as it compiles


class ConfigError(ValueError):
    """The config is wrong, or wrong for this model. Nothing has been changed."""


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _weight_format(name: str) -> str:
    format = get_format(name)
    if format.bits > 8:
        raise ValueError(f"{name} exists in the quantizer only; layers take fp8, fp6, fp4, nvfp4 or int4")
    return format.name


def _group_size(value: object) -> GroupSize:
    return parse_group_size(int(value) if isinstance(value, str) and value.isdecimal() else value)


def _kernel_name(name: str) -> str:
    check_kernel_name(name)
    return name


def _rule_pattern(pattern: str) -> str:
    if not pattern.startswith(REGEX_PREFIX):
        return pattern
    try:
        re.compile(pattern.removeprefix(REGEX_PREFIX))  # the syntax is Python's own
        counts = [int(count) for count in re.findall(r"(?<!\))\{(\d+)", pattern)]
        group_counts = [int(count) or 1 for count in re.findall(r"\)\{(\d+)", pattern)]
        if max([1, *counts]) * math.prod(group_counts) > MAX_REPEATS:
            raise ValueError(f"its counts in braces multiply to over {MAX_REPEATS}; use + or *")
        regex.compile(pattern.removeprefix(REGEX_PREFIX))
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return pattern


class _Section(pydantic.BaseModel, frozen=True, extra="forbid"):
    EXAMPLE: ClassVar[str]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, given: object) -> object:
        if isinstance(given, Mapping):
            for key in given.keys() - cls.model_fields.keys():
                raise ValueError(f"there is no key {key!r}; {suggestion(key, cls.model_fields)}")
        elif not isinstance(given, _Section):
            raise ValueError(f"must be an object such as {cls.EXAMPLE}, not {given!r}")
        return given


def _cache_size(value: object) -> object:
    size = float(value) if isinstance(value, str) and re.fullmatch(r"\d+\.?\d*", value) else _lower(value)
    if size != "auto" and not (type(size) in (int, float) and 0 <= size < math.inf):  # type: ignore[operator]
        raise ValueError(f'must be "auto" or a number of gigabytes from 0 up, not {value!r}')
    return size


class Offload(_Section, frozen=True):
    EXAMPLE = '{"gpu_cache_gb": "auto"}'

    gpu_cache_gb: Annotated[float | Literal["auto"], BeforeValidator(_cache_size)] = "auto"


WeightFormat = Annotated[str, AfterValidator(_weight_format)]
ParsedGroupSize = Annotated[GroupSize, BeforeValidator(_group_size)]


class Rule(_Section, frozen=True):
    """A partial scheme, which has only some of the keys."""

    EXAMPLE = '{"weights": "fp8"}'

    weights: WeightFormat | None = None
    group_size: ParsedGroupSize | None = None
    activations: Annotated[Literal["auto", "fp8", "unquantized"], BeforeValidator(_lower)] = "auto"
    kernel: Annotated[str, BeforeValidator(_lower), AfterValidator(_kernel_name)] = "auto"


class Scheme(Rule, frozen=True):
    """How a weight is stored and multiplied."""

    weights: WeightFormat
    group_size: ParsedGroupSize
    # Only a checkpoint can have the rest.
    act_order: bool = False  # GPTQ's activation order
    compact: Literal["bf16", "fp16"] | None = None  # the type of int4's scales, if they are not words
    symmetric: bool = False  # compact, and without zero points

    @property
    def stored_only(self) -> dict[str, Any]:
        return {"act_order": self.act_order, "compact": self.compact, "symmetric": self.symmetric}

    def stored_scales(self, shape: Sequence[int]) -> tuple[tuple[int, ...], torch.dtype]:
        scales, dtype = get_format(self.weights).stored_scales(shape, self.group_size)
        if not self.compact:
            return scales, dtype
        dtype = torch.bfloat16 if self.compact == "bf16" else torch.float16
        return (*scales[:-1], int4.compact_length(scales[-1], self.symmetric)), dtype

    def has_format_of(self, other: "Scheme") -> bool:
        """Whether a weight that is stored so is what `other` asks for."""
        return (self.weights, self.group_size) == (other.weights, other.group_size)

    def __str__(self) -> str:
        groups = (
            "x".join(map(str, self.group_size)) if isinstance(self.group_size, tuple) else self.group_size
        )
        stored = (key for key, value in self.stored_only.items() if value is True)
        return "/".join([self.weights, str(groups), *stored])


TRAINED_SCHEME = Scheme(weights="fp8", group_size="row", activations="fp8")


class Block(Rule, frozen=True):
    """The block. Its own keys are the defaults of its rules."""

    rules: dict[Annotated[str, AfterValidator(_rule_pattern)], Rule | None] = {}
    training: Annotated[Literal["frozen", "fp8"], BeforeValidator(_lower)] | None = None
    offload_experts: Offload | None = None
    kv_cache: Annotated[Literal["fp8", "int4"], BeforeValidator(_lower)] | None = None
    requantize: bool = False

    @property
    def changes_weights(self) -> bool:
        return self.weights is not None or any(self.rules.values())

    def scheme(self, rule: Rule | None) -> Scheme | None:
        """The keys that `rule` names, and the block's for the rest. None leaves a weight alone."""
        if rule is None:
            return None
        keys = {
            key: getattr(rule if key in rule.model_fields_set else self, key) for key in Rule.model_fields
        }
        if keys["weights"] and keys["group_size"] is None:
            keys["group_size"] = FORMATS[keys["weights"]].default_group_size
        return Scheme(**keys) if keys["weights"] else None

    @pydantic.model_validator(mode="after")
    def _formats_take_their_group_sizes(self) -> "Block":
        for scheme in filter(None, map(self.scheme, (Rule(), *self.rules.values()))):
            FORMATS[scheme.weights].check_group_size(scheme.group_size)
        return self

    @pydantic.model_validator(mode="after")
    def _offloads_only_for_inference(self) -> "Block":
        if self.offload_experts and self.training:
            raise ValueError("training would keep every layer's experts on the GPU; remove offload_experts")
        return self

    @pydantic.model_validator(mode="after")
    def _trains_in_one_scheme(self) -> "Block":
        if self.training != "fp8":
            return self
        schemes = {"the block": self} | {f"the rule {key!r}": rule for key, rule in self.rules.items()}
        for owner, scheme in schemes.items():
            for key, value in (
                TRAINED_SCHEME.model_dump(exclude={*TRAINED_SCHEME.stored_only}).items() if scheme else ()
            ):
                if (given := getattr(scheme, key)) not in (None, "auto", value):
                    raise ValueError(
                        f'"training": "fp8" needs "{key}": "{value}", but {owner} has {given!r}; '
                        'remove that, or remove "training" and train adapters on the quantized model'
                    )
        names_a_format = any(scheme and scheme.weights for scheme in schemes.values())
        return self if names_a_format else self.model_copy(update={"weights": TRAINED_SCHEME.weights})

    @pydantic.model_validator(mode="after")
    def _rules_have_formats(self) -> "Block":
        for pattern, rule in self.rules.items():
            if rule is not None and self.weights is None and "weights" not in rule.model_fields_set:
                raise ValueError(f'neither the block nor the rule {pattern!r} names "weights"')
        return self


def parse_block(deepspeed_config: Mapping[str, Any]) -> Block:
    # DeepSpeed ignores keys it does not know, so a misspelt block would run unquantized without a word.
    if BLOCK not in deepspeed_config:
        near = difflib.get_close_matches(BLOCK, [str(key) for key in deepspeed_config], n=1)
        way_out = (
            f"did you mean it by {near[0]!r}?"
            if near
            else f'add "{BLOCK}": {{"weights": "fp8"}} at its top level'
        )
        raise ConfigError(f"the DeepSpeed config has no {BLOCK!r} block; {way_out}")
    if strays := [key for key in deepspeed_config if key in Block.model_fields]:
        raise ConfigError(f"{strays[0]!r} has no effect at the top level; move it into the {BLOCK!r} block")
    try:
        return Block.model_validate(deepspeed_config[BLOCK])
    except pydantic.ValidationError as error:
        lines = (
            f"{'.'.join(map(str, (BLOCK, *detail['loc'])))}: {detail['msg'].removeprefix('Value error, ')}"
            for detail in error.errors()
        )
        raise ConfigError("\n".join(lines)) from None
