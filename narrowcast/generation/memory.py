"""How much of a device's memory generation may take."""

import os
from typing import Any

import torch

from ..module_inject.planning import gpu_memory, pool_limit

MAX_KEPT_SHARE = 1 / 16  # of the GPU's memory: a larger cache is freed when its call ends
WEIGHTS_SHARE = 0.8  # of the pools' budget, that gathered weights may take


def pool_budget(device: torch.device) -> int:
    """The bytes that the pools may take."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    return pool_limit(gpu_memory(device)[0])


def cache_of_call(model: Any, config: Any, *inputs: Any) -> int:
    """About the bytes of a `generate`'s KV cache in 16 bits, which cannot wait for room."""
    text, shapes = (
        model.config.get_text_config(),
        [x.shape for x in inputs if torch.is_tensor(x) and x.ndim > 1],
    )
    batch, length = shapes[0][:2] if shapes else (1, 1)
    rows = batch * max(getattr(config, name, None) or 1 for name in ("num_beams", "num_return_sequences"))
    heads = getattr(text, "num_attention_heads", None) or 1
    head_size = getattr(text, "head_dim", None) or getattr(text, "hidden_size", 0) // heads
    width = head_size * (getattr(text, "num_key_value_heads", None) or heads)
    tokens = rows * (length + (config.max_new_tokens or config.max_length or 0))
    return int(tokens * getattr(text, "num_hidden_layers", 0) * 4 * width)


def is_worth_keeping(nbytes: int, device: torch.device) -> bool:
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    return nbytes <= max(MAX_KEPT_SHARE * memory, 2**28)
