"""The attention of a single token to a quantized cache, registered with transformers under `NAME`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from . import attention
from .cache import CACHE_KEY
from .quantized_cache import Packed, QuantizedCache

NAME = "narrowcast_packed"
SETTING = "_attn_implementation_internal"


@contextmanager
def reading_packed(model: nn.Module) -> Iterator[None]:
    """Meanwhile, a pass of one token over a QuantizedCache uses this attention, and any other the model's."""
    configs = (getattr(module, "config", None) for module in model.modules())
    own = {id(c): (c, getattr(c, SETTING)) for c in configs if isinstance(c, PreTrainedConfig)}
    in_use: list[QuantizedCache] = []

    def switch_on(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        cache, tokens = kwargs.get(CACHE_KEY), kwargs.get("input_ids")
        is_step = tokens is not None and tokens.shape[1] == 1
        if is_step and isinstance(cache, QuantizedCache) and not cache.plan.why_dequantized:
            in_use.append(cache)
            cache.is_read_packed = True
            for config, _ in own.values():
                setattr(config, SETTING, NAME)

    def switch_off(*unused: Any) -> None:
        if in_use:
            in_use.pop().is_read_packed = False
            for config, implementation in own.values():
                setattr(config, SETTING, implementation)

    with (
        model.register_forward_pre_hook(switch_on, with_kwargs=True),
        model.register_forward_hook(switch_off),
    ):
        try:
            yield
        finally:
            switch_off()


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
