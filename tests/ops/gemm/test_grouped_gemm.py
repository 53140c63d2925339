import math
import random
from dataclasses import replace

import pytest
import torch

from narrowcast import ops
from narrowcast.ops.gemm.activations import GATES
from narrowcast.ops.gemm.inputs import QuantizedInput
from narrowcast.ops.gemm.kernels import KERNELS, choose, plan_gemm
from narrowcast.ops.gemm.kernels.heuristics import Fp8Tiling
from narrowcast.ops.gemm.plan import Operands
from support import (
    STOCK_GATES,
    as_the_kernel_sees,
    assert_matmul_close,
    assert_rows_within_rounding,
    exact,
    loop_of_matmuls,
    relative_error,
    run_tiled,
)

# On a GPU, these reach each kernel of the table.
SCHEMES = [("fp8", torch.bfloat16), ("fp8", torch.float16), ("int4", torch.bfloat16), ("fp4", torch.float32)]
every_kernel = pytest.mark.parametrize(("format", "dtype"), SCHEMES, ids=str)


@pytest.fixture(params=[(), ("widening_mma",), ("widening_mma", "widening_wgmma")], ids=str, autouse=True)
def without_kernels(request, monkeypatch):
    """Most inputs here are small, so each test also runs without the kernels that would take them all."""
    if request.param and not any(request.node.get_closest_marker(mark) for mark in ("gpu", "hopper")):
        pytest.skip("the CPU has one kernel")
    for name in request.param:
        monkeypatch.setitem(KERNELS, name, replace(KERNELS[name], unsupported_reason=lambda _: "off"))
    choose.cache_clear(), plan_gemm.cache_clear()
    yield
    choose.cache_clear(), plan_gemm.cache_clear()


def operands(device, rows, experts, n=72, k=160, format="fp8", dtype=torch.bfloat16):
    """Rows differ in size, so that a scale taken from the wrong row shows."""
    x = torch.randn(rows, k, device=device) * torch.rand(rows, 1, device=device).add(0.2)
    weights = torch.randn(experts, n, k, device=device) * torch.rand(experts, n, 1, device=device).add(0.2)
    return x.to(dtype), ops.quantize(weights, format)


def assert_equals_loop(y, x, q, sizes):
    assert_matmul_close(y, loop_of_matmuls(*as_the_kernel_sees(x, q), sizes))


@every_kernel
@pytest.mark.parametrize(
    "sizes", [[5, 0, 17, 0], [1, 7, 8, 17], [0, 0, 0, 0], [0, 0, 300, 0], [0] * 70 + [2, 0, 1]], ids=str
)
@pytest.mark.parametrize("trailing", [0, 3])
def test_groups_equal_a_loop_of_matmuls_and_trailing_rows_are_zero(device, format, dtype, sizes, trailing):
    x, q = operands(device, sum(sizes) + trailing, len(sizes), format=format, dtype=dtype)
    x[sum(sizes) :] = math.nan
    out = torch.full((len(x), 72), math.nan, dtype=dtype, device=device)
    assert ops.grouped_gemm(x, q, torch.tensor(sizes, device=device), out) is out
    assert_equals_loop(out, x, q, sizes)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_equal_a_loop_of_matmuls(device, seed):
    chance = random.Random(seed)
    sizes = [
        chance.choice([0, 1, chance.randint(2, 40), chance.randint(200, 600)])
        for _ in range(chance.randint(1, 40))
    ]
    n, k = (chance.randint(8, 40) * 8, chance.randint(4, 50) * 16) if seed % 4 else (75, 133)
    x, q = operands(device, sum(sizes) + seed, len(sizes), n, k, chance.choice(["fp8", "fp8", "fp6"]))
    y = ops.grouped_gemm(x, q, torch.tensor(sizes, device=device, dtype=torch.int32))
    assert_equals_loop(y, x, q, sizes)


