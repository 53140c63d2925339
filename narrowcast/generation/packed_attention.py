"""The attention of a single token to a quantized cache, registered with transformers under `NAME`."""

from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

from . import attention
from .cache import CACHE_KEY
from .quantized_cache import Packed, QuantizedCache
from .twin import shallow_copy, with_attention

NAME = "narrowcast_packed"


def reading_packed(model: Any) -> Any:
    """A proxy for `model`, or for a PEFT model around it, for one call of `generate`.

    A pass of one token over a QuantizedCache runs on a copy that uses this attention, and any other pass on
    the model. So the model's config never changes, and other threads may use it meanwhile.
    """
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    # Made at the first step, so that it has what PEFT and the prompt's pass have set up.
    packed = cache(partial(with_attention, base, NAME))

    def call(*args: Any, **kwargs: Any) -> Any:
        past, tokens = kwargs.get(CACHE_KEY), kwargs.get("input_ids")
        is_step = tokens is not None and tokens.shape[1] == 1
        if not (is_step and isinstance(past, QuantizedCache)) or past.plan.why_dequantized:
            return base(*args, **kwargs)
        past.is_read_packed = True
        try:
            return packed()(*args, **kwargs)
        finally:
            past.is_read_packed = False

    def proxy(module: nn.Module) -> Any:
        result = shallow_copy(module)
        if module is base:
            vars(result)["_call_impl"] = call
            return result
        for name, child in module.named_children():
            if base in child.modules():
                result._modules[name] = proxy(child)
        return result

    return proxy(model)


def _attention(
    module: nn.Module,
    query: torch.Tensor,
    key: Packed,
    value: Packed,
    attention_mask: torch.Tensor,
    scaling: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,  # the plan has checked them
) -> tuple[torch.Tensor, None]:
    visible = attention_mask[:, 0, 0]
    if key.mask_start:
        visible = F.pad(visible, (key.mask_start, 0))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return key.pages.attend(query[:, :, 0], key.lengths, visible, s_aux, scale)[:, None], None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()[attention.NAME])
