"""The attention of a decode step, registered with transformers under `NAME`.

Given a mask, SDPA would copy the cache for each query head, and walk all of it in one block per head.
"""

from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

NAME = "narrowcast_decode"
MAX_HEAD_BYTES = 512  # beyond which the kernel's blocks outgrow a small card's shared memory
# Keywords that the mask already expresses, or that mean nothing to attention.
IGNORED = ("dropout", "is_causal", "position_ids", "sliding_window", "use_cache")


@torch.library.custom_op("narrowcast::decode_attention", mutates_args=())
def decode_attention(
    query: torch.Tensor,  # [batch, heads, key dim]
    keys: torch.Tensor,  # [batch, KV heads, length, key dim]
    values: torch.Tensor,  # [batch, KV heads, length, value dim]
    visible: torch.Tensor,  # [batch, length]
    sinks: torch.Tensor | None,  # [heads]: a score that counts in the softmax, and has no value
    scale: float,
) -> torch.Tensor:
    """Opaque to the compiler, whose code then holds for a cache of any length."""
    if query.is_cuda and max(keys.shape[-1], values.shape[-1]) * query.itemsize <= MAX_HEAD_BYTES:
        from .attention_kernel import attend  # a PyTorch without CUDA has no Triton

        return attend(query, keys, values, visible, sinks, scale)
    scores = query.unflatten(1, (keys.shape[1], -1)).float() @ keys.float().mT * scale
    scores = scores.masked_fill(~visible[:, None, None], -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.view(keys.shape[1], -1, 1).float())
    weights: torch.Tensor = (scores - total).exp()
    return (weights @ values.float()).flatten(1, 2).to(query.dtype)


@decode_attention.register_fake
def _(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *others: Any) -> torch.Tensor:
    return query.new_empty(*query.shape[:2], values.shape[-1])


def _attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor,
    scaling: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    for name, given in others.items():
        if given is not None and name not in IGNORED and not name.startswith("output_"):
            raise NotImplementedError(f"the model's attention takes {name}")
    if attention_mask.dtype != torch.bool or attention_mask.shape[1] != 1 or query.shape[2] != 1:
        raise NotImplementedError("the model's attention has a mask of its own")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return decode_attention(query[:, :, 0], key, value, attention_mask[:, 0, 0], s_aux, scale)[:, None], None


def _mask(**arguments: Any) -> Any:
    """To find out that no mask is needed, transformers would read the padding on the host."""
    return sdpa_mask(**arguments | {"allow_is_causal_skip": False})


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
