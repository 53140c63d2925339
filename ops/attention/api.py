"""Appending to a quantized KV cache, reading it back, and attending to it."""

from typing import Any

import torch

from ...op_builder.all_ops import KVCacheBuilder
from .. import runtime
from ..runtime import (
    DTYPE_CODES,
    FLOAT_DTYPES,
    INDEX_DTYPES,
    aligned,
    check_dtype,
    check_tensor,
    full_precision,
    integers,
    launch,
    register_op,
    rows_aligned,
)
from . import reference
from .cache import KVCache, check_cache
from .layout import BITS
from .splits import Splits


def append_kv(
    cache: KVCache,
    keys: torch.Tensor,
    values: torch.Tensor,
    starts: torch.Tensor,
    *,
    cu_seqlens: torch.Tensor | None = None,
    rows: torch.Tensor | None = None,
    window: int | None = None,
) -> None:
    """Quantizes `keys` and `values`, [batch, heads, tokens, head size], into each sequence from its start on.

    `starts` is [batch]: the lengths so far. With `cu_seqlens` [sequences + 1], the batch is 1 and the
    sequences lie one after another along the tokens. Each then has a start, and a row of the block table in
    `rows`, which by default are the first. With a `window`, only that many last tokens of each are stored.
    """
    if cu_seqlens is not None:
        check_cache(cache)
        check_tensor("starts", starts, INDEX_DTYPES, cache.device, sequences=None)
        check_tensor("cu_seqlens", cu_seqlens, INDEX_DTYPES, cache.device, bounds=starts.shape[0] + 1)
        if rows is not None:
            check_tensor("rows", rows, INDEX_DTYPES, cache.device, sequences=starts.shape[0])
    elif rows is not None:
        raise ValueError("rows is for packed sequences; give cu_seqlens too, or slice the cache")
    else:
        _check_lengths(cache, "starts", starts)
    _check_window(window)
    batch = cache.batch if cu_seqlens is None else 1
    axes = {"sequences": batch, "heads": cache.heads, "tokens": None, "values": cache.head_size}
    check_tensor("keys", keys, FLOAT_DTYPES, cache.device, **axes)
    check_tensor("values", values, (keys.dtype,), cache.device, **axes | {"tokens": keys.shape[2]})
    _append(keys.detach(), values.detach(), starts, cu_seqlens, rows, window, cache)


