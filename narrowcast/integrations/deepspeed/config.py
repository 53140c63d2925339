"""Finds the errors that `deepspeed.initialize` would, while the model is still unchanged."""

import copy
from collections.abc import Mapping
from typing import Any

import deepspeed
import torch
from deepspeed.module_inject.auto_ep_config import validate_autoep_config
from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS, DeepSpeedConfig

from ...module_inject.config import BLOCK, ConfigError
from ...ops.runtime import suggestion


def check_engine_config(config: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
    """Checks `config` beside `deepspeed.initialize`'s `arguments`. Like that, it starts the process group."""
    deepspeed.init_distributed(
        deepspeed.get_accelerator().communication_backend_name(),
        **{key: arguments[key] for key in ("distributed_port", "dist_init_required") if key in arguments},
    )
    try:
        _check({key: copy.deepcopy(value) for key, value in config.items() if key != BLOCK}, arguments)
    except Exception as error:  # DeepSpeed raises every kind, and asserts
        raise ConfigError(f"DeepSpeed cannot use this config: {error}") from error


def _check(config: dict[str, Any], arguments: Mapping[str, Any]) -> None:
    mesh = arguments.get("mesh_param") or arguments.get("mesh_device")
    has_mesh = mesh or config.keys() & {"sequence_parallel_size", "compile"}
    if has_mesh and config.pop("train_batch_size", None):  # the mesh, made later, says how it is shared
        config.setdefault("train_micro_batch_size_per_gpu", 1)
    parsed, accelerator = DeepSpeedConfig(config, arguments.get("mpu")), deepspeed.get_accelerator()
    stage, name = int(parsed.zero_optimization_stage), parsed.optimizer_name
    if parsed.float16_config.enabled and not accelerator.is_fp16_supported():
        raise ValueError("this device has no fp16; enable bf16")
    if parsed.bfloat16_config.enabled and not accelerator.is_bf16_supported():
        raise ValueError("this device has no bf16; enable fp16")
    if arguments.get("optimizer") is None:
        if "optimizer" in config and name not in DEEPSPEED_OPTIMIZERS and not hasattr(torch.optim, str(name)):
            raise ValueError(
                f"optimizer.type is {name!r}; {suggestion(str(name).lower(), DEEPSPEED_OPTIMIZERS)}"
            )
        if name is None and stage in (1, 2):
            raise ValueError(f"ZeRO stage {stage} needs an optimizer; give one, or call init_inference")
    if (auto_ep := parsed.expert_parallel_config) and auto_ep.enabled and arguments.get("mpu") is None:
        validate_autoep_config(auto_ep, torch.distributed.get_world_size(), 1, 1, 1, zero_stage=stage)
