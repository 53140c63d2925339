"""The expected values come from a loop over sequences and heads in fp64."""

from functools import partial
from itertools import accumulate

import pytest
import torch

from narrowcast.ops.attention import (
    AttentionInputs,
    AttentionParams,
    PackedPrompts,
    paged_attention,
    prefill_attention,
)
from narrowcast.ops.decode import Norm, Rope, Rotary
from support import relative_error

VARIANTS = {
    "plain": (AttentionParams(0.2), False),
    "sliding": (AttentionParams(0.2, window=70), False),
    "chunked": (AttentionParams(0.2, window=48, chunked=True), False),
    "soft cap": (AttentionParams(0.2, softcap=1.5), False),
    "sinks": (AttentionParams(0.2, window=5), True),
}
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 6e-3, torch.float16: 1e-3}


def last_token(query, keys, values, sinks, params):
    """`query` [heads, dim] belongs to the last of `keys` [tokens, KV heads, dim]."""
    count = len(keys)
    if params.window:
        count = (count - 1) % params.window + 1 if params.chunked else min(count, params.window)
    keys, values = (
        t[-count:].double().repeat_interleave(len(query) // t.shape[1], 1) for t in (keys, values)
    )
    scores = (keys * query.double()).sum(-1) * params.scale
    if params.softcap:
        scores = params.softcap * torch.tanh(scores / params.softcap)
    weights = scores.exp() / (scores.exp().sum(0) + (0 if sinks is None else sinks.double().exp()))
    return (weights[..., None] * values).sum(0)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    ("variant", "heads", "kv_heads", "key_dim", "value_dim", "latent"),
    [
        *((variant, 8, 2, 64, 64, False) for variant in VARIANTS),
        ("sliding", 20, 2, 128, 128, False),
        ("sinks", 3, 3, 88, 88, False),
        ("chunked", 4, 1, 256, 256, False),
        ("plain", 6, 6, 24, 8, False),
        ("sliding", 4, 2, 512, 512, False),
        ("plain", 20, 1, 512, 64, True),
    ],
)
def test_a_decode_step_appends_its_token_and_attends(
    variant, heads, kv_heads, key_dim, value_dim, latent, dtype, device
):
    (params, has_sinks), lengths = VARIANTS[variant], [0, 63, 64, 150]
    draw = partial(torch.randn, device=device, dtype=dtype)
    keys, values = (draw(4, 192, kv_heads, dim) for dim in (key_dim, value_dim))
    query, sinks = (
        draw(heads, 4, key_dim + latent * value_dim).transpose(0, 1) / 4,
        draw(heads) if has_sinks else None,
    )
    table = torch.randperm(12, device=device, dtype=torch.int32).view(4, 3)
    pools = [t.new_full((12, 64, *t.shape[2:]), torch.nan) for t in (keys, values)]

    def stored(more):
        for row, length in enumerate(lengths):
            at = torch.arange(length + more, device=device)
            for pool, given in zip(pools, (keys, values), strict=True):
                yield pool, (table[row, at // 64], at % 64), given[row, at]

    for pool, slots, given in stored(0):
        pool[slots] = given
    new, on_device = [t[range(4), lengths] for t in (keys, values)], torch.tensor(lengths, device=device)
    result = paged_attention(AttentionInputs(query, *new, sinks), *pools, table, on_device, params, latent)

    assert all(torch.equal(pool[slots], given) for pool, slots, given in stored(1))
    assert pools[0].isfinite().sum() == (sum(lengths) + 4) * kv_heads * key_dim
    keys, values = (torch.cat([keys, values], -1), keys) if latent else (keys, values)
    for row, length in enumerate(lengths):
        expected = last_token(query[row], keys[row, : length + 1], values[row, : length + 1], sinks, params)
        assert relative_error(result[row], expected) < TOLERANCE[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("splits", [1, 3, 8, 20, 64])
def test_any_number_of_splits_follows_scores_that_keep_rising(splits, monkeypatch):
    monkeypatch.setattr("narrowcast.ops.attention.splits.choose_splits", lambda *_: splits)
    draw = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    (keys, values), query, sinks, params = (
        draw(2, 3008, 2, 128),
        draw(1, 8, 128),
        draw(8),
        AttentionParams(0.09),
    )
    keys += torch.linspace(0, 4, 3008, device="cuda")[:, None, None] * query[:, ::4]
    expected = last_token(query[0], keys[:3001], values[:3001], sinks, params)
    inputs = AttentionInputs(query, keys[None, 3000].clone(), values[None, 3000].clone(), sinks)
    table, lengths = torch.arange(47, device="cuda")[None].int(), torch.tensor([3000], device="cuda")
    pages = (t.view(47, 64, 2, 128) for t in (keys, values))
    result = paged_attention(inputs, *pages, table, lengths, params)
    assert relative_error(result[0], expected) < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize(
    ("size", "norms", "turned", "width", "interleaved"),
    [
        (128, (1, 1), 128, 128, False),
        (96, (0, 1), 32, 16, False),
        (64, (0, 0), 32, 32, True),
        (64, (1, 0), 0, 0, False),
        (256, (1, 1), 64, 64, False),
        (40, (1, 1), 24, 12, True),
    ],
)
def test_a_decode_step_can_norm_and_turn_its_query_and_key(size, norms, turned, width, interleaved, device):
    draw = partial(torch.randn, device=device, dtype=torch.bfloat16)
    query, key, value = draw(3, 10, size).split([6, 2, 2], 1)
    rotary = Rotary(draw(3, width), draw(3, width), turned, interleaved) if turned else None
    rope = Rope(size, [Norm(draw(size), 0.1, 1.0) if has else None for has in norms], rotary)
    pools = draw(2, 1, 6, 64, 2, size).repeat(1, 2, 1, 1, 1, 1)  # keys and values, for each way
    table, lengths = torch.arange(6, device=device).view(3, 2).int(), torch.tensor([0, 5, 70], device=device)
    others = table, lengths, AttentionParams(0.02)
    given = paged_attention(AttentionInputs(query, key, value, rope=rope), *pools[:, 0], *others)
    expected = paged_attention(AttentionInputs(*rope(query, key), value), *pools[:, 1], *others)
    assert relative_error(given, expected) < TOLERANCE[torch.bfloat16]
    torch.testing.assert_close(pools[:, 0], pools[:, 1])


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("start", [0, 100])
@pytest.mark.parametrize(("variant", "value_dim"), [*((variant, 32) for variant in VARIANTS), ("plain", 16)])
def test_packed_prompts_see_only_their_own_past(variant, value_dim, start, dtype, device, monkeypatch):
    monkeypatch.setattr("narrowcast.ops.attention.prefill.MAX_SCORES", 9000)
    (params, has_sinks), counts = VARIANTS[variant], [9, 1, 75]
    draw = partial(torch.randn, device=device, dtype=dtype)
    lengths, sinks = [start + counts[0], *counts[1:]], draw(4) if has_sinks else None
    queries, keys, values = (
        [draw(n, *shape) for n in lengths] for shape in ((4, 32), (2, 32), (2, value_dim))
    )
    bounds, dropped = [0, *accumulate(counts)], max(params.first_visible(start), 0)
    prompts = PackedPrompts(bounds, torch.tensor(bounds, dtype=torch.int32, device=device), start)

    packed = torch.cat(queries)[start:], torch.cat(keys)[dropped:], torch.cat(values)[dropped:]
    expected = [
        last_token(q[end - 1], k[:end], v[:end], sinks, params)
        for q, k, v in zip(queries, keys, values, strict=True)
        for end in range(1, len(q) + 1)
    ]
    result = prefill_attention(*packed, prompts, sinks, params)
    assert relative_error(result, torch.stack(expected[start:])) < TOLERANCE[dtype]
