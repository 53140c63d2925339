"""FP6, FP4 and int4 weights times FP8 activations."""

import math
from dataclasses import replace

import pytest
import torch

from narrowcast import ops
from narrowcast.ops.gemm.activations import GATES
from narrowcast.ops.gemm.inputs import InputLayout, QuantizedInput, dequantize_input, quantize_input
from narrowcast.ops.gemm.kernels import choose, convert_matmul
from narrowcast.ops.gemm.kernels.heuristics import Fp8Tiling
from narrowcast.ops.gemm.kernels.mixed_input import as_multiplied
from narrowcast.ops.gemm.plan import Operands, Problem
from narrowcast.ops.runtime import absent_gpu
from support import (
    STOCK_GATES,
    assert_matmul_close,
    exact,
    loop_of_matmuls,
    relative_error,
    rounded_to_e4m3,
    run_tiled,
)

FORMATS = ["fp6", "fp6_e2m3", "fp4", "int4"]
DEFAULT_SCHEMES = [("fp6", "row"), ("fp6_e2m3", 64), ("fp4", 32), ("int4", 128)]
every_format = pytest.mark.parametrize("format", FORMATS)


@pytest.fixture(params=["mixed_input", "convert_matmul"])
def options(request, hopper_or_cpu):
    """Those that force each kernel in turn."""
    if hopper_or_cpu == "cuda":
        return {"kernel": request.param}
    if request.param != "mixed_input":
        pytest.skip("both kernels have the same reference")
    return {"activations": "fp8"}


