"""Builds a checkpoint's model without its weights."""

import os
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, initialization
from transformers.core_model_loading import build_glob_alternation
from transformers.modeling_utils import set_zero3_state
from transformers.utils import CONFIG_NAME
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME


def read_config(name: str) -> Any:
    # No name on the Hub starts so, or is a file.
    if (name.startswith((".", "/")) or os.path.isfile(name)) and not os.path.isdir(name):
        raise FileNotFoundError(f"there is no directory {name}")
    if Path(name, ADAPTER_CONFIG_NAME).exists() and not Path(name, CONFIG_NAME).exists():
        raise ValueError(f"{name} holds an adapter; load its model, then call narrowcast.load_adapter")
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError:
        raise
    except Exception as error:  # a config's class may raise anything on a bad value
        raise ValueError(f"cannot use the config.json of {name}: {error}") from error


def take_quantization(config: Any) -> Any:
    """Removes the `quantization_config` and returns it. From then on, the layers say how they are stored."""
    found = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())]
    return found[0] or found[1]


def meta_model(config: Any, dtype: torch.dtype | None = None) -> PreTrainedModel:
    """The causal language model that transformers would load, with its state dict on the meta device.

    `dtype` defaults to the one that the config names, or else to fp32.
    """
    dtype = dtype or config.dtype or torch.float32
    # While the Trainer's ZeRO-3 config lives, transformers enters zero.Init, unless told that it has.
    with torch.device("meta"), initialization.meta_device_safe_creation_ops(), set_zero3_state():
        model: PreTrainedModel = AutoModelForCausalLM.from_config(
            config, dtype=dtype, trust_remote_code=False
        )

    kept = list(model._get_dtype_plan(dtype))
    in_fp32 = build_glob_alternation(kept)[0] if kept else None
    for name, tensor in model.state_dict(keep_vars=True).items():
        vars(tensor)["_is_hf_initialized"] = True
        if in_fp32 and in_fp32.search(name):
            tensor.data = tensor.data.float()
    # No checkpoint holds these, such as the rotary frequencies; the model computes them.
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()
    model.eval()
    return model
