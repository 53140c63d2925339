import random
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from narrowcast import ops
from narrowcast.ops.attention.layout import HEAD_SIZES, KEYS, VALUES, Tile, row_offsets
from support import relative_error

FORMATS = {"fp8": 0.03, "int4": 0.095}  # the relative error on normal values is about 0.027 and 0.085


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def filled(device, format, lengths, head_size=64, heads=2, dtype=torch.bfloat16, spare=0):
    """A cache whose pages are shuffled, and whose unwritten bytes are NaNs."""
    pages = -(-(max(lengths) + spare + 1) // 64)
    table = torch.randperm(len(lengths) * pages + 1, device=device)[1:].view(len(lengths), pages)
    cache = ops.KVCache.paged(format, table.numel() + 1, heads, head_size, table)
    cache.pool.fill_(255), cache.recent.fill_(255)
    both = (
        torch.randn(2, len(lengths), max(lengths), heads, head_size, device=device).to(dtype).transpose(2, 3)
    )
    both[1] += 0.5
    for i, length in enumerate(lengths):
        ops.append_kv(cache[i : i + 1], *both[:, i : i + 1, :, :length], ints([0], device))
        both[:, i, :, length:] = 0
    return cache, *both, ints(lengths, device)


def attention(query, keys, values, seen, scale, sinks=None):
    group = query.shape[1] // keys.shape[1]
    keys, values = (t.double().repeat_interleave(group, 1) for t in (keys, values))
    weights = (torch.einsum("bhd,bhtd->bht", query.double(), keys) * scale).exp() * seen[:, None]
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None])
    return torch.einsum("bht,bhtd->bhd", weights / total.clamp(min=1e-300), values)


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_every_byte_of_a_tile_belongs_to_one_token(bits, head_size):
    tile = Tile(bits, head_size)
    offsets = torch.cat([row_offsets(tile, side, torch.device("cpu")) for side in (KEYS, VALUES)])
    assert offsets.flatten().sort().values.tolist() == list(range(tile.nbytes))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("head_size", HEAD_SIZES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_old_tokens_come_back_rounded_recent_ones_whole_and_the_rest_zero(device, format, head_size, dtype):
    cache, *given, lengths = filled(device, format, [150, 0, 20], head_size, dtype=dtype)
    for read, expected in zip(ops.dequantize_kv(cache, lengths, 150, dtype), given, strict=True):
        assert FORMATS[format] / 2 < relative_error(read[0, :, :118], expected[0, :, :118]) < FORMATS[format]
        assert relative_error(read[0, :, 118:], expected[0, :, 118:]) < 0.003
        assert relative_error(read[1:], expected[1:]) < 0.003 and not read[1:, :, 20:].any()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_any_range_of_tokens_is_that_part_of_the_whole(device, format, head_size):
    cache, *_, lengths = filled(device, format, [150, 0, 70], head_size)
    whole = torch.stack(ops.dequantize_kv(cache, lengths, dtype=torch.float32))
    for first, tokens in [(0, 1), (63, 2), (64, 64), (70, 122), (117, 3), (150, 1), (191, 1), (192, 0)]:
        part = ops.dequantize_kv(cache, lengths, tokens, torch.float32, first=first)
        torch.testing.assert_close(torch.stack(part), whole[..., first : first + tokens, :])


@pytest.mark.parametrize("format", FORMATS)
def test_appending_in_pieces_gives_the_same_cache(device, format):
    both = torch.randn(2, 2, 3, 140, 128, device=device).bfloat16()
    caches = [ops.KVCache.contiguous(format, 2, 3, 140, 128, device) for _ in range(2)]
    for cache, pieces in zip(caches, ([140], [1, 1, 15, 0, 33, 64, 1, 25]), strict=True):
        starts = torch.zeros(2, dtype=torch.int64, device=device)
        for piece in both.split(pieces, 3):
            ops.append_kv(cache, *piece, starts)
            starts += piece.shape[3]
    # The CPU's matmul may round a rotation differently for another number of rows.
    assert all(
        relative_error(*pair) < 0.002
        for pair in zip(*(ops.dequantize_kv(c, starts) for c in caches), strict=True)
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("seed", range(6))
def test_packed_sequences_are_stored_as_each_is_alone(device, format, seed):
    draw, head_size = random.Random(seed), HEAD_SIZES[seed % 3]
    counts = draw.sample([0, 1, 2, 15, 16, 17, 18, 33, 100], 6)
    starts, rows, window = (
        [draw.randrange(80) for _ in counts],
        draw.sample(range(7), 6),
        [None, 20][seed % 2],
    )
    bounds = [0, *accumulate(counts)]
    # Past seed 3 the heads start off the kernel's alignment.
    wide = torch.randn(2, 1, bounds[-1], 2, head_size + 8, device=device).bfloat16()
    both = wide.narrow(4, seed // 4, head_size).transpose(2, 3)
    packed, alone = (ops.KVCache.contiguous(format, 7, 2, 180, head_size, device) for _ in range(2))

    packing = {"cu_seqlens": ints(bounds, device), "rows": ints(rows, device).long(), "window": window}
    ops.append_kv(packed, *both, ints(starts, device), **packing)

    for row, start, piece in zip(rows, starts, both.split(counts, 3), strict=True):
        kept = piece[:, :, :, -(window or 100) :].contiguous()
        ops.append_kv(alone[row : row + 1], *kept, ints([start + piece.shape[3] - kept.shape[3]], device))
    assert torch.equal(packed.pool, alone.pool) and torch.equal(packed.recent, alone.recent)


@pytest.mark.parametrize(
    ("bounds", "rows"), [([0, 5, 3], [0, 1]), ([0, 0, 9], [0, 1]), ([-1, 2, 2], [0, 1]), ([0, 0, 4], [0, 2])]
)
def test_packed_sequences_outside_the_tokens_or_the_table_are_an_error(device, bounds, rows):
    cache, ones = ops.KVCache.contiguous("fp8", 2, 1, 64, 64, device), torch.ones(1, 1, 4, 64, device=device)
    with pytest.raises(ValueError, match="cu_seqlens must rise"):
        packing = {"cu_seqlens": ints(bounds, device), "rows": ints(rows, device)}
        ops.append_kv(cache, ones, ones, ints([0, 0], device), **packing)
        ops.check_errors()
    assert not cache.pool.any()


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_the_kernels_write_and_read_the_references_bytes(format, head_size):
    both, starts, lengths = (
        torch.randn(2, 2, 3, 128, head_size).bfloat16(),
        ints([0, 0], "cpu"),
        ints([128, 128], "cpu"),
    )
    on_cpu, on_gpu = (ops.KVCache.contiguous(format, 2, 3, 128, head_size, d) for d in ("cpu", "cuda"))
    ops.append_kv(on_cpu, *both, starts), ops.append_kv(on_gpu, *both.cuda(), starts.cuda())
    for name in ("pool", "recent"):  # int4's sums are in another order
        assert (getattr(on_gpu, name).cpu() != getattr(on_cpu, name)).float().mean() <= (
            0.005 if format == "int4" else 0
        )
    copied = replace(on_cpu, pool=on_gpu.pool.cpu(), recent=on_gpu.recent.cpu())
    given, expected = (
        ops.dequantize_kv(c, lengths.to(c.device), dtype=torch.float32) for c in (on_gpu, copied)
    )
    torch.testing.assert_close(given, expected, check_device=False)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("lengths", "whole"), [([100, 64], [32, 0]), ([50, 65], [0, 1]), ([90, 70], [22, 6])]
)
def test_a_sequence_may_borrow_pages_or_be_shortened(device, format, lengths, whole):
    both, query = (
        torch.randn(2, 2, 1, 100, 64, device=device).bfloat16(),
        torch.randn(2, 4, 64, device=device),
    )
    both[:, 1, :, :64] = both[:, 0, :, :64]
    cache = ops.KVCache.paged(format, 3, 1, 64, ints([[0, 1], [0, 2]], device))
    ops.append_kv(cache[:1], *both[:, :1], ints([0], device))
    ops.append_kv(cache[1:], *both[:, 1:, :, 64 : lengths[1]], ints([64], device))

    stored = torch.stack(ops.dequantize_kv(cache, ints(lengths, device), 100, torch.float32))
    errors = ((stored - both).square().sum((0, 2, 4)) / both.float().square().sum((0, 2, 4))).sqrt()
    for of_tokens, length, count in zip(errors, lengths, whole, strict=True):
        assert (of_tokens[:length] < 1.5 * FORMATS[format]).all() and (of_tokens < 0.005).sum() == count
    later = ops.dequantize_kv(cache, ints(lengths, device), 57, torch.float32, first=43)
    torch.testing.assert_close(torch.stack(later), stored[:, :, :, 43:])
    expected = attention(
        query, *stored, torch.arange(100, device=device) < ints(lengths, device)[:, None], 1 / 8
    )
    assert relative_error(ops.decode_attention(query, cache, ints(lengths, device)), expected) < 0.007


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("appended", [0, 3])
def test_a_sequence_that_moves_to_another_row_reads_none_of_that_rows_tokens(device, format, appended):
    cache, keys, values, lengths = filled(device, format, [100, 90], spare=3)
    cache.block_table.copy_(cache.block_table.flip(0))
    new = torch.randn(2, 1, 2, appended, 64, device=device).bfloat16()
    ops.append_kv(cache[:1], *new, lengths[1:])

    both, length = torch.cat([torch.stack([keys, values])[:, 1:, :, :90], new], 3), lengths[1:] + appended
    stored = torch.stack(ops.dequantize_kv(cache[:1], length, 90 + appended, torch.float32))
    errors = ((stored - both).square().sum((0, 1, 2, 4)) / both.float().square().sum((0, 1, 2, 4))).sqrt()
    assert (errors < 1.5 * FORMATS[format]).all() and (errors < 0.005).sum() == appended
    query = torch.randn(1, 4, 64, device=device)
    expected = attention(query, *stored, torch.ones(1, 90 + appended, device=device), 1 / 8)
    assert relative_error(ops.decode_attention(query, cache[:1], length), expected) < 0.007


def test_int4_keeps_the_small_channels_of_a_key_with_an_outlier(device):
    keys = torch.randn(1, 1, 96, 64, device=device)
    keys[..., 5] += 60
    cache = ops.KVCache.contiguous("int4", 1, 1, 96, 64, device)
    ops.append_kv(cache, keys, keys, ints([0], device))
    error = ops.dequantize_kv(cache, ints([96], device), 64, torch.float32)[0] - keys[:, :, :64]
    assert error.std() < 0.6 * (60 / 15) / 12**0.5  # of even steps over the whole range


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("size", [0, 1e-8, 6e4])
def test_values_of_any_size_are_attended_to(device, format, size):
    keys, values = torch.randn(2, 1, 1, 100, 64, device=device).bfloat16()
    cache, lengths = ops.KVCache.contiguous(format, 1, 1, 100, 64, device), ints([100], device)
    ops.append_kv(cache, keys * size, values * size, ints([0], device))
    query = torch.randn(1, 2, 64, device=device).bfloat16() / (size or 1)
    expected = attention(query, keys * size, values * size, keys.new_ones(1, 100), 1 / 8)
    assert relative_error(ops.decode_attention(query, cache, lengths), expected) < 2 * FORMATS[format]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("seed", range(24))
def test_attention_equals_plain_attention_to_the_dequantized_cache(device, format, seed):
    draw = random.Random(seed)
    head_size, group, heads = HEAD_SIZES[seed % 3], draw.choice([1, 2, 4, 7, 8, 11, 16]), draw.randint(1, 3)
    lengths = [
        draw.choice([draw.randrange(40), draw.randrange(200), draw.randrange(900)]) for _ in range(2)
    ] + [33]
    dtype = draw.choice([torch.bfloat16, torch.float16, torch.float32])
    cache, *_, lengths = filled(device, format, lengths, head_size, heads, dtype)
    query = torch.randn(3, heads * group, head_size, device=device).to(dtype)
    ages = lengths[:, None] - torch.arange(cache.capacity, device=device)
    options, seen = {"scale": draw.choice([1, 2]) * head_size**-0.5}, ages > 0
    if draw.random() < 0.5:
        options["window"] = draw.choice([1, 20, 32, 33, 100, 300])
        seen &= ages <= options["window"]
    if draw.random() < 0.5:
        options["visible"] = torch.rand(int(lengths.max()) - 2, 3, device=device).T < 0.7
        seen &= torch.nn.functional.pad(options["visible"], (0, cache.capacity - options["visible"].shape[1]))
    if draw.random() < 0.5:
        options["sinks"] = 3 * torch.randn(heads * group, device=device).to(dtype)

    y = ops.decode_attention(query, cache, lengths, **options)

    stored = ops.dequantize_kv(cache, lengths, dtype=torch.float32)
    expected = attention(query, *stored, seen, options["scale"], options.get("sinks"))
    assert y.dtype == dtype and torch.equal(y, ops.decode_attention(query, cache, lengths, **options))
    # The kernel rounds the query and the weights to bf16.
    assert ((y - expected).norm(dim=-1) <= 0.02 * expected.norm(dim=-1)).all() and relative_error(
        y, expected
    ) < 0.007


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("splits", [1, 3, 8, 20, 64])
def test_any_number_of_splits_follows_scores_that_keep_rising(monkeypatch, format, splits):
    monkeypatch.setattr("narrowcast.ops.attention.splits.choose_splits", lambda *_: splits)
    keys, values = torch.randn(2, 1, 2, 3000, 128, device="cuda").bfloat16()
    query = torch.randn(1, 8, 128, device="cuda").bfloat16()
    keys += torch.linspace(0, 4, 3000, device="cuda")[:, None] * query[:, ::4, None]
    cache, lengths = ops.KVCache.contiguous(format, 1, 2, 3000, 128, "cuda"), ints([3000], "cuda")
    ops.append_kv(cache, keys, values, 0 * lengths)
    stored = ops.dequantize_kv(cache, lengths, 3000, torch.float32)
    expected = attention(query, *stored, keys.new_ones(1, 3000), 128**-0.5)
    assert relative_error(ops.decode_attention(query, cache, lengths), expected) < 0.01


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("position", [3, 95])
def test_a_nan_shows_unless_its_token_is_hidden(device, format, position):
    both, query = torch.randn(2, 1, 1, 100, 64, device=device), torch.randn(1, 1, 64, device=device)
    both[:, :, :, position, 7] = torch.nan
    cache, lengths = ops.KVCache.contiguous(format, 1, 1, 100, 64, device), ints([100], device)
    ops.append_kv(cache, *both, 0 * lengths)
    assert ops.decode_attention(query, cache, lengths).isnan().all()
    visible = torch.arange(100, device=device)[None] != position
    assert ops.decode_attention(query, cache, lengths, visible=visible).isfinite().all()


def decode_step(cache, both, query, lengths):
    ops.append_kv(cache, both[0], both[1], lengths)
    return ops.decode_attention(query, cache, lengths + 1)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_a_step_replays_in_a_graph_at_other_lengths(format):
    cache, *_, lengths = filled("cuda", format, [60, 200], spare=10)
    clone = replace(cache, pool=cache.pool.clone(), recent=cache.recent.clone())
    both, query = torch.randn(2, 2, 2, 1, 64, device="cuda"), torch.randn(2, 4, 64, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = decode_step(cache, both, query, lengths)
    for _ in range(8):
        both.normal_(), graph.replay()
        assert torch.equal(y, decode_step(clone, both, query, lengths))
        lengths += 1


def test_a_step_compiles_whole(device):
    cache, *_, lengths = filled(device, "int4", [60, 100], spare=1)
    clone = replace(cache, pool=cache.pool.clone(), recent=cache.recent.clone())
    both, query = torch.randn(2, 2, 2, 1, 64, device=device), torch.randn(2, 4, 64, device=device)
    y = torch.compile(decode_step, backend="aot_eager", fullgraph=True)(cache, both, query, lengths)
    assert torch.equal(y, decode_step(clone, both, query, lengths)) and torch.equal(cache.pool, clone.pool)


@pytest.mark.parametrize(("format", "share"), [("fp8", 0.53), ("int4", 0.30)])
def test_a_long_cache_takes_its_share_of_bf16s_bytes(format, share):
    assert ops.KVCache.contiguous(format, 32, 8, 8192, 128, "meta").nbytes <= share * 32 * 8 * 8192 * 128 * 4


@pytest.mark.parametrize(
    ("length", "page", "error", "message"),
    [
        (129, 1, ValueError, "cache is full"),
        (2**40, 1, ValueError, "cache is full"),
        (-1, 1, ValueError, "negative"),
        (127, 2, IndexError, "outside the pool"),
        (127, -1, IndexError, "outside the pool"),
    ],
)
@pytest.mark.parametrize("op", ["append", "dequantize", "attend"])
def test_a_full_cache_or_a_bad_page_is_an_error_and_writes_nothing(device, length, page, error, message, op):
    memory = ops.KVCache.contiguous("int4", 1, 1, 4 * 64, 64, device)
    cache = replace(memory, pool=memory.pool[1:3], block_table=ints([[0, page]], device))
    ones, lengths = torch.ones(1, 1, 1, 64, device=device), torch.tensor([length], device=device)
    with pytest.raises(error, match=message):
        if op == "append":
            ops.append_kv(cache, ones, ones, lengths.masked_fill(lengths == 129, 128))
        else:
            ops.dequantize_kv(cache, lengths) if op == "dequantize" else ops.decode_attention(
                ones[0], cache, lengths
            )
        ops.check_errors()
    assert not memory.pool.any() and not memory.recent.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c, n: ops.KVCache.contiguous("int8", 1, 1, 1, 64, "cpu"), "did you mean 'int4'"),
        (lambda c, n: ops.KVCache.contiguous("fp8", 1, 1, 1, 80, "cpu"), "64, 128 or 256"),
        (lambda c, n: ops.KVCache.contiguous("fp8", 1, 1, 0, 64, "cpu"), "tokens is 0"),
        (
            lambda c, n: ops.append_kv(c, torch.ones(1, 2, 3, 64), torch.ones(1, 2, 4, 64), n),
            "values has shape",
        ),
        (
            lambda c, n: ops.append_kv(c, n, n, n, cu_seqlens=n),
            r"cu_seqlens has shape .1., but must be .2 bounds.",
        ),
        (lambda c, n: ops.append_kv(c, n, n, n, rows=n), "give cu_seqlens too"),
        (lambda c, n: ops.dequantize_kv(c, n.repeat(2)), "1 sequences"),
        (lambda c, n: ops.dequantize_kv(c, n, 65), "room for 0 to 64"),
        (lambda c, n: ops.dequantize_kv(replace(c, head_size=128), n), "do not fit together"),
        (lambda c, n: ops.decode_attention(torch.ones(1, 3, 64), c, n), "a multiple of 2"),
        (lambda c, n: ops.decode_attention(torch.ones(1, 2, 64), c, n, window=0), "at least 1"),
        (lambda c, n: ops.decode_attention(torch.ones(1, 2, 64).requires_grad_(), c, n), "no gradient"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(ops.KVCache.contiguous("fp8", 1, 2, 64, 64, "cpu"), ints([0], "cpu"))