def weights(device, *shape):
    """Rows and runs of 32 differ in size, so that a scale taken from the wrong place shows."""
    sizes = torch.rand(*shape[:-1], shape[-1] // 32, device=device).add(0.1).repeat_interleave(32, -1)
    return torch.randn(shape, device=device) * sizes * torch.rand(*shape[:-1], 1, device=device).add(0.2)


def read_back(q, options):
    """What a GEMM multiplies by, to the rounding of its output."""
    identity = torch.eye(q.shape[1], device=q.device, dtype=torch.bfloat16)
    return ops.linear(identity, q, **options).T.double()


@every_format
@pytest.mark.parametrize("group_size", ["row", "tensor", 2048])
@pytest.mark.parametrize("k", [64, 1216, 2048])
def test_with_one_scale_to_a_row_every_weight_is_exact(hopper_or_cpu, options, format, group_size, k):
    q = ops.quantize(weights(hopper_or_cpu, 136, k), format, group_size)
    torch.testing.assert_close(read_back(q, options), exact(q), rtol=1.25 * 2**-8, atol=0)


@every_format
@pytest.mark.parametrize("group_size", [32, 64, 128, 256, (128, 128)], ids=str)
@pytest.mark.parametrize("k", [320, 2048])
def test_group_scales_round_the_weights_to_e4m3(hopper_or_cpu, options, format, group_size, k):
    q = ops.quantize(weights(hopper_or_cpu, 136, k), format, group_size)
    given, expected = read_back(q, options), rounded_to_e4m3(exact(q))
    # FP6 spans so much of E4M3 that the smallest values of a small group are subnormal.
    subnormal = 2**-10 * expected.abs().amax(1, keepdim=True) if "fp6" in format else 0
    assert ((given - expected).abs() <= 1.25 * 2**-8 * expected.abs() + subnormal).all()
    assert ((expected - exact(q)).abs() <= 2**-4 * exact(q).abs()).all()


def test_scales_that_are_powers_of_two_round_nothing(hopper_or_cpu, options):
    q = ops.quantize(weights(hopper_or_cpu, 136, 1216), "fp4", 32)
    q = replace(q, scales=q.scales.log2().round().exp2())
    torch.testing.assert_close(read_back(q, options), exact(q), rtol=1.25 * 2**-8, atol=0)


@pytest.mark.parametrize(("format", "group_size"), DEFAULT_SCHEMES[1:], ids=str)
def test_sums_keep_their_value_when_a_row_changes_its_unit(hopper_or_cpu, options, format, group_size):
    """Each row rises or falls 20-fold, at a step of its own."""
    rows, steps = (
        torch.arange(136, device=hopper_or_cpu)[:, None],
        torch.arange(1536, device=hopper_or_cpu) // 128,
    )
    sizes = torch.where((steps > rows % 11) == (rows % 2 == 0), 20, 1)
    q = ops.quantize(torch.randn(136, 1536, device=hopper_or_cpu) * sizes, format, group_size)
    x = ops.quantize(torch.randn(200, 1536, device=hopper_or_cpu), "fp8")
    assert_matmul_close(ops.linear(x, q, **options).T, rounded_to_e4m3(exact(q)) @ exact(x).T)


@pytest.mark.parametrize(("format", "group_size"), [("fp4", 32), ("fp6", 128), ("int4", 128)], ids=str)
def test_scales_may_be_zero_or_far_apart_along_a_row(hopper_or_cpu, options, format, group_size):
    sizes = torch.tensor([0, 1e-12, 1, 0, 1e12, 1e-30, 1e11, 0], device=hopper_or_cpu)
    rows = torch.stack([sizes.roll(shift) for shift in range(8)] + [0 * sizes] * 8).repeat_interleave(128, 1)
    q = ops.quantize(weights(hopper_or_cpu, 16, 5120) * rows.repeat(1, 5), format, group_size)
    x = ops.quantize(torch.randn(200, 5120, device=hopper_or_cpu), "fp8")
    assert_matmul_close(ops.linear(x, q, **options), exact(x) @ as_multiplied(q).double().T)


@pytest.mark.parametrize(("format", "group_size"), DEFAULT_SCHEMES, ids=str)
def test_a_nan_weight_spoils_its_output_alone(hopper_or_cpu, options, format, group_size):
    values = weights(hopper_or_cpu, 64, 512)
    values[3, 0] = values[20, 300] = values[41, 511] = math.nan
    x = torch.randn(200, 512, device=hopper_or_cpu).bfloat16()
    y = ops.linear(x, ops.quantize(values, format, group_size), **options)
    assert y[:, [3, 20, 41]].isnan().all() and y.isfinite().sum() == 200 * 61


@pytest.mark.hopper
@pytest.mark.parametrize(("format", "group_size"), [*DEFAULT_SCHEMES, ("int4", 32), ("nvfp4", 16)], ids=str)
@pytest.mark.parametrize(
    "tiling", [(32, 2, 1, 3), (64, 1, 2, 6), (160, 2, 1, 114), (256, 2, 1, 3), (256, 2, 2, 114)], ids=str
)
@pytest.mark.parametrize(("k", "gate"), [(64, None), (1152, "silu"), (1216, "gpt_oss"), (2048, None)])
@pytest.mark.parametrize("chunk_n", [None, 144])
def test_every_tiling_gives_the_same_result(chunk_n, format, group_size, tiling, k, gate):
    if format == "nvfp4" and not chunk_n:
        pytest.skip("the mixed-input kernel does not read it")
    sizes, n = [*range(0, 272, 32), *range(1, 272, 32), 5 * 256 + 5], 336 if gate else 328
    x = ops.quantize(weights("cuda", sum(sizes) + 70, k), "fp8")
    q = ops.quantize(weights("cuda", len(sizes), n, k) / 4, format, group_size)
    bias = torch.randn(len(sizes), n, device="cuda").to(torch.float16 if k == 2048 else torch.bfloat16)
    guarded = bias.new_full((x.shape[0] + 128, n // 2 if gate else n), math.nan)
    rows = QuantizedInput(**vars(x), dtype=bias.dtype)
    operands = Operands(rows, q, torch.tensor(sizes, device="cuda"), bias, guarded[64:-64])

    kernel, tiling = "mixed_input", Fp8Tiling(*tiling)
    if chunk_n:
        _, size = convert_matmul.chunk_size((len(sizes), chunk_n, k))
        kernel, tiling = (
            "convert_matmul",
            convert_matmul.Chunking(tiling, chunk_n, 40, 8 if k < 1200 else 1, size),
        )
    y = run_tiled(kernel, tiling, operands, GATES.get(gate))

    expected = loop_of_matmuls(exact(x), as_multiplied(q).double(), sizes, bias)
    assert_matmul_close(y, STOCK_GATES[gate](expected) if gate else expected)
    assert y is operands.out and guarded[:64].isnan().all() and guarded[-64:].isnan().all()


@pytest.mark.hopper
@pytest.mark.parametrize(("format", "group_size"), [*DEFAULT_SCHEMES, ("int4", 32), ("fp4", 512)], ids=str)
@pytest.mark.parametrize(
    "tiling",
    [
        *[
            (256, 2, 1, 114, 4),
            (256, 2, 2, 114, 3),
            (256, 2, 1, 7, 2),
            (128, 2, 2, 10, 4),
            (64, 1, 1, 114, 2),
        ],
        *[Fp8Tiling(tile_m, 2, 1, 60, splits_steps=True) for tile_m in (64, 192, 256)],
    ],
    ids=str,
)
@pytest.mark.parametrize(("m", "k"), [(70, 128), (70, 192), (256, 1344), (600, 2816)])
def test_splitting_k_gives_the_same_result_each_time(format, group_size, tiling, m, k):
    x, q = weights("cuda", m, k).bfloat16(), ops.quantize(weights("cuda", 328, k), format, group_size)
    bias, guarded = torch.randn(328, device="cuda").bfloat16(), x.new_full((m + 128, 328), math.nan)

    y = run_tiled("mixed_input", Fp8Tiling(*tiling), Operands(x, q, None, bias, guarded[64:-64]))

    assert_matmul_close(y, exact(ops.quantize(x, "fp8")) @ as_multiplied(q).double().T + bias)
    assert guarded[:64].isnan().all() and guarded[-64:].isnan().all()
    assert torch.equal(y, run_tiled("mixed_input", Fp8Tiling(*tiling), Operands(x, q, None, bias)))


@pytest.mark.hopper
@pytest.mark.parametrize(("format", "group_size"), [*DEFAULT_SCHEMES, ("nvfp4", 16)], ids=str)
@pytest.mark.parametrize(("head_rows", "claimed_rows"), [(8, 1), (8, 8), (1024, 2)])
def test_tiles_wait_for_the_rows_that_are_converted_beside_them(format, group_size, head_rows, claimed_rows):
    """Each weight finds the buffer as the one before it left it."""
    x = weights("cuda", 300, 4352).bfloat16()
    _, size = convert_matmul.chunk_size((4112, 4352))
    chunking = convert_matmul.Chunking(Fp8Tiling(256, 2, 2, 114), 4112, head_rows, claimed_rows, size)
    qs = [ops.quantize(weights("cuda", 8200, 4352), format, group_size) for _ in range(2)]
    ys = [run_tiled("convert_matmul", chunking, Operands(x, q)) for q in qs]
    for q, y in zip(qs, ys, strict=True):
        assert_matmul_close(y, exact(ops.quantize(x, "fp8")) @ as_multiplied(q).double().T)


@pytest.mark.parametrize(
    "shape", [(8, 32), (28672, 4096), (151936, 4096), (32, 4096, 7168), (900, 2056, 7168)], ids=str
)
def test_chunks_are_even_and_fit_the_buffer(shape):
    (chunk_n, size), n = convert_matmul.chunk_size(shape), shape[-2]
    assert chunk_n % 16 == 0 and math.prod(shape) // n * chunk_n < size <= 2**28
    assert -n % chunk_n < 256 * math.ceil(n / chunk_n)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("m", "k"),
    [(5, 16), (1, 1184), (5, 20480), (2, 65536), (2, 70016), (259, 2880), (901, 6160), (4201, 144)],
)
def test_tokens_are_quantized_as_any_rows_are_in_both_layouts(device, m, k, dtype):
    x = (torch.randn(m, k, device=device) * torch.logspace(-7, 3, m, device=device)[:, None]).to(dtype)
    plain, interleaved = quantize_input(x, InputLayout()), quantize_input(x, InputLayout(interleaved=True))
    expected = ops.quantize(x.cpu(), "fp8", "row")
    assert torch.equal(plain.codes.cpu(), expected.codes) and torch.equal(plain.scales.cpu(), expected.scales)
    assert torch.equal(dequantize_input(interleaved, torch.float32), ops.dequantize(plain, torch.float32))
    assert torch.equal(interleaved.codes, quantize_input(plain, InputLayout(interleaved=True)).codes)


@pytest.mark.parametrize(("format", "group_size"), [*DEFAULT_SCHEMES, ("nvfp4", 16), ("fp8", "row")], ids=str)
def test_auto_switches_to_fp8_activations_at_the_same_rows_on_both_devices(hopper_or_cpu, format, group_size):
    q = ops.quantize(weights(hopper_or_cpu, 2, 1024, 1024), format, group_size)
    limit = ops.select_kernel(q.to("cpu"), rows=1).most_rows
    x = torch.randn(limit + 1, 1024, device=hopper_or_cpu).bfloat16()
    sizes = [limit + 1, 0]
    y = ops.grouped_gemm(x[:limit], q, torch.tensor([limit, 0], device=x.device))
    assert_matmul_close(y, exact(x[:limit]) @ exact(q)[0].T)
    y = ops.grouped_gemm(x, q, torch.tensor(sizes, device=x.device), activations="unquantized")
    assert_matmul_close(y, exact(x) @ exact(q)[0].T)
    y = ops.grouped_gemm(x, q, torch.tensor(sizes, device=x.device))
    assert_matmul_close(y, exact(ops.quantize(x, "fp8")) @ as_multiplied(q)[0].double().T)


@pytest.mark.parametrize(("format", "group_size"), [*DEFAULT_SCHEMES, ("nvfp4", 16)], ids=str)
def test_an_moe_layer_quantizes_the_input_of_each_gemm(hopper_or_cpu, format, group_size):
    """Its K of 192 is padded in the dispatch."""
    x = torch.randn(600, 192, device=hopper_or_cpu).bfloat16()
    up, down = (ops.quantize(weights(x.device, 2, n, 192) / 8, format, group_size) for n in (384, 64))
    ids = torch.randint(2, (600, 1), device=x.device)

    def gemm(rows, q):
        both = exact(ops.quantize(rows.bfloat16(), "fp8")) @ as_multiplied(q).double().mT
        return torch.where(ids == 0, *both)

    y = ops.moe(x, up, down, ids, x.new_ones(600, 1), activations="fp8")
    # A hidden value that rounds the other way in bf16 may do so in FP8 too.
    assert relative_error(y, gemm(STOCK_GATES["silu"](gemm(x, up)), down)) < 0.02
    assert relative_error(y, ops.moe(x, up, down, ids, x.new_ones(600, 1), activations="unquantized")) > 0.03


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_tokens_that_are_not_finite_or_are_extreme_are_quantized_as_any_rows_are(device, dtype):
    limits, x = torch.finfo(dtype), torch.zeros(6 * 1040 + 1, dtype=dtype, device=device)[1:].view(6, 1040)
    x[:5, 777] = torch.tensor([-torch.inf, torch.nan, -limits.max, limits.tiny / 4, -0.0], dtype=dtype)
    found, expected = quantize_input(x, InputLayout()), ops.quantize(x.cpu(), "fp8", "row")
    assert torch.equal(found.codes.cpu(), expected.codes)
    torch.testing.assert_close(found.scales.cpu(), expected.scales, rtol=0, atol=0, equal_nan=True)


def test_a_linear_too_small_for_fp8_activations_soon_gives_way_to_cublas():
    def kernel(m, activations):
        problem = Problem("fp6_e3m2", "row", (1024, 2048), torch.bfloat16, absent_gpu(True), activations)
        return choose(problem, m, "auto").name

    assert (kernel(768, "auto"), kernel(769, "auto")) == ("widening_wgmma", "dequantize_matmul")
    assert kernel(3072, "unquantized") == "widening_wgmma"
