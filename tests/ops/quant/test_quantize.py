import math
import random

import ml_dtypes
import numpy as np
import pytest
import torch

from narrowcast import ops
from narrowcast.ops.quant.api import quantize_with_searched_scales
from support import (
    BITS,
    FORMATS,
    code_values,
    expected_codes,
    relative_error,
    scales_and_zeros,
    unpacked_codes,
)

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
GROUP_SIZES = ["row", "tensor", (128, 128), 1, 7, 16, 32, 48, 128, 512, 1024, 1040]
SHAPES = [(1, 1), (3, 5), (2, 130, 136), (2, 2, 3, 576), (3, 2056), (2, 1031), (1, 20000), (5, 96), (2, 4160)]
every_format = pytest.mark.parametrize("format", BITS)
every_float = pytest.mark.parametrize("format", FORMATS)


def largest_in_group(x, group_size):
    """Of each value, by slicing out one group at a time."""
    matrices = x.reshape(-1, *np.atleast_2d(x).shape[-2:])
    if group_size == "tensor":
        return np.full_like(x, x.max())
    rows, columns = (
        (1, x.shape[-1])
        if group_size == "row"
        else (1, group_size)
        if isinstance(group_size, int)
        else group_size
    )
    largest = np.empty_like(matrices)
    for row in range(0, matrices.shape[1], rows):
        for column in range(0, matrices.shape[2], columns):
            group = np.s_[:, row : row + rows, column : column + columns]
            largest[group] = matrices[group].max(axis=(1, 2), keepdims=True)
    return largest.reshape(x.shape)


def up_to_bf16(scales):
    fraction, exponent = np.frexp(scales)
    return np.ldexp(np.ceil(fraction * 256) / 256, exponent)  # bf16 has 8 significant bits


def float_scale(x, format, group_size):
    """Of each value."""
    bits, largest, _ = FORMATS[format]
    scales = largest_in_group(np.abs(x), group_size) / np.float32(largest)
    length = {"row": math.inf, "tensor": math.inf, (128, 128): 128}.get(group_size, group_size)
    return up_to_bf16(scales) if bits in (4, 6) and x.shape[-1] > length else scales


def int4_scale_and_zero(x, group_size):
    """Of each value."""
    below, above = (largest_in_group(np.maximum(side, 0), group_size) for side in (-x, x))
    scales = up_to_bf16(np.maximum(above / np.float32(15) + below / np.float32(15), 2.0**-126))
    return scales, np.rint(below / scales).clip(0, 15)


