"""Attention of one token to a packed cache, registered with transformers for its own loop."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

from .pages import PackedKV

CHECKED = "narrowcast_decode"  # raises if the model asks for more than the kernels do
UNCHECKED = "narrowcast_unchecked"  # for transformers' loop, which also passes on the keywords of the call
# The kernels take the first two. The mask already expresses the others, or they mean nothing to attention.
KEYWORDS = ("scaling", "s_aux", "dropout", "is_causal", "position_ids", "sliding_window", "use_cache")

_sdpa, _sdpa_mask = AttentionInterface()["sdpa"], AttentionMaskInterface()["sdpa"]


def check_keywords(module: nn.Module, given: dict[str, Any], *also_taken: str) -> None:
    for name, value in given.items():
        if value is not None and name not in (*KEYWORDS, *also_taken) and not name.startswith("output_"):
            raise NotImplementedError(f"{type(module).__name__} takes {name}")


def _attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor | PackedKV,
    value: Any,
    attention_mask: torch.Tensor,
    scaling: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> Any:
    if isinstance(key, torch.Tensor):  # cross-attention, whose keys are not cached here
        return _sdpa(module, query, key, value, attention_mask, scaling=scaling, **others)
    query, visible = query[:, :, 0], attention_mask[:, 0, 0]
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if key.mask_start:
        visible = F.pad(visible, (key.mask_start, 0))
    return key.pages.attend(query, key.lengths, visible, s_aux, scale)[:, None], None


def _checked_attention(
    module: nn.Module, query: torch.Tensor, key: Any, value: Any, attention_mask: torch.Tensor, **others: Any
) -> Any:
    check_keywords(module, others)
    if attention_mask.dtype != torch.bool or attention_mask.shape[1] != 1 or query.shape[2] != 1:
        raise NotImplementedError(f"{type(module).__name__} has a mask of its own")
    return _attention(module, query, key, value, attention_mask, **others)


def _mask(**arguments: Any) -> Any:
    """Always makes a mask. To find out that none is needed, transformers would read it on the host."""
    return _sdpa_mask(**arguments | {"allow_is_causal_skip": False})


for _name, _function in ((CHECKED, _checked_attention), (UNCHECKED, _attention)):
    AttentionInterface.register(_name, _function)
    AttentionMaskInterface.register(_name, _mask)
