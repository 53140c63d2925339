"""`inject`: quantizes a model, and prepares it for the DeepSpeed engine that its config describes."""

import os
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from .module_inject.config import ConfigError, ConfigSource, parse_block, read_deepspeed_config
from .module_inject.inject import quantize_model
from .module_inject.layers import QuantizedLayer
from .module_inject.plan import Target
from .module_inject.report import Report

PRECISIONS = {"bf16": torch.bfloat16, "bfloat16": torch.bfloat16, "fp16": torch.float16}


def inject(model: nn.Module, config: ConfigSource) -> Report:
    """Quantizes `model` in place, as the `narrowcast` block of the DeepSpeed `config` says.

    On an error in the config or the weights, the model is unchanged. Weights that are already quantized
    stay as they are.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    whole = read_deepspeed_config(config)
    block = parse_block(whole)
    _refuse_conflicts(whole)
    if any(hasattr(p, "ds_id") for p in model.parameters()) and not any(
        isinstance(m, QuantizedLayer) for m in model.modules()
    ):
        raise ConfigError(
            "ZeRO-3 has already sharded this model; "
            "build it outside zero.Init, and inject before the engine starts"
        )

    dtype = next((dtype for key, dtype in PRECISIONS.items() if setting(whole, key, "enabled") is True), None)
    report = quantize_model(model, block, Target(_running_device(model), dtype))
    if setting(whole, "zero_optimization", "stage") == 3:
        _put_a_float_first(model, dtype or torch.float32)
    if hasattr(model, "save_pretrained") and not hasattr(model, "peft_config"):
        vars(model)["save_pretrained"] = _refuse_to_save
    return report


def setting(config: Mapping[str, Any], *path: str) -> Any:
    value: Any = config
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _refuse_conflicts(config: Mapping[str, Any]) -> None:
    tensor_parallel = setting(config, "tensor_parallel", "autotp_size")
    conflicts = {
        "quantization": (setting(config, "quantization"), "both would claim the same layers"),
        "expert_parallel": (
            setting(config, "expert_parallel", "enabled"),
            "AutoEP cannot split packed experts",
        ),
        "tensor_parallel": (tensor_parallel not in (None, 0, 1), "AutoTP cannot split packed weights"),
        "zero_optimization.offload_param on nvme": (
            setting(config, "zero_optimization", "offload_param", "device") == "nvme",
            "it would convert packed weights to 16 bits",
        ),
        **{
            f"zero_optimization.{key}": (
                setting(config, "zero_optimization", key),
                "it would quantize the codes again",
            )
            for key in ("zero_quantized_weights", "zero_quantized_nontrainable_weights")
        },
    }
    for key, (present, reason) in conflicts.items():
        if present:
            raise ConfigError(
                f"narrowcast cannot be combined with {key}: {reason}. Remove one of them from the config"
            )


def _running_device(model: nn.Module) -> torch.device:
    """The GPU that the model is on, or else the device to which DeepSpeed will move it."""
    if on_gpu := next((p.device for p in model.parameters() if p.is_cuda), None):
        return on_gpu
    if not torch.cuda.is_available() or os.environ.get("DS_ACCELERATOR") == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))


def _put_a_float_first(model: nn.Module, dtype: torch.dtype) -> None:
    """ZeRO-3 takes the model's dtype from its first parameter, and refuses uint8."""
    first = next(model.parameters())
    if not first.is_floating_point():
        anchor = nn.Parameter(torch.zeros(1, dtype=dtype, device=first.device), requires_grad=False)
        model._parameters = {"narrowcast_dtype": anchor, **model._parameters}


def _refuse_to_save(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        "save_pretrained would write a checkpoint that reloads with wrong weights. "
        "Keep the original checkpoint, and inject after loading it"
    )
