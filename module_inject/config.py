"""Reads a DeepSpeed config and checks its `narrowcast` block."""

import base64
import difflib
import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

import hjson
import pydantic
import regex
from pydantic import AfterValidator, BeforeValidator

from ..ops.gemm import check_kernel_name
from ..ops.quant import FORMATS, GroupSize, get_format, parse_group_size
from ..ops.runtime import suggestion

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]

BLOCK = "narrowcast"
REGEX_PREFIX = "re:"
MAX_BYTES, MAX_NESTING = 16 * 2**20, 100  # of a config
TOO_DEEP = f"the config is nested over {MAX_NESTING} deep, which is the limit; check its brackets"
MAX_REPEATS = 10_000  # in a pattern, since `regex` unrolls `{n}` as it compiles
# Settings that people write as text, or as 1 for true. DeepSpeed converts some, and fails late on the others.
LAX_SETTINGS: dict[str, dict[str, type]] = {
    "": {"gradient_clipping": float, "gradient_accumulation_steps": int}
    | dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), int),
    "zero_optimization": {"stage": int},
    **{precision: {"enabled": bool} for precision in ("bf16", "bfloat16", "fp16")},
}


class ConfigError(ValueError):
    """The config is wrong, or wrong for this model. Nothing has been changed."""


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _weight_format(name: str) -> str:
    format = get_format(name)
    if format.bits > 8:
        raise ValueError(f"{name} exists in the quantizer only; layers take fp8, fp6, fp4 or int4")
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


class Scheme(_Section, frozen=True):
    """How a weight is stored and multiplied."""

    EXAMPLE = '{"weights": "fp8"}'

    weights: Annotated[str, AfterValidator(_weight_format)] | None = None
    group_size: Annotated[GroupSize, BeforeValidator(_group_size)] | None = None
    activations: Annotated[Literal["auto", "fp8", "unquantized"], BeforeValidator(_lower)] = "auto"
    kernel: Annotated[str, BeforeValidator(_lower), AfterValidator(_kernel_name)] = "auto"

    def overridden_by(self, rule: "Scheme") -> "Scheme":
        """This scheme with the keys that `rule` names, and the format's group size if neither names one."""
        keys = {
            key: getattr(rule if key in rule.model_fields_set else self, key) for key in Scheme.model_fields
        }
        if keys["weights"] and keys["group_size"] is None:
            keys["group_size"] = FORMATS[keys["weights"]].default_group_size
        return Scheme(**keys)

    def __str__(self) -> str:
        groups = (
            "x".join(map(str, self.group_size)) if isinstance(self.group_size, tuple) else self.group_size
        )
        return f"{self.weights}/{groups}"


TRAINED_SCHEME = Scheme(weights="fp8", group_size="row", activations="fp8")


class Config(Scheme, frozen=True):
    """The block. Its own scheme is the default."""

    rules: dict[Annotated[str, AfterValidator(_rule_pattern)], Scheme | None] = {}
    training: Annotated[Literal["frozen", "fp8"], BeforeValidator(_lower)] | None = None
    offload_experts: Offload | None = None
    kv_cache: Annotated[Literal["fp8", "int4"], BeforeValidator(_lower)] | None = None

    @property
    def changes_weights(self) -> bool:
        return self.weights is not None or any(self.rules.values())

    @pydantic.model_validator(mode="after")
    def _offloads_only_for_inference(self) -> "Config":
        if self.offload_experts and self.training:
            raise ValueError("training would keep every layer's experts on the GPU; remove offload_experts")
        return self

    @pydantic.model_validator(mode="after")
    def _trains_in_one_scheme(self) -> "Config":
        if self.training != "fp8":
            return self
        schemes = {"the block": self} | {f"the rule {key!r}": rule for key, rule in self.rules.items()}
        for owner, scheme in schemes.items():
            for key, value in TRAINED_SCHEME if scheme else ():
                if (given := getattr(scheme, key)) not in (None, "auto", value):
                    raise ValueError(
                        f'"training": "fp8" needs "{key}": "{value}", but {owner} has {given!r}; '
                        'remove that, or remove "training" and train adapters on the quantized model'
                    )
        names_a_format = any(scheme and scheme.weights for scheme in schemes.values())
        return self if names_a_format else self.model_copy(update={"weights": TRAINED_SCHEME.weights})

    @pydantic.model_validator(mode="after")
    def _rules_have_formats(self) -> "Config":
        for pattern, rule in self.rules.items():
            if rule is not None and self.weights is None and "weights" not in rule.model_fields_set:
                raise ValueError(f'neither the block nor the rule {pattern!r} names "weights"')
        return self


