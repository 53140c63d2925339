"""Attention of one token per sequence, parallel along the keys. It is bound by reading the visible keys.

A program of `_attend` takes one KV head with all its query heads, and every `splits`-th block of keys, so
that a half-empty cache still spreads evenly. A program of `merge` joins the splits of one query head.
It is in Triton, which the compiled layers around it need anyway.
"""

import torch
import triton
import triton.language as tl

from ...ops.attention.paged_kernel import MAX_SPLITS, MIN_DOT_SIZE, merge
from ...ops.runtime import multiprocessors

KEYS_IN_BLOCK = 64


def attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    visible: torch.Tensor,
    sinks: torch.Tensor | None,
    scale: float,
) -> torch.Tensor:
    (batch, heads, key_dim), (_, kv_heads, length, value_dim) = query.shape, values.shape
    to_fill_the_card = triton.cdiv(2 * multiprocessors(query.device), batch * kv_heads)
    splits = min(to_fill_the_card, triton.cdiv(length, KEYS_IN_BLOCK), MAX_SPLITS)
    sums = query.new_empty((batch, heads, splits, value_dim), dtype=torch.float32)
    tops, totals = (query.new_empty((batch, heads, splits), dtype=torch.float32) for _ in range(2))
    out = query.new_empty(batch, heads, value_dim)
    inputs, group = (query, keys, values, visible), heads // kv_heads
    sizes = group, key_dim, value_dim
    tiles = [max(triton.next_power_of_2(size), MIN_DOT_SIZE) for size in sizes]
    strides = [tensor.stride() for tensor in inputs]
    _attend[batch, kv_heads, splits](
        *inputs, *strides, sums, tops, totals, scale, length, *sizes, *tiles, KEYS_IN_BLOCK, num_stages=2
    )
    merge[batch, heads](sums, tops, totals, sinks, out, splits, value_dim, tiles[-1], MAX_SPLITS)
    return out


@triton.jit
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    visible: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    visible_strides: tl.tuple,
    sums: tl.tensor,
    tops: tl.tensor,
    totals: tl.tensor,
    scale: tl.tensor,
    length: tl.tensor,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    split, splits = tl.program_id(2), tl.num_programs(2)
    member = tl.arange(0, GROUP_TILE)
    head, in_group = kv_head * GROUP + member, member < GROUP
    key_column, value_column = tl.arange(0, KEY_TILE)[None, :], tl.arange(0, VALUE_TILE)[None, :]
    query += sequence * query_strides[0] + head[:, None] * query_strides[1] + key_column * query_strides[2]
    keys += sequence * key_strides[0] + kv_head * key_strides[1] + key_column * key_strides[3]
    values += sequence * value_strides[0] + kv_head * value_strides[1] + value_column * value_strides[3]
    visible += sequence * visible_strides[0]

    q = tl.load(query, in_group[:, None] & (key_column < KEY_DIM), 0.0)
    top = tl.full([GROUP_TILE], -1e30, tl.float32)  # finite, since a split may see no key
    total = tl.zeros([GROUP_TILE], tl.float32)
    weighted = tl.zeros([GROUP_TILE, VALUE_TILE], tl.float32)
    for start in range(split * BLOCK, length, splits * BLOCK):
        slot = (start + tl.arange(0, BLOCK)).to(tl.int64)
        seen = tl.load(visible + slot * visible_strides[1], slot < length, 0) != 0
        k = tl.load(keys + slot[:, None] * key_strides[2], seen[:, None] & (key_column < KEY_DIM), 0.0)
        v = tl.load(
            values + slot[:, None] * value_strides[2], seen[:, None] & (value_column < VALUE_DIM), 0.0
        )
        scores = tl.where(
            seen[None, :], tl.dot(q, tl.trans(k), input_precision="ieee") * scale, float("-inf")
        )
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        weighted = weighted * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        top = new_top

    part = (sequence * tl.num_programs(1) * GROUP + head) * splits + split
    tl.store(tops + part, top, in_group)
    tl.store(totals + part, total, in_group)
    in_bounds = in_group[:, None] & (value_column < VALUE_DIM)
    tl.store(sums + part[:, None] * VALUE_DIM + value_column, weighted, in_bounds)