@pytest.mark.parametrize(
    ("kernel", "format", "group_size"),
    [
        ("fp8_wgmma", "fp8", "row"),
        ("fp8_promoting", "fp8", "row"),
        ("fp8_promoting", "fp8", (128, 128)),
        ("mixed_input", "fp4", 32),
        ("mixed_input", "int4", 128),
        ("convert_matmul", "fp4", 32),
        ("dequantize_matmul", "fp6", "row"),
        ("dequantize_matmul", "int4", 32),
    ],
    ids=str,
)
@pytest.mark.parametrize("without_kernels", [()], indirect=True, ids=str)
def test_the_kernels_for_many_rows_are_within_rounding_on_random_shapes(
    hopper_or_cpu, kernel, format, group_size
):
    device, chance = hopper_or_cpu, random.Random(f"{kernel}{format}{group_size}")
    options = {"kernel": kernel if device == "cuda" else "reference"}
    for _ in range(6):
        sizes = [chance.choice([0, 1, 9, chance.randint(2, 400)]) for _ in range(chance.randint(1, 9))]
        n, k = (
            chance.randint(25, 75) * 8,
            chance.choice([576, 1408, 2880, chance.randint(2, 20) * 32]),
        )
        x, q = operands(device, sum(sizes) + 3, len(sizes), n, k)
        q = ops.quantize(ops.dequantize(q) * torch.rand(k, device=device).add(0.1), format, group_size)
        y = ops.grouped_gemm(x, q, torch.tensor(sizes, device=device), **options)
        assert_rows_within_rounding(y, loop_of_matmuls(*as_the_kernel_sees(x, q, **options), sizes))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("promotes", "tile_m", "consumers", "group_size"),
    [
        *((False, *tile, "row") for tile in [(32, 2), (64, 1), (128, 1), (160, 2), (256, 1), (256, 2)]),
        (False, 128, 2, "row"),
        (False, 64, 2, "tensor"),
        (True, 128, 2, "tensor"),
        (True, 128, 2, (128, 128)),
        *((True, 192, 3, group_size) for group_size in ["row", (128, 128)]),
        *(("wide", 128, 2, group_size) for group_size in ["row", (128, 128)]),
    ],
    ids=str,
)
@pytest.mark.parametrize("blocks", [(1, 3), (2, 6), (2, 114)], ids=str)
@pytest.mark.parametrize("k", [16, 1168])
@pytest.mark.parametrize("gate", [None, "silu", "gpt_oss"])
def test_every_tiling_gives_the_same_result(promotes, tile_m, consumers, group_size, blocks, k, gate):
    sizes = [*range(0, 272, 16), *range(1, 272, 16), 257, 17 * 256 + 5]  # every width, and a second panel
    n = 328 if gate is None else 384 if promotes else 336
    x, q = operands("cuda", sum(sizes) + 70, len(sizes), n, k)
    x = ops.quantize(x * torch.rand(k, device="cuda"), "fp8", 128 if promotes else "row")
    slopes = torch.outer(*(torch.linspace(0.1, 0.5, size, device="cuda") for size in (n, k)))
    q = ops.quantize(ops.dequantize(q) * slopes, "fp8", group_size)
    bias = torch.randn(len(sizes), n, device="cuda").bfloat16()
    guarded = bias.new_full((x.shape[0] + 128, n // 2 if gate else n), math.nan)
    x = QuantizedInput(**vars(x), dtype=bias.dtype)
    job = Operands(x, q, torch.tensor(sizes, device="cuda"), bias, guarded[64:-64])

    kernel = "fp8_promoting" if promotes else "fp8_wgmma"
    y = run_tiled(
        kernel, Fp8Tiling(tile_m, consumers, *blocks, is_wide=promotes == "wide"), job, GATES.get(gate)
    )

    expected = loop_of_matmuls(exact(x), exact(q), sizes, bias)
    assert_matmul_close(y, STOCK_GATES[gate](expected) if gate else expected)
    assert y is job.out and guarded[:64].isnan().all() and guarded[-64:].isnan().all()


@pytest.mark.parametrize("rows", [3, 700])
def test_block_scales_are_used_as_a_checkpoint_has_them(device, rows):
    """The edge blocks are short in both directions."""
    codes = torch.randn(2, 200, 400, device=device).to(torch.float8_e4m3fn)
    scales = torch.rand(2, 2, 4, device=device).add(0.1)
    q = ops.QuantizedTensor.from_codes(codes, scales, "fp8")
    weights = codes.double() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :200, :400]
    x = ops.quantize(torch.randn(rows, 400, device=device) * torch.arange(400, device=device), "fp8", 128)
    y = ops.grouped_gemm(x, q, torch.tensor([rows - 1, 1], device=device))
    assert_matmul_close(y, loop_of_matmuls(exact(x), weights, [rows - 1, 1]))


def test_group_sizes_that_change_before_the_backward_pass_are_noticed(device):
    (x, q), sizes = operands(device, 9, 2), torch.tensor([4, 5], device=device)
    y = ops.grouped_gemm(x.requires_grad_(), q, sizes)
    sizes.fill_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_without_fast_accumulation_a_long_sum_is_as_good_as_its_rounding(hopper_or_cpu):
    """Other cards have no FP8 kernel, and round both operands to bf16."""
    device = hopper_or_cpu
    x, q = operands(device, 300, 1, k=16384)
    x = ops.quantize(x.abs(), "fp8")
    y = ops.grouped_gemm(x, q, torch.tensor([300], device=device), fast_accum=False)
    expected = exact(x) @ exact(q)[0].T
    assert relative_error(y, expected) < 1.05 * relative_error(expected.bfloat16(), expected)


@pytest.mark.parametrize("x_scheme", [("fp8", "row"), ("fp8", 128), ("fp8", 32), ("fp6", "row")], ids=str)
def test_quantized_rows_are_used_as_they_are(device, x_scheme):
    x, q = operands(device, 30, 3)
    x = ops.quantize(x, *x_scheme)
    y = ops.grouped_gemm(x, q, torch.tensor([9, 1, 20], device=device))
    assert y.dtype == torch.bfloat16
    assert_matmul_close(y, loop_of_matmuls(exact(x), exact(q), [9, 1, 20]))


@every_kernel
def test_a_nan_stays_in_its_row(device, format, dtype):
    x, q = operands(device, 20, 2, format=format, dtype=dtype)
    x[9, 5] = math.nan
    y = ops.grouped_gemm(x, q, torch.tensor([9, 11], device=device))
    assert y[9].isnan().all() and y.isnan().sum() == y.shape[1]


@every_kernel
@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([5, -1, 3, 0], "negative"),
        ([5, 5, 22, 22], "not offsets"),
        ([2**62] * 4, "not offsets"),
        ([1, -(2**40), 0, 0], "negative"),
    ],
)
def test_bad_sizes_are_an_error_and_write_nowhere_else(device, format, dtype, sizes, message):
    x, q = operands(device, 22, 4, format=format, dtype=dtype)
    guarded = torch.ones(3, 22, 72, dtype=dtype, device=device)
    with pytest.raises(ValueError, match=message):
        ops.grouped_gemm(x, q, torch.tensor(sizes, device=device), guarded[1])
        ops.check_errors()
    assert (guarded[::2] == 1).all()


