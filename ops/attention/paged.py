"""Appends a token to each sequence of an unquantized paged cache, and attends from it."""

import torch

from ..runtime import full_precision
from .layout import PAGE_TOKENS
from .params import AttentionInputs, AttentionParams, masked_attention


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
    The lengths and the table are trusted, since only the scheduler makes them. They and the past are read
    early, so the kernel just before must not be the one that writes them.
    """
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