def read_deepspeed_config(source: ConfigSource) -> dict[str, Any]:
    """The whole config, as DeepSpeed reads it: from a dict, or from Hjson in a file or in base64 text."""
    if not isinstance(source, Mapping | str | os.PathLike):
        raise ConfigError(f"config must be a DeepSpeed config, as a dict or a path, not {source!r}")
    config = dict(source) if isinstance(source, Mapping) else _parse(*_read(os.fspath(source)))
    _check_nesting(config)
    for name in LAX_SETTINGS:
        if not name:
            config = _converted(config, name)
        elif isinstance(config.get(name), Mapping):
            config[name] = _converted(config[name], name)
    return config


def parse_block(deepspeed_config: Mapping[str, Any]) -> Config:
    # DeepSpeed ignores keys it does not know, so a misspelt block would run unquantized without a word.
    if BLOCK not in deepspeed_config:
        near = difflib.get_close_matches(BLOCK, [str(key) for key in deepspeed_config], n=1)
        way_out = (
            f"did you mean it by {near[0]!r}?"
            if near
            else f'add "{BLOCK}": {{"weights": "fp8"}} at its top level'
        )
        raise ConfigError(f"the DeepSpeed config has no {BLOCK!r} block; {way_out}")
    if strays := [key for key in deepspeed_config if key in Config.model_fields]:
        raise ConfigError(f"{strays[0]!r} has no effect at the top level; move it into the {BLOCK!r} block")
    try:
        return Config.model_validate(deepspeed_config[BLOCK])
    except pydantic.ValidationError as error:
        lines = (
            f"{'.'.join(map(str, (BLOCK, *detail['loc'])))}: {detail['msg'].removeprefix('Value error, ')}"
            for detail in error.errors()
        )
        raise ConfigError("\n".join(lines)) from None


def without_auto(value: Any) -> Any:
    """Drops the values that the Trainer would fill in."""
    if isinstance(value, Mapping):
        return {key: without_auto(inner) for key, inner in value.items() if inner != "auto"}
    return value


def offload_device(config: Mapping[str, Any]) -> str:
    zero = config.get("zero_optimization")
    offload = zero.get("offload_param") if isinstance(zero, Mapping) and zero.get("stage") == 3 else None
    return str(offload.get("device", "none")) if isinstance(offload, Mapping) else "none"


def _converted(section: Mapping[str, Any], name: str) -> dict[str, Any]:
    result = dict(section)
    for key, kind in LAX_SETTINGS[name].items():
        if (value := section.get(key)) not in (None, "auto") and type(value) is not kind:
            try:
                result[key] = pydantic.TypeAdapter(kind).validate_python(value)
            except pydantic.ValidationError as error:
                path = f"{name}.{key}".lstrip(".")
                raise ConfigError(f"{path} is {value!r}: {error.errors()[0]['msg']}") from None
    return result


def _read(source: str) -> tuple[str, bytes]:
    """A name for errors, and the config's bytes."""
    if not os.path.exists(source):
        with suppress(ValueError):
            if ":" in (text := base64.urlsafe_b64decode(source).decode()):
                return "the base64 config", text.encode()
    with open(source, "rb") as file:
        return source, file.read(MAX_BYTES + 1)


def _parse(name: str, data: bytes) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise ConfigError(
            f"{name} is over {MAX_BYTES >> 20} MiB, the limit for a config; is it another file?"
        )
    try:
        config = hjson.loads(data.decode(json.detect_encoding(data)), object_pairs_hook=_without_duplicates)
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None
    except (ValueError, IndexError) as error:  # hjson runs off the end of some unfinished files
        raise ConfigError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ConfigError(f"{name} must hold a JSON object")
    return config


def _check_nesting(config: dict[str, Any]) -> None:
    level: list[Any] = [config]
    for _ in range(MAX_NESTING):
        values = (
            value for outer in level for value in (outer.values() if isinstance(outer, Mapping) else outer)
        )
        level = list(
            {id(value): value for value in values if isinstance(value, Mapping | list | tuple)}.values()
        )
    if level:
        raise ConfigError(TOO_DEEP)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice; keep one")
        result[key] = value
    return result
