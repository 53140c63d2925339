import ml_dtypes
import numpy as np
import pytest
import torch

from narrowcast import compat, ops

LENGTHS = [70, 0, 128]


def random_cache(bits, groups=1, head_size=128, shape=(3, 128, 2)):
    """Its bytes, and the values that they stand for."""
    draw = np.random.default_rng(int(torch.randint(1000, ())))
    numbers = draw.uniform(-1, 1, (*shape, groups, 2)).astype(np.float16)
    if bits == 8:
        steps = draw.normal(0, 50, (*shape, head_size)).astype(ml_dtypes.float8_e4m3fn)
        codes = steps.view(np.uint8)
    else:
        steps = draw.integers(16, size=(*shape, head_size), dtype=np.uint8)
        codes = steps[..., ::2] + 16 * steps[..., 1::2]
    scales, shifts = (np.repeat(numbers[..., i].astype(np.float64), head_size // groups, -1) for i in (0, 1))
    rows = np.concatenate([numbers.view(np.uint8).reshape(*shape, -1), codes], -1)
    return torch.from_numpy(rows), torch.from_numpy(steps.astype(np.float64) * scales + shifts)


def both_sides(device, *arguments, **options):
    rows, values = zip(*(random_cache(*arguments, **options) for _ in range(2)), strict=True)
    return (
        [r.to(device) for r in rows],
        torch.stack(values).to(device),
        torch.tensor(LENGTHS, device=device).int(),
    )


def assert_rounded(given, expected):
    torch.testing.assert_close(given.double(), expected, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize(("bits", "groups"), [(8, 1), (4, 1), (4, 2), (4, 8)])
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_a_cache_is_dequantized_up_to_each_length(device, bits, groups, head_size):
    rows, values, lengths = both_sides(device, bits, groups, head_size)
    given = (
        compat.dequantize_fp8_cache(*rows, lengths)
        if bits == 8
        else compat.dequantize_int4_cache(*rows, lengths, groups)
    )
    assert_rounded(
        torch.stack(given), values * (torch.arange(128, device=device) < lengths[:, None])[..., None, None]
    )


@pytest.mark.parametrize("apart", [False, True])
def test_a_paged_cache_is_dequantized_in_place(device, apart):
    rows, values, lengths = both_sides(device, 8, shape=(1, 5 * 64, 2))
    table = torch.tensor([[3, 1], [-1, 99], [0, 4]], dtype=torch.int32, device=device)
    qparams = [r[..., :4].contiguous().view(torch.int32) if apart else None for r in rows]
    given = compat.dequantize_fp8_cache(*(r[..., 4 * apart :] for r in rows), lengths, *qparams, table)
    values[:, :, 64 + 6 : 128] = 0
    used = [page * 64 + i for page in (0, 1, 3, 4) for i in range(64)]
    assert_rounded(torch.stack(given)[:, :, used], values[:, :, used])


def test_a_shorter_sequence_does_not_zero_a_page_that_it_shares(device):
    rows, values, _ = both_sides(device, 8, shape=(1, 64, 2))
    lengths, table = (
        torch.tensor([10, 64, 10], device=device),
        torch.zeros(3, 1, dtype=torch.int32, device=device),
    )
    assert_rounded(torch.stack(compat.dequantize_fp8_cache(*rows, lengths, block_tables=table)), values)


@pytest.mark.parametrize(("length", "page", "message"), [(129, 0, "is full"), (128, 2, "outside the pool")])
def test_a_length_or_a_page_outside_the_cache_is_an_error(device, length, page, message):
    rows, *_ = both_sides(device, 8, shape=(1, 128, 2))
    lengths, table = torch.tensor([length], device=device), torch.tensor([[1, page]], device=device)
    with pytest.raises((ValueError, IndexError), match=message):
        compat.dequantize_fp8_cache(*rows, lengths, block_tables=table)
        ops.check_errors()


def test_rows_that_cannot_hold_the_groups_are_refused():
    rows, _, lengths = both_sides("cpu", 4)
    with pytest.raises(ValueError, match="check num_groups"):
        compat.dequantize_int4_cache(*rows, lengths, num_groups=4)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("bits", "groups", "paged"), [(8, 1, False), (8, 1, True), (4, 1, False), (4, 4, False)]
)
def test_the_results_are_fbgemms(bits, groups, paged):
    pytest.importorskip("fbgemm_gpu.experimental.gen_ai")
    rows, _, lengths = both_sides("cuda", bits, groups, shape=(1, 256, 2) if paged else (3, 128, 2))
    name, options = (
        ("dequantize_fp8_cache", {}) if bits == 8 else ("dequantize_int4_cache", {"num_groups": groups})
    )
    if paged:
        options["block_tables"] = torch.tensor([[3, 1], [0, 0], [0, 2]], dtype=torch.int32, device="cuda")
    given, expected = (
        torch.stack(getattr(m, name)(*rows, lengths, **options)) for m in (compat, torch.ops.fbgemm)
    )
    # FBGEMM rounds to fp16 on the way, which can move a value to the next bf16.
    torch.testing.assert_close(given, expected, rtol=2**-7, atol=1e-6)