@every_float
@pytest.mark.parametrize("group_size", [128, "row", "tensor"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_codes_equal_ml_dtypes_for_every_16_bit_value_in_range(device, format, group_size, dtype):
    largest = FORMATS[format][1]
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values[values.float().abs() <= largest]
    values = torch.cat([values, values.new_zeros(-len(values) % 127)]).view(-1, 127)
    x = torch.cat([values, torch.full((len(values), 1), largest, dtype=dtype)], dim=1).view(
        1, -1
    )  # every scale is 1

    q = ops.quantize(x.to(device), format, group_size)

    assert (q.scales == 1).all()
    codes = expected_codes(x.float().numpy(), format)
    np.testing.assert_array_equal(unpacked_codes(q), codes)
    np.testing.assert_array_equal(ops.dequantize(q, torch.float32).cpu().numpy(), code_values(codes, format))


@every_float
@pytest.mark.parametrize("group_size", GROUP_SIZES, ids=str)
def test_any_shape_rounds_to_the_nearest_code_of_its_groups_scale(device, format, group_size):
    chance = random.Random(f"{format}{group_size}")
    for shape in [*SHAPES, (chance.randint(1, 9), chance.randint(1, 700))]:
        dtype, out_dtype = chance.choice(DTYPES), chance.choice(DTYPES)
        x = ((torch.randn(shape) + 0.001) * torch.rand(shape).mul(4).exp()).to(dtype)
        q = ops.quantize(x.to(device), format, group_size)

        scales = float_scale(x.float().numpy(), format, group_size)
        codes = expected_codes(x.float().numpy() / scales, format)
        np.testing.assert_array_equal(unpacked_codes(q), codes, err_msg=f"{shape} {dtype}")
        expected = torch.from_numpy(code_values(codes, format) * scales).to(out_dtype)
        assert torch.equal(ops.dequantize(q, out_dtype).cpu(), expected)
        assert q.codes.shape == (*shape[:-1], math.ceil(shape[-1] * BITS[format] / 8))


@every_float
@pytest.mark.parametrize("length", [7, 32, 48, 1024, 128])
@pytest.mark.parametrize(
    ("in_row", "narrow_dtype"),
    [(1, torch.float32), (2, torch.bfloat16), (3, torch.float32), (6, torch.bfloat16)],
)
def test_fp6_and_fp4_round_a_rows_several_scales_up_to_bf16(device, format, length, in_row, narrow_dtype):
    group_size, rows = ((128, 128), 128) if length == 128 else (length, 1)
    x = torch.randn(2, 130, in_row * length)
    q = ops.quantize(x.to(device), format, group_size)

    scales = float_scale(x.numpy(), format, group_size)
    assert q.scales.dtype == (narrow_dtype if BITS[format] < 8 else torch.float32)
    np.testing.assert_array_equal(q.scales.float().cpu(), scales[:, ::rows, ::length])
    codes = expected_codes(x.numpy() / scales, format)
    np.testing.assert_array_equal(unpacked_codes(q), codes)
    selected = ops.selective_dequantize(q, [1, 0], torch.float32).cpu()
    np.testing.assert_array_equal(selected, (code_values(codes, format) * scales)[::-1])


@pytest.mark.parametrize("format", ["fp6_e3m2", "fp6_e2m3", "fp4_e2m1"])
@pytest.mark.parametrize(("group_size", "columns"), [(32, 64), (32, 96), (7, 14), (1024, 2048)])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_a_rounded_scale_keeps_the_top_of_each_type_finite(
    device, format, group_size, columns, dtype, rounding
):
    amaxes = torch.linspace(0.95, 1, 200, dtype=torch.float64)[:, None] * torch.finfo(dtype).max
    x = (amaxes * torch.tensor([1, -1]).repeat(columns // 2)).to(dtype)
    q, on_cpu = (ops.quantize(x.to(where), format, group_size, rounding, seed=1) for where in (device, "cpu"))

    y = ops.dequantize(q, dtype).cpu()
    assert y.isfinite().all()
    if rounding == "nearest":
        assert (y.double() / x - 1).abs().max() <= 2**-6
    assert torch.equal(q.codes.cpu(), on_cpu.codes) and torch.equal(q.scales.cpu(), on_cpu.scales)


@pytest.mark.parametrize("group_size", GROUP_SIZES, ids=str)
def test_int4_spreads_its_codes_over_each_groups_range(device, group_size):
    chance = random.Random(str(group_size))
    for shape in SHAPES:
        dtype, out_dtype = chance.choice(DTYPES), chance.choice(DTYPES)
        x = (torch.randn(shape) + 3 * torch.randn(*shape[:-1], 1)).to(dtype)  # some rows have only one sign
        q = ops.quantize(x.to(device), "int4", group_size)

        scales, zeros = int4_scale_and_zero(x.float().numpy(), group_size)
        codes = (np.rint(x.float().numpy() / scales) + zeros).clip(0, 15)
        np.testing.assert_array_equal(unpacked_codes(q), codes, err_msg=f"{shape} {dtype}")
        expected = torch.from_numpy((codes - zeros) * scales).to(out_dtype)
        assert torch.equal(ops.dequantize(q, out_dtype).cpu(), expected)


def test_int4_keeps_its_zero_point_in_the_low_bits_of_its_scale(device):
    x = torch.tensor(
        [[-3, 12, 0.5, 1.5], [0, 0, 0, 0], [-30, -1, -3, -5], [15.01, 1, 2, 3], [1, 2, 3, math.inf]]
    )
    q = ops.quantize(x.to(device), "int4")
    assert q.scales.view(torch.int32)[:4, 0].tolist() == [0x3F800003, 0x00800000, 0x4000000F, 0x3F810000]
    assert unpacked_codes(q).tolist() == [[0, 15, 3, 5], [0] * 4, [0, 15, 13, 13], [15, 1, 2, 3], [0] * 4]
    scales, zeros = scales_and_zeros(q)
    assert np.isnan(scales[4]) and zeros[4] == 0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_int4_stays_finite_however_a_range_meets_the_top_of_its_type(device, dtype, rounding):
    ends = torch.cartesian_prod(*[torch.linspace(-1, 1, 201, dtype=torch.float64)] * 2)
    x = (ends.repeat(1, 8) * torch.finfo(dtype).max).to(dtype)
    q = ops.quantize(x.to(device), "int4", rounding=rounding, seed=1)
    assert ops.dequantize(q, dtype).isfinite().all()
    assert torch.equal(q.scales.cpu(), ops.quantize(x, "int4").scales)


@pytest.mark.parametrize(
    ("format", "columns", "column", "stored"),
    [
        ("fp4", 32, 9, {2: 0x70}),
        ("fp4", 64, 32 + 23, {16 + 15: 0x07}),
        ("fp4", 48, 9, {4: 0x70}),  # no whole number of blocks
        ("int4", 32, 26, {5: 0xF0}),
        ("fp6", 64, 9, {2: 0xC0, 3: 0x07}),
        ("fp6", 64, 32 + 19, {16 + 7: 0xF0, 32 + 7: 0x01}),
        ("fp6", 128, 64 + 31, {48 + 32 + 14: 0x7C}),
        ("fp6", 96, 9, {6: 0xC0, 7: 0x07}),
    ],
)
def test_a_lone_largest_code_lies_where_the_layout_says(device, format, columns, column, stored):
    q = ops.quantize(torch.eye(columns, device=device)[column], format)
    assert {place: byte for place, byte in enumerate(q.codes.tolist()) if byte} == stored


@pytest.mark.parametrize(
    ("format", "nbytes"),
    [
        ("fp8", 1024 + 4),
        ("fp6", 768 + 4),
        ("fp6_e2m3", 768 + 16 * 2),
        ("FP4", 512 + 32 * 2),
        ("fp12", 1536 + 4),
        ("int4", 512 + 8 * 4),
    ],
)
def test_a_vector_takes_its_bits_and_its_default_scales(device, format, nbytes):
    assert ops.quantize(torch.randn(1024, device=device), format).nbytes == nbytes


@every_format
@pytest.mark.parametrize("group_size", [32, "row", 40])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_extreme_rows_stay_finite_and_zero_stays_zero(device, format, group_size, dtype):
    pattern = torch.linspace(-1, 1, 640, dtype=torch.float64).index_fill(0, torch.arange(1, 640, 5), 0)
    amaxes = torch.tensor([0, 1e-30, torch.finfo(dtype).max, 1e-36, 1e-39], dtype=torch.float64)
    x = (amaxes[:, None] * pattern).to(dtype)

    q = ops.quantize(x.to(device), format, group_size)
    y = ops.dequantize(q, dtype).cpu()

    assert q.scales.isfinite().all() and y.isfinite().all()
    assert (y[x == 0] == 0).all()
    assert relative_error(y[1], x[1]) < 0.13 and relative_error(y[2], x[2]) < 0.13
    assert torch.equal(q.codes.cpu(), ops.quantize(x, format, group_size).codes)


@every_format
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_a_nan_or_an_infinity_poisons_its_group_and_no_other(device, format, bad, rounding):
    x = torch.randn(130, 1024)
    x[129, 133] = bad
    groups = {
        32: np.s_[129, 128:160],
        7: np.s_[129, 133:140],
        "row": np.s_[129],
        (128, 128): np.s_[128:, 128:256],
        "tensor": np.s_[:],
    }
    for group_size, group in groups.items():
        q = ops.quantize(x.to(device), format, group_size, rounding, seed=1)
        poisoned = torch.zeros_like(x, dtype=torch.bool)
        poisoned[group] = True
        assert q.scales.isnan().sum() == 1
        assert torch.equal(ops.dequantize(q).isnan().cpu(), poisoned)
        assert torch.equal(q.codes.cpu(), ops.quantize(x, format, group_size, rounding, seed=1).codes)


@every_float
def test_stochastic_rounding_is_unbiased_and_picks_a_neighbour(device, format):
    bits, largest, _ = FORMATS[format]
    grid = torch.from_numpy(
        code_values(np.arange(expected_codes(np.float32([largest]), format)[0] + 1), format)
    )
    below = torch.tensor([0, 1, 2 ** (bits - 2), len(grid) - 2])
    low, high = grid[below], grid[below + 1]
    values = torch.lerp(low, high, 0.25)
    x = torch.cat([values, -values, torch.tensor([largest])]).repeat(10000, 1)

    y = ops.dequantize(ops.quantize(x.to(device), format, rounding="stochastic", seed=5), torch.float32).cpu()

    magnitudes = torch.cat([y[:, :4], -y[:, 4:8]])
    assert ((magnitudes == low) | (magnitudes == high)).all() and (y[:, 8] == largest).all()
    assert ((magnitudes == high).float().mean(0) - 0.25).abs().max() < 0.015  # five standard deviations


def test_stochastic_rounding_to_int4_is_unbiased_on_both_sides_of_zero(device):
    x = torch.tensor([-5, -4.75, -0.25, 0, 0.25, 9.5, 10]).repeat(30000, 1)
    y = ops.dequantize(ops.quantize(x.to(device), "int4", rounding="stochastic", seed=5), torch.float32).cpu()
    assert ((y == x.floor()) | (y == x.ceil())).all()
    assert (y - x).mean(0).abs().max() < 0.015  # five standard deviations


@every_format
@pytest.mark.parametrize("group_size", [128, "row", 7])
def test_a_seed_gives_the_same_codes_on_every_device(device, format, group_size):
    x = torch.randn(300, 1000)
    codes = [
        ops.quantize(x.to(device), format, group_size, "stochastic", seed).codes.cpu()
        for seed in (-1, 0, None, None)
    ]
    assert torch.equal(codes[0], ops.quantize(x, format, group_size, "stochastic", np.int64(-1)).codes)
    assert not torch.equal(codes[0], codes[1]) and not torch.equal(codes[2], codes[3])


@pytest.mark.parametrize("format", ["fp8", "fp6", "int4"])
@pytest.mark.parametrize("group_size", [32, "row", (128, 128)], ids=str)
def test_views_quantize_like_their_contiguous_copies(device, format, group_size):
    base = torch.randn(640, 640, device=device, dtype=torch.bfloat16)
    for view in (
        base.T,
        base[::2, 64:],
        base.view(-1)[1 : 1 + 64 * 640].view(64, 640),
        base[:1].expand(3, 640),
    ):
        given, expected = (
            ops.quantize(x, format, group_size)
            for x in (view, view.clone(memory_format=torch.contiguous_format))
        )
        assert torch.equal(given.codes, expected.codes) and torch.equal(given.scales, expected.scales)


SEARCH_OCTAVES = {"fp6_e2m3": (-1 / 32, 1 / 64), "fp4_e2m1": (-1 / 4, 1 / 32), "int4": (-3 / 8, 1 / 64)}
SEARCHES = [(format, "row") for format in BITS]
SEARCHES += [(format, size) for format in BITS if BITS[format] < 8 for size in (7, 32, 128)]


@pytest.mark.parametrize(("format", "group_size"), SEARCHES)
@pytest.mark.parametrize("shape", [(3, 7, 1024), (9, 75), (2, 1)])
def test_the_search_finds_the_best_of_its_scales(device, format, group_size, shape):
    x = (torch.randn(shape) * torch.rand(shape).mul(3).exp()).bfloat16()
    values, columns = x.float().numpy(), shape[-1]
    starts = np.arange(0, columns, columns if group_size == "row" else group_size)
    group_of_column = np.searchsorted(starts, np.arange(columns), side="right") - 1
    q = quantize_with_searched_scales(x.to(device), format, group_size)

    if format == "int4":
        usual, zeros = int4_scale_and_zero(values, group_size)
        chosen, chosen_zeros = scales_and_zeros(q)
        np.testing.assert_array_equal(chosen_zeros, zeros[..., starts])
    else:
        largest = np.float32(FORMATS[format][1])
        usual, chosen = float_scale(values, format, group_size), q.scales.float().cpu().numpy()

    def codes(scales):
        scaled = values / scales[..., group_of_column]
        if format == "int4":
            return (np.rint(scaled) + zeros).clip(0, 15)
        return expected_codes(scaled.clip(-largest, largest), format)

    def squared_errors(scales):
        steps = codes(scales) - zeros if format == "int4" else code_values(codes(scales), format)
        rounded = steps * scales[..., group_of_column].astype(np.float64)
        return np.add.reduceat(np.square(rounded - values), starts, axis=-1)

    first, step = SEARCH_OCTAVES.get(format, (0, 1 / 32))
    candidates = np.stack([usual[..., starts] * np.float32(2 ** (first + i * step)) for i in range(32)])
    if len(starts) > 1 or format == "int4":
        candidates = candidates.astype(ml_dtypes.bfloat16).astype(np.float32)
        assert (candidates == chosen).any(0).all()
    least = np.min([squared_errors(scales) for scales in candidates], axis=0)
    np.testing.assert_allclose(squared_errors(chosen), least, rtol=1e-3, atol=1e-10)
    np.testing.assert_array_equal(unpacked_codes(q), codes(chosen))


@pytest.mark.parametrize(("format", "group_size"), SEARCHES)
def test_the_search_leaves_zeros_huge_values_and_nans_their_usual_scales(device, format, group_size):
    x = torch.randn(5, 256).clamp(-2, 2) * torch.tensor([0, 1e38, math.nan, math.inf, 1e-39])[:, None]
    q = quantize_with_searched_scales(x.to(device), format, group_size)
    usual = ops.quantize(x, format, group_size)
    torch.testing.assert_close(q.scales[:4].cpu(), usual.scales[:4], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(q.codes[:4].cpu(), usual.codes[:4]) and (q.scales[4] >= 2.0**-126).all()


@pytest.mark.parametrize("group_size", ["tensor", (128, 128)], ids=str)
def test_the_search_refuses_groups_that_span_rows(group_size):
    with pytest.raises(ValueError, match='"row" or a number'):
        quantize_with_searched_scales(torch.ones(4, 4), "fp4", group_size)


def test_the_search_keeps_extreme_rows_finite(device):
    amaxes = torch.tensor([0, 1e-30, torch.finfo(torch.bfloat16).max]).repeat_interleave(50)[:, None]
    x = (amaxes * torch.rand(150, 64).index_fill(1, torch.tensor(0), 1)).to(device, torch.bfloat16)
    y = ops.dequantize(quantize_with_searched_scales(x, "fp8"))
    assert ((y.double() - x).abs() <= 0.07 * amaxes.to(device)).all()


@pytest.mark.parametrize("shape", [(0, 64), (4, 0), (0, 3, 5)])
@pytest.mark.parametrize("group_size", ["row", "tensor", 32, (128, 128)], ids=str)
def test_an_empty_tensor_keeps_its_shape(device, shape, group_size):
    assert ops.dequantize(ops.quantize(torch.empty(shape, device=device), "fp6", group_size)).shape == shape


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "fp8_e4m4"}, "did you mean 'fp8_e4m3'"),
        ({"group_size": 0}, "positive integer"),
        ({"group_size": True}, "positive integer"),
        ({"group_size": (64, 64)}, r"\[128, 128\]"),
        ({"rounding": "stochastc"}, "did you mean 'stochastic'"),
        ({"x": torch.ones(4, dtype=torch.int32)}, "torch.int32, but must be one of"),
        ({"x": torch.ones(4), "group_size": (128, 128)}, "2 or more axes"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.quantize(**{"x": torch.ones(4, 4), "format": "fp8"} | arguments)


@pytest.mark.parametrize("format", ["fp8", "fp6_e2m3", "fp4", "int4"])
def test_searched_scales_keep_the_largest_fp16_values_finite(device, format):
    x = torch.rand(512, 32, device=device).mul(2).sub(1).mul(65504).half()
    assert ops.dequantize(quantize_with_searched_scales(x, format), torch.float16).isfinite().all()
