"""The attention of a decode step to a 16-bit or a packed cache, registered with transformers.

Given a mask, SDPA would copy the cache for each query head, and walk all of it in one block per head.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

from .pages import PackedKV

CHECKED = "narrowcast_decode"  # raises if the model asks for more than the kernels do
UNCHECKED = "narrowcast_unchecked"  # for transformers' loop, which also passes on the keywords of the call
MAX_HEAD_BYTES = 512  # beyond which the kernel's blocks outgrow a small card's shared memory
# The kernels take the first two. The mask already expresses the others, or they mean nothing to attention.
KEYWORDS = ("scaling", "s_aux", "dropout", "is_causal", "position_ids", "sliding_window", "use_cache")

_sdpa_mask = AttentionMaskInterface()["sdpa"]


@torch.library.custom_op("narrowcast::unquantized_attention", mutates_args=())
def unquantized_attention(
    query: torch.Tensor,  # [batch, heads, key dim]
    keys: torch.Tensor,  # [batch, KV heads, length, key dim]
    values: torch.Tensor,  # [batch, KV heads, length, value dim]
    visible: torch.Tensor,  # [batch, length]
    sinks: torch.Tensor | None,  # [heads]: a score that counts in the softmax, and has no value
    scale: float,
) -> torch.Tensor:
    """Attention of one token. It is an op, so that the compiled code holds for a cache of any length."""
    if query.is_cuda and max(keys.shape[-1], values.shape[-1]) * query.itemsize <= MAX_HEAD_BYTES:
        from .fixed.attention_kernel import attend  # a PyTorch without CUDA has no Triton

        return attend(query, keys, values, visible, sinks, scale)
    scores = query.unflatten(1, (keys.shape[1], -1)).float() @ keys.float().mT * scale
    scores = scores.masked_fill(~visible[:, None, None], -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.view(keys.shape[1], -1, 1).float())
    weights: torch.Tensor = (scores - total).exp()
    return (weights @ values.float()).flatten(1, 2).to(query.dtype)


@unquantized_attention.register_fake
def _(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *others: Any) -> torch.Tensor:
    return query.new_empty(*query.shape[:2], values.shape[-1])


def _attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor | PackedKV,
    value: Any,
    attention_mask: torch.Tensor,
    scaling: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    query, visible = query[:, :, 0], attention_mask[:, 0, 0]
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if isinstance(key, torch.Tensor):
        return unquantized_attention(query, key, value, visible, s_aux, scale)[:, None], None
    if key.mask_start:
        visible = F.pad(visible, (key.mask_start, 0))
    return key.pages.attend(query, key.lengths, visible, s_aux, scale)[:, None], None


def _checked_attention(
    module: nn.Module, query: torch.Tensor, key: Any, value: Any, attention_mask: torch.Tensor, **others: Any
) -> tuple[torch.Tensor, None]:
    for name, given in others.items():
        if given is not None and name not in KEYWORDS and not name.startswith("output_"):
            raise NotImplementedError(f"{type(module).__name__} takes {name}")
    if attention_mask.dtype != torch.bool or attention_mask.shape[1] != 1 or query.shape[2] != 1:
        raise NotImplementedError(f"{type(module).__name__} has a mask of its own")
    return _attention(module, query, key, value, attention_mask, **others)


def _mask(**arguments: Any) -> Any:
    """Always makes a mask. To find out that none is needed, transformers would read it on the host."""
    return _sdpa_mask(**arguments | {"allow_is_causal_skip": False})


for _name, _function in ((CHECKED, _checked_attention), (UNCHECKED, _attention)):
    AttentionInterface.register(_name, _function)
    AttentionMaskInterface.register(_name, _mask)
