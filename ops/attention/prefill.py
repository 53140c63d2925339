"""Causal attention of prompts that are packed without padding."""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..runtime import rows_aligned
from .params import AttentionParams, masked_attention

MAX_FLASH_DIM = 256
MAX_SCORES = 2**27  # that are in memory at once, where no fused kernel serves


class PackedPrompts(NamedTuple):
    """Where each prompt lies among the packed tokens. Only the first may have begun in an earlier pass."""

    bounds: list[int]  # each one's first token, and then the last one's end
    cu_seqlens: torch.Tensor  # the same on the device, in int32
    start: int  # the position of the first token


def prefill_attention(
    query: torch.Tensor,  # [tokens, heads, key dim]
    keys: torch.Tensor,  # [past + tokens, KV heads, key dim]: the first prompt's past comes first
    values: torch.Tensor,  # [past + tokens, KV heads, value dim]
    prompts: PackedPrompts,
    sinks: torch.Tensor | None,
    params: AttentionParams,
) -> torch.Tensor:
    past = len(keys) - len(query)
    if sinks is None and not params.softcap and not params.chunked and _has_flash(query, values):
        return _flash(query, keys, values, prompts, params)
    results = []
    for first, end in pairwise(prompts.bounds):
        seen = slice(first and first + past, end + past)
        start = 0 if first else prompts.start
        results.append(_one_prompt(query[first:end], keys[seen], values[seen], start, sinks, params))
    return torch.cat(results)


def _has_flash(query: torch.Tensor, values: torch.Tensor) -> bool:
    dim = query.shape[2]
    fits = dim == values.shape[2] and dim % 8 == 0 and dim <= MAX_FLASH_DIM
    return fits and query.is_cuda and query.itemsize == 2


def _flash(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    prompts: PackedPrompts,
    params: AttentionParams,
) -> torch.Tensor:
    """Calls the op behind `varlen_attn`, whose own wrappers take longer than a short prompt's kernel."""
    past, longest = len(keys) - len(query), max(end - first for first, end in pairwise(prompts.bounds))
    key_bounds = F.pad(prompts.cu_seqlens[1:] + past, (1, 0)) if past else prompts.cu_seqlens
    sizes = prompts.cu_seqlens, key_bounds, longest, longest + past
    query, keys, values = map(rows_aligned, (query, keys, values))
    left = params.window - 1 if params.window else -1
    options = {"scale": params.scale, "window_size_left": left, "window_size_right": 0}
    options |= {"dropout_p": 0.0, "is_causal": left < 0, "return_debug_mask": False}
    result: torch.Tensor = torch.ops.aten._flash_attention_forward(query, keys, values, *sizes, **options)[0]
    return result


def _one_prompt(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    start: int,
    sinks: torch.Tensor | None,
    params: AttentionParams,
) -> torch.Tensor:
    end, heads = start + len(query), query.shape[1]
    positions, results = torch.arange(end - len(keys), end, device=query.device), []
    is_plain = sinks is None and not params.softcap
    if is_plain:
        keys, values = (_for_each_head(t, heads) for t in (keys, values))
    chunk = max(MAX_SCORES // (heads * len(keys)), 1)
    for part, at in zip(query.split(chunk), positions[-len(query) :].split(chunk), strict=True):
        visible = params.visible(at, positions)
        if is_plain:
            q, k, v = (t.transpose(0, 1)[None] for t in (part, keys, values))
            result = F.scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=params.scale)
            results.append(result[0].transpose(0, 1))
        else:
            results.append(
                masked_attention(part[None], keys[None], values[None], visible[None], sinks, params)[0]
            )
    return torch.cat(results)


def _for_each_head(states: torch.Tensor, heads: int) -> torch.Tensor:
    return states[:, :, None].expand(-1, -1, heads // states.shape[1], -1).flatten(1, 2).contiguous()