def dequantize_kv(
    cache: KVCache,
    lengths: torch.Tensor,
    tokens: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    *,
    first: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Keys and values [batch, heads, tokens, head size], from position `first` on; zero past a length."""
    _check_lengths(cache, "lengths", lengths)
    check_dtype("dtype", dtype, FLOAT_DTYPES)
    tokens = cache.capacity - first if tokens is None else tokens
    if not 0 <= first <= first + tokens <= cache.capacity:
        raise ValueError(
            f"tokens {first} to {first + tokens} are wanted, but the cache has room for 0 to {cache.capacity}"
        )
    both = _dequantize(lengths, cache, first, tokens, dtype)
    return both[0], both[1]


def decode_attention(
    query: torch.Tensor,
    cache: KVCache,
    lengths: torch.Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    visible: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attention of `query` [batch, query heads, head size] to each sequence's first `lengths` tokens.

    With a `window` it sees only that many last tokens, and with `visible` [batch, any length] only those that
    are true in it. `sinks` [query heads] are scores that count in the softmax, and have no value.
    """
    _check_lengths(cache, "lengths", lengths)
    check_tensor(
        "query", query, FLOAT_DTYPES, cache.device, sequences=cache.batch, heads=None, values=cache.head_size
    )
    if query.shape[1] % cache.heads:
        raise ValueError(f"query has {query.shape[1]} heads, but must have a multiple of {cache.heads}")
    _check_window(window)
    if visible is not None:
        check_tensor("visible", visible, (torch.bool,), cache.device, sequences=cache.batch, tokens=None)
    if sinks is not None:
        check_tensor("sinks", sinks, FLOAT_DTYPES, cache.device, heads=query.shape[1])
    if torch.is_grad_enabled() and query.requires_grad:
        raise ValueError("decode_attention has no gradient; call it under torch.no_grad()")
    scale = cache.head_size**-0.5 if scale is None else scale
    return _attend(query, cache, lengths, visible, sinks, scale, window)


def _check_lengths(cache: KVCache, name: str, lengths: torch.Tensor) -> None:
    check_cache(cache)
    check_tensor(name, lengths, INDEX_DTYPES, cache.device, sequences=cache.batch)


def _check_window(window: int | None) -> None:
    if window is not None and window < 1:
        raise ValueError(f"window is {window}, but must be at least 1")


def _launch(function: str, cache: KVCache, lengths: torch.Tensor, *arguments: object) -> None:
    """The first arguments are the fields of Cache in csrc/attention/kv_cache.h."""
    table, lengths = cache.block_table.contiguous(), lengths.contiguous()
    tensors = cache.pool.data_ptr(), cache.recent.data_ptr(), *integers(table), *integers(lengths)
    sizes = BITS[cache.format], cache.head_size, cache.heads, *table.shape, len(cache.pool)
    fields = *tensors, *sizes, runtime.error_flags().address
    launch(KVCacheBuilder, function, cache.device, fields, *arguments)


@register_op("append_kv", lambda *_: None, mutates=("cache_pool", "cache_recent"))
def _append(
    keys: torch.Tensor,
    values: torch.Tensor,
    starts: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    rows: torch.Tensor | None,
    window: int | None,
    cache: KVCache,
) -> None:
    if keys.numel() == 0 or starts.numel() == 0:
        return
    tokens = keys.shape[2]
    window = min(window or tokens, tokens)
    if not keys.is_cuda:
        with full_precision():
            if cu_seqlens is None:
                reference.append(cache, keys, values, starts, window)
            else:
                reference.append_packed(cache, keys, values, starts, window, cu_seqlens, rows)
        return
    keys, values = (rows_aligned(t).expand(len(starts), -1, -1, -1) for t in (keys, values))
    packing = [t if t is None else t.contiguous() for t in (cu_seqlens, rows)]
    sides, dtype = [(t.data_ptr(), *t.stride()[:3]) for t in (keys, values)], DTYPE_CODES[keys.dtype]
    _launch("append", cache, starts, *sides, dtype, *map(integers, packing), len(starts), tokens, window)


def _empty_output(_: Any, cache: KVCache, first: int, tokens: int, dtype: torch.dtype) -> torch.Tensor:
    return cache.pool.new_empty((2, cache.batch, cache.heads, tokens, cache.head_size), dtype=dtype)


@register_op("dequantize_kv", _empty_output)
def _dequantize(
    lengths: torch.Tensor, cache: KVCache, first: int, tokens: int, dtype: torch.dtype
) -> torch.Tensor:
    out = _empty_output(lengths, cache, first, tokens, dtype)
    if out.numel() and out.is_cuda:
        _launch("dequantize", cache, lengths, out.data_ptr(), DTYPE_CODES[dtype], first, tokens)
    elif out.numel():
        with full_precision():
            out[0], out[1] = reference.dequantize(cache, lengths, tokens, first)
    return out


@register_op("attend_kv", lambda query, *_: query.new_empty(query.shape))
def _attend(
    query: torch.Tensor,
    cache: KVCache,
    lengths: torch.Tensor,
    visible: torch.Tensor | None,
    sinks: torch.Tensor | None,
    scale: float,
    window: int | None,
) -> torch.Tensor:
    if query.numel() == 0 or cache.capacity == 0:
        return query.new_zeros(query.shape)
    if not query.is_cuda:
        with full_precision():
            return reference.attend(query, cache, lengths, visible, sinks, scale, window)
    query, window = aligned(query), min(window or cache.capacity, cache.capacity)
    splits = Splits.of(query, sinks, cache.heads, window)
    mask = (0, 0, 0, -1) if visible is None else (visible.data_ptr(), *visible.stride(), visible.shape[1])
    _launch("attend", cache, lengths, query.data_ptr(), mask, window, scale, splits.fields())
    return splits.out
