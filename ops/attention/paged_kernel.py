"""Decode attention to unquantized pages, for the heads that csrc/decode/attention.cu does not take.

Those are latent attention's, heads in fp32, and heads of other sizes, which Triton compiles as they come.

A program of `_attend` takes one KV head with a tile of its query heads, and every `splits`-th block of the
past, so that sequences of any length spread evenly. The first split also takes the new token from its
registers and stores it, so appending needs no launch and no other program reads its slot. A program of
`merge` joins the splits of one query head.

On Hopper both are dependent launches, as in csrc/common/launch_early.cuh. The past does not depend on the
kernel before, so a program loads its first block ahead of the wait.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..runtime import is_hopper, multiprocessors
from .layout import PAGE_TOKENS
from .params import AttentionInputs, AttentionParams

FEW_SPLITS, MAX_SPLITS = 8, 64
MIN_DOT_SIZE = 16
HEAD_TILE = 16  # query heads that share a read of the keys
BLOCK_BYTES = 32768  # of keys and values in a stage; two stages fit the smallest card's shared memory


def attend(
    inputs: AttentionInputs,
    key_pages: torch.Tensor,
    value_pages: torch.Tensor,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
    params: AttentionParams,
    latent: bool,
) -> torch.Tensor:
    query, key, value, sinks, _ = inputs.with_rope_applied()
    (batch, heads, _), (_, kv_heads, key_dim), value_dim = query.shape, key.shape, value.shape[2]
    key_tile, value_tile = (max(triton.next_power_of_2(dim), MIN_DOT_SIZE) for dim in (key_dim, value_dim))
    out_dim, out_tile = (key_dim, key_tile) if latent else (value_dim, value_tile)
    fitting = triton.next_power_of_2(BLOCK_BYTES // ((key_tile + value_tile) * key.itemsize) + 1) // 2
    block = min(max(fitting, MIN_DOT_SIZE), PAGE_TOKENS)
    teams = kv_heads * triton.cdiv(heads // kv_heads, HEAD_TILE)
    longest = min(block_table.shape[1] * PAGE_TOKENS, params.window or 2**31)
    to_fill_the_card = max(2 * multiprocessors(query.device) // (batch * teams), 1)
    splits = min(to_fill_the_card, triton.cdiv(longest, block), MAX_SPLITS)

    out, early = query.new_empty(batch, heads, out_dim), is_hopper(query.device)
    merges = splits > 1 or sinks is not None
    sums = query.new_empty((batch, heads, splits, out_dim), dtype=torch.float32) if merges else out
    tops, totals = (query.new_empty((batch, heads, splits), dtype=torch.float32) for _ in range(2))
    _attend[batch, teams, splits](
        *(query, key, value, query.stride(), key.stride(), value.stride()),
        *(key_pages, value_pages, block_table, block_table.stride(0), lengths, sums, tops, totals),
        *(params.scale, params.window or 0, params.chunked, params.softcap or 0.0, latent),
        *(kv_heads, heads // kv_heads, key_dim, value_dim, out_dim),
        *(HEAD_TILE, key_tile, value_tile, block, PAGE_TOKENS, merges, early),
        num_stages=2 if fitting >= MIN_DOT_SIZE else 1,
        launch_pdl=early,
    )
    if merges:
        # One warp needs no barrier, but many splits or a wide head would spill.
        tile, warps = MAX_SPLITS, max(out_tile // 32, 4)
        if splits <= FEW_SPLITS:
            tile, warps = FEW_SPLITS, max(out_tile // 128, 1)
        sizes = out_dim, out_tile, tile, early
        merge[batch, heads](sums, tops, totals, sinks, out, splits, *sizes, num_warps=warps, launch_pdl=early)
    return out


@triton.jit
def _capped(scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP > 0:
        scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # tanh
    return scores


@triton.jit
def _load_block(
    pages: tl.tuple,
    start: tl.tensor,
    KEY_PITCH: tl.constexpr,
    VALUE_PITCH: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
) -> tl.tuple:
    key_pages, value_pages, in_key, in_value, table, begin, length = pages
    token = start + tl.arange(0, BLOCK)
    seen = (token >= begin) & (token < length)
    slot = (tl.load(table + tl.minimum(start, length) // PAGE).to(tl.int64) * PAGE + token % PAGE)[:, None]
    k = tl.load(key_pages + slot * KEY_PITCH, seen[:, None] & in_key, 0.0)
    v = tl.load(value_pages + slot * VALUE_PITCH, seen[:, None] & in_value, 0.0)
    return k, v, seen


@triton.jit
def _add_block(
    q: tl.tensor,
    q_rope: tl.tensor,
    block: tl.tuple,
    top: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    LATENT: tl.constexpr,
) -> tl.tuple:
    """A step of the online softmax."""
    k, v, seen = block
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if LATENT:
        scores += tl.dot(q_rope, tl.trans(v), input_precision="ieee")
    scores = tl.where(seen[None, :], _capped(scores * scale, SOFTCAP), float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
    weighted *= decay[:, None]
    weighted += tl.dot(weights.to(k.dtype), k if LATENT else v, input_precision="ieee")
    return new_top, total * decay + tl.sum(weights, 1), weighted


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["lengths"])
def _attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    key_pages: tl.tensor,
    value_pages: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    lengths: tl.tensor,
    sums: tl.tensor,
    tops: tl.tensor,
    totals: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    SOFTCAP: tl.constexpr,
    LATENT: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    OUT_DIM: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    MERGES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    if EARLY:
        gdc_launch_dependents()
    sequence, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    kv_head, team = tl.program_id(1) % KV_HEADS, tl.program_id(1) // KV_HEADS
    member = team * HEAD_TILE + tl.arange(0, HEAD_TILE)
    head, in_group = kv_head * GROUP + member, member < GROUP
    key_column, value_column = tl.arange(0, KEY_TILE)[None, :], tl.arange(0, VALUE_TILE)[None, :]
    in_key, in_value = key_column < KEY_DIM, value_column < VALUE_DIM
    query += sequence * query_strides[0] + head[:, None] * query_strides[1]
    key += sequence * key_strides[0] + kv_head * key_strides[1] + key_column * key_strides[2]
    value += sequence * value_strides[0] + kv_head * value_strides[1] + value_column * value_strides[2]
    key_pages += kv_head * KEY_DIM + key_column
    value_pages += kv_head * VALUE_DIM + value_column
    table += sequence * table_stride
    length = tl.load(lengths + sequence).to(tl.int32)
    if WINDOW == 0:
        begin = length * 0
    elif CHUNKED:
        begin = length // WINDOW * WINDOW
    else:
        begin = tl.maximum(length + 1 - WINDOW, 0)

    first = (begin // BLOCK + split) * BLOCK
    pages = key_pages, value_pages, in_key, in_value, table, begin, length
    first_block = _load_block(pages, first, KV_HEADS * KEY_DIM, KV_HEADS * VALUE_DIM, BLOCK, PAGE)
    new_slot = tl.load(table + length // PAGE).to(tl.int64) * PAGE + length % PAGE
    if EARLY:
        gdc_wait()

    q = tl.load(query + key_column * query_strides[2], in_group[:, None] & in_key, 0.0)
    new_k = tl.load(key, in_key, 0.0)
    new_v = tl.load(value, in_value, 0.0)
    new_score = tl.sum(q.to(tl.float32) * new_k.to(tl.float32), 1)
    q_rope = q
    if LATENT:
        q_rope = tl.load(
            query + (KEY_DIM + value_column) * query_strides[2], in_group[:, None] & in_value, 0.0
        )
        new_score += tl.sum(q_rope.to(tl.float32) * new_v.to(tl.float32), 1)
    if split == 0 and team == 0:
        tl.store(key_pages + new_slot * (KV_HEADS * KEY_DIM), new_k, in_key)
        tl.store(value_pages + new_slot * (KV_HEADS * VALUE_DIM), new_v, in_value)
    # Finite, as a split may see no key.
    top = tl.where(split == 0, _capped(new_score * scale, SOFTCAP), -1e30)
    total = tl.zeros([HEAD_TILE], tl.float32) + (split == 0).to(tl.float32)
    weighted = total[:, None] * (new_k if LATENT else new_v).to(tl.float32)

    top, total, weighted = _add_block(q, q_rope, first_block, top, total, weighted, scale, SOFTCAP, LATENT)
    for start in range(first + splits * BLOCK, length, splits * BLOCK):
        block = _load_block(pages, start, KV_HEADS * KEY_DIM, KV_HEADS * VALUE_DIM, BLOCK, PAGE)
        top, total, weighted = _add_block(q, q_rope, block, top, total, weighted, scale, SOFTCAP, LATENT)

    part = (sequence * KV_HEADS * GROUP + head) * splits + split
    column = key_column if LATENT else value_column
    if MERGES:
        tl.store(tops + part, top, in_group)
        tl.store(totals + part, total, in_group)
    else:
        weighted /= total[:, None]
    tl.store(
        sums + part[:, None] * OUT_DIM + column,
        weighted.to(sums.dtype.element_ty),
        in_group[:, None] & (column < OUT_DIM),
    )


@triton.jit(do_not_specialize=["splits"])
def merge(
    sums: tl.tensor,
    tops: tl.tensor,
    totals: tl.tensor,
    sinks: tl.tensor,  # or None
    out: tl.tensor,
    splits: tl.tensor,
    VALUE_DIM: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    if EARLY:
        gdc_launch_dependents()
        gdc_wait()
    head = tl.program_id(1)
    row = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + head
    split, column = tl.arange(0, SPLIT_TILE), tl.arange(0, VALUE_TILE)
    part, used = row * splits + split, split < splits
    top, total = tl.load(tops + part, used, float("-inf")), tl.load(totals + part, used, 0.0)
    in_bounds = used[:, None] & (column[None, :] < VALUE_DIM)
    weighted = tl.load(sums + part[:, None] * VALUE_DIM + column[None, :], in_bounds, 0.0)
    highest = tl.max(top, 0)
    decay = tl.exp(top - highest)
    denominator = tl.sum(total * decay, 0)
    if sinks is not None:
        denominator += tl.exp(tl.load(sinks + head).to(tl.float32) - highest)
    result = tl.sum(weighted * decay[:, None], 0) / denominator
    tl.store(out + row * VALUE_DIM + column, result.to(out.dtype.element_ty), column < VALUE_DIM)
