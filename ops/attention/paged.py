"""Appends a token to each sequence of an unquantized paged cache, and attends from it."""

import torch

from ...op_builder.all_ops import DecodeBuilder
from ..decode import has_kernel, heads_fields, rotary_fields
from ..runtime import full_precision, integers, launch, rows_aligned
from .layout import HEAD_SIZES, PAGE_TOKENS
from .params import AttentionInputs, AttentionParams, masked_attention
from .splits import Splits


def paged_attention(
    inputs: AttentionInputs,  # a token of each sequence
    key_pages: torch.Tensor,  # [pages, tokens of a page, KV heads, key dim], contiguous
    value_pages: torch.Tensor,
    block_table: torch.Tensor,  # [batch, pages of a sequence]
    lengths: torch.Tensor,  # [batch], without the new token
    params: AttentionParams,
    latent: bool = False,
) -> torch.Tensor:
    """With `latent`, a token's key is `key` followed by `value`, and its value is `key`.

    That is latent attention with its projections absorbed, over the two parts that transformers caches.
    The lengths and the table are trusted, since only the scheduler makes them. They, the past and RoPE's
    tables are read early, so none of our early kernels may write them just before.
    """
    size = inputs.key.shape[2]
    is_usual = size == inputs.value.shape[2] <= max(HEAD_SIZES) and size % 8 == 0 and not latent
    if has_kernel(inputs.query) and is_usual:
        return _launch(inputs, key_pages, value_pages, block_table, lengths, params)
    if inputs.query.is_cuda:
        from .paged_kernel import attend  # a PyTorch without CUDA has no Triton

        return attend(inputs, key_pages, value_pages, block_table, lengths, params, latent)
    query, key, value, sinks, _ = inputs.with_rope_applied()
    page = block_table.gather(1, lengths[:, None] // PAGE_TOKENS)[:, 0]
    key_pages[page, lengths % PAGE_TOKENS], value_pages[page, lengths % PAGE_TOKENS] = key, value
    positions = torch.arange(int(lengths.max()) + 1, device=query.device)
    visible, pages = params.visible(lengths, positions), block_table[:, positions // PAGE_TOKENS]
    keys, values = (
        pool[pages, positions % PAGE_TOKENS].masked_fill(~visible[..., None, None], 0)
        for pool in (key_pages, value_pages)
    )
    if latent:
        keys, values = torch.cat([keys, values], -1), keys
    with full_precision():
        return masked_attention(query[:, None], keys, values, visible[:, None], sinks, params)[:, 0]


def _launch(
    inputs: AttentionInputs,
    key_pages: torch.Tensor,
    value_pages: torch.Tensor,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
    params: AttentionParams,
) -> torch.Tensor:
    """The kernel is csrc/decode/attention.cu."""
    query, key, value = map(rows_aligned, inputs[:3])
    norms, rotary = (inputs.rope.norms, inputs.rope.rotary) if inputs.rope else ((None, None), None)
    rotary = rotary and rotary.for_kernel(query.dtype)
    capacity = block_table.shape[1] * PAGE_TOKENS
    splits = Splits.of(query, inputs.sinks, key.shape[1], min(params.window or capacity, capacity))
    new = *map(heads_fields, (query, key, value), (*norms, None)), rotary_fields(rotary)
    past = key_pages.data_ptr(), value_pages.data_ptr(), integers(block_table), integers(lengths)
    rule = params.scale, params.softcap or 0, params.window or 0, params.chunked
    fields = *new, *past, block_table.stride(0), *rule, splits.fields()
    launch(DecodeBuilder, "paged_attention", query.device, fields)
    return splits.out
