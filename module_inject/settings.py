"""`Settings`: a DeepSpeed config, read and checked once."""

import base64
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import hjson
import pydantic
import torch

from .config import BLOCK, Block, ConfigError, parse_block
from .conflicts import AUTO_EP_CONFLICTS, CONFLICTS, OTHER_ENGINES_KEYS, SPLIT_CONFLICTS, ZENFLOW_CONFLICT

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]

NO_CONFIG: ConfigSource = {BLOCK: {}}  # takes a quantized checkpoint as it is
PRECISIONS = {"bf16": torch.bfloat16, "bfloat16": torch.bfloat16, "fp16": torch.float16}
MAX_BYTES, MAX_NESTING = 16 * 2**20, 100  # of a config
TOO_DEEP = f"the config is nested over {MAX_NESTING} deep, which is the limit; check its brackets"
# Settings that people write as text, or as 1 for true. DeepSpeed converts some, and fails late on the others.
LAX_SETTINGS: dict[str, dict[str, type]] = {
    "": {"gradient_clipping": float, "gradient_accumulation_steps": int}
    | dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), int),
    "zero_optimization": {"stage": int},
    "tensor_parallel": {"autotp_size": int},
    "expert_parallel": {"enabled": bool, "autoep_size": int},
    **{precision: {"enabled": bool} for precision in ("bf16", "bfloat16", "fp16")},
}
TENSOR_PARALLEL, EXPERT_PARALLEL = "tensor_parallel", "expert_parallel"
# What is read of DeepSpeed's two sections. A preset only tells AutoEP where the experts are.
PARALLEL_KEYS = {
    TENSOR_PARALLEL: {"autotp_size"},
    EXPERT_PARALLEL: {"enabled", "autoep_size", "preset_model"},
}


class Parallelism(NamedTuple):
    key: str  # DeepSpeed's
    size: int

    @property
    def is_tensor(self) -> bool:
        return self.key == TENSOR_PARALLEL

    def __str__(self) -> str:
        """As a config says it."""
        keys = '"autotp_size"' if self.is_tensor else '"enabled": true, "autoep_size"'
        return f'"{self.key}": {{{keys}: {self.size}}}'


@dataclass(frozen=True)
class Settings:
    """A config's block, and what the rest of it means for the model. Making one refuses what conflicts."""

    deepspeed: dict[str, Any]  # the whole config
    block: Block

    @classmethod
    def parse(cls, source: ConfigSource) -> "Settings":
        config = read_deepspeed_config(source)
        return cls(config, parse_block(config))

    def __post_init__(self) -> None:
        for key, advice in OTHER_ENGINES_KEYS.items():
            if self.get(key):
                raise ConfigError(
                    f"only deepspeed.init_inference reads {key!r}, so it would be ignored; {advice}"
                )
        known = [*CONFLICTS, *[ZENFLOW_CONFLICT] * (self.block.training == "fp8")]
        known += AUTO_EP_CONFLICTS if self.auto_ep_experts else ()
        known += SPLIT_CONFLICTS if self.parallelism else ()
        for path, conflicts, reason in known:
            if (value := self.get(path)) is not None and conflicts(value):
                raise ConfigError(
                    f"narrowcast cannot be combined with {path} = {value!r}: {reason}; remove one"
                )
        self._check_parallelism()
        if self.offload == "nvme" and self.block.training:
            raise ConfigError(
                'narrowcast offloads to NVMe for inference only; set the offload\'s device to "cpu"'
            )
        if self.offload == "nvme" and not self.get("zero_optimization.offload_param.nvme_path"):
            raise ConfigError("zero_optimization.offload_param has no nvme_path; name a folder on the drive")

    def _check_parallelism(self) -> None:
        if (parallelism := self.parallelism) is None:
            return
        if others := sorted(self.deepspeed[parallelism.key].keys() - PARALLEL_KEYS[parallelism.key]):
            raise ConfigError(
                f"narrowcast splits a packed model itself, and would ignore {parallelism.key}.{others[0]}; "
                "remove it"
            )
        if self.block.offload_experts:
            raise ConfigError(f"offload_experts cannot be combined with {parallelism.key}; remove one")
        if parallelism.is_tensor and self.get("expert_parallel.enabled"):
            raise ConfigError("keep tensor_parallel for inference or expert_parallel for training, not both")
        if parallelism.is_tensor and self.block.training:
            raise ConfigError('tensor_parallel is for inference; remove "training", or use expert_parallel')

    def get(self, path: str) -> Any:
        return setting(self.deepspeed, path)

    @property
    def stage(self) -> Any:
        return self.get("zero_optimization.stage")

    @property
    def offload(self) -> str:
        """The device to which ZeRO-3 sends its shards."""
        return str((self.stage == 3 and self.get("zero_optimization.offload_param.device")) or "none")

    @property
    def dtype(self) -> torch.dtype | None:
        return engine_dtype(self.deepspeed)

    @property
    def may_autocast(self) -> bool:
        """Whether the engine may use autocast, so that fp32 weights need not mean fp32 activations."""
        return bool(self.get("torch_autocast.enabled")) or any(
            self.get(f"{key}.enabled") == "auto" for key in PRECISIONS
        )

    @property
    def auto_ep_experts(self) -> str | None:
        """The name of the modules that AutoEP will replace. It is given only experts that train in FP8."""
        name = self.get("expert_parallel.expert_pattern") or "experts"
        return name if self.get("expert_parallel.enabled") and self.block.training == "fp8" else None

    @property
    def parallelism(self) -> Parallelism | None:
        """How narrowcast is to split the model, if over more than one rank."""
        sizes = {TENSOR_PARALLEL: "tensor_parallel.autotp_size"}
        if self.get("expert_parallel.enabled") and not self.auto_ep_experts:
            sizes[EXPERT_PARALLEL] = "expert_parallel.autoep_size"
        for key, path in sizes.items():
            if (size := self.get(path)) is not None and (type(size) is not int or size < 0):
                raise ConfigError(f"{path} is {size!r}, but must be a number of ranks")
            if size and size > 1:
                return Parallelism(key, size)
        return None


def engine_dtype(config: Mapping[str, Any]) -> torch.dtype | None:
    """The dtype to which DeepSpeed will cast the model, if any."""
    return next(
        (dtype for key, dtype in PRECISIONS.items() if setting(config, f"{key}.enabled") is True), None
    )


def setting(config: Mapping[str, Any], path: str) -> Any:
    value: Any = config
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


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


def without_auto(value: Any) -> Any:
    """Drops the values that the Trainer would fill in."""
    if isinstance(value, Mapping):
        return {key: without_auto(inner) for key, inner in value.items() if inner != "auto"}
    return value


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