@every_kernel
def test_views_give_what_contiguous_tensors_give(device, format, dtype):
    x, q = operands(device, 33, 2, format=format, dtype=dtype)
    sizes = torch.tensor([13, -7, 20], device=device)[::2]
    expected = ops.grouped_gemm(x, q, sizes.contiguous())
    odd = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    for view in (x.T.contiguous().T, torch.cat([x, x], dim=1)[:, :160], odd):
        for out in (None, x.new_empty(72, 33).T, x.new_empty(33 * 72 + 1)[1:].view(33, 72)):
            assert_matmul_close(ops.grouped_gemm(view, q, sizes, out), expected.double())


def test_a_callers_codes_may_start_at_an_odd_address(device):
    x, q = operands(device, 9, 2)
    x, sizes = ops.quantize(x, "fp8"), torch.tensor([4, 5], device=device)

    def shifted(q):
        codes = torch.cat([q.codes.new_zeros(1), q.codes.flatten()])[1:].view(q.shape)
        return ops.QuantizedTensor.from_codes(codes, q.scales, "fp8")

    assert torch.equal(ops.grouped_gemm(shifted(x), shifted(q), sizes), ops.grouped_gemm(x, q, sizes))


@every_kernel
def test_the_input_gets_its_gradient(device, format, dtype):
    x, q = operands(device, 35, 4, format=format, dtype=dtype)
    copy = x.double().requires_grad_()
    ops.grouped_gemm(x.requires_grad_(), q, torch.tensor([1, 7, 8, 17], device=device)).sum().backward()
    loop_of_matmuls(copy, exact(q), [1, 7, 8, 17]).sum().backward()
    assert_matmul_close(x.grad, copy.grad)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(4, 72)}, "q takes 160 inputs"),
        ({"x": torch.ones(2, 2, 160)}, r"must be \[rows, in\]"),
        ({"q": torch.ones(2, 72, 160)}, "must be a QuantizedTensor"),
        ({"group_sizes": torch.tensor([4])}, r"must be \[2 experts\]"),
        ({"group_sizes": torch.ones(2)}, "torch.int32"),
        ({"group_sizes": [2, 2]}, "must be a tensor"),
        ({"group_sizes": torch.ones(2, dtype=torch.int32, device="meta")}, "is on meta"),
        ({"out": torch.ones(4, 8, dtype=torch.bfloat16)}, r"must be \[4 rows, 72 outputs\]"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    x, q = operands("cpu", 4, 2)
    with pytest.raises((ValueError, TypeError), match=message):
        ops.grouped_gemm(**{"x": x, "q": q, "group_sizes": torch.tensor([2, 2])} | change)
