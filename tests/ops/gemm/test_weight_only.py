import itertools
import math
import random

import pytest
import torch

from narrowcast import ops
from narrowcast.ops.gemm.activations import GATES
from narrowcast.ops.gemm.kernels.heuristics import MmaTiling, WgmmaTiling
from narrowcast.ops.gemm.plan import Operands
from narrowcast.ops.quant import nvfp4
from support import (
    FORMATS,
    STOCK_GATES,
    assert_rows_within_rounding,
    exact,
    loop_of_matmuls,
    quantized_as_imported,
    relative_error,
    run_tiled,
)

pytestmark = pytest.mark.gpu
every_kernel = pytest.mark.parametrize(
    "kernel", ["widening_mma", pytest.param("widening_wgmma", marks=pytest.mark.hopper)]
)
FLOATS = [name for name in FORMATS if name.startswith(("fp8", "fp6", "fp4"))]
every_format = pytest.mark.parametrize("format", [*FLOATS, "int4", "nvfp4"])
every_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def assert_within_rounding(y, expected, q):
    assert_rows_within_rounding(y, expected)
    has_exact_weights = q.format == "nvfp4" or (q.group_size in ("row", "tensor") and q.format != "int4")
    if has_exact_weights:
        assert relative_error(y, expected) <= 1.05 * relative_error(expected.to(y.dtype), expected)


def tilings(kernel, chance):
    if kernel == "widening_mma":
        return [MmaTiling(*t) for t in [(8, 4), (8, 8), (16, 8), (32, 8), (64, 8)] * 2]
    return [
        WgmmaTiling(tokens, consumers, chance.choice([1, 2, 3, 7, 16]), chance.choice([5, 50, 114]))
        for tokens, consumers in itertools.product((16, 64, 80, 128), (1, 2, 3, 4))
    ]


@every_kernel
@pytest.mark.parametrize("format", [*FLOATS, "int4"])
@every_dtype
@pytest.mark.parametrize("group_size", ["row", 32])
def test_each_code_dequantizes_to_its_value_in_each_position(kernel, format, dtype, group_size):
    q = ops.quantize(torch.ones(512, 128, device="cuda"), format, group_size)
    q.codes.random_(256)
    q.scales.fill_(1)  # so nothing rounds
    if format == "int4":
        q.scales.view(torch.int32).add_(torch.randint_like(q.scales, 16).int())
    if format.startswith("fp8"):
        values = ops.dequantize(q).abs()
        q.codes.mul_(values.isfinite() & (values >= 2**-7 * (format == "fp8_e5m2")))
    y = ops.linear(torch.eye(128, device="cuda", dtype=dtype), q, kernel=kernel)
    assert torch.equal(y.T, ops.dequantize(q, dtype))


@every_kernel
@every_dtype
def test_each_nvfp4_code_times_each_scale_is_exact_in_each_position(kernel, dtype):
    q = ops.quantize(torch.ones(512, 640, device="cuda"), "nvfp4")
    scales, global_scales = nvfp4.split(q.scales, 640)
    q.codes.random_(256), scales.view(torch.uint8).random_(256), global_scales.fill_(1)
    scales.view(torch.uint8).mul_(~scales.float().isnan())
    y = ops.linear(torch.eye(640, device="cuda", dtype=dtype), q, kernel=kernel)
    assert torch.equal(y.T.cpu(), ops.dequantize(q.to("cpu"), dtype))


@every_kernel
@every_format
@every_dtype
@pytest.mark.parametrize(
    "group_sizes", [["row", "tensor"], [32, 64, 128, 256, 512, (128, 128)]], ids=["rows", "groups"]
)
def test_random_shapes_equal_a_loop_of_matmuls_under_every_tiling(kernel, format, dtype, group_sizes):
    chance = random.Random(f"{kernel}{format}{dtype}{group_sizes}")
    for tiling in tilings(kernel, chance):
        groups = chance.choice([1, 3, chance.randint(4, 70)])
        sizes = [chance.choice([0, 1, 8, 9, chance.randint(2, 300 // groups + 40)]) for _ in range(groups)]
        n = chance.randint(100, 300) * 2 + (kernel == "widening_mma")
        k = chance.choice([64, 576, 1408, 2880, chance.randint(2, 20) * (64 if "fp6" in format else 32)])
        if kernel == "widening_wgmma":
            tiling = tiling._replace(max_splits=min(tiling.max_splits, math.ceil(k / 128)))
        weights = torch.randn(groups, n, k, device="cuda") * torch.rand(k, device="cuda").add(0.1)
        q = quantized_as_imported(weights / 50, format, chance.choice(group_sizes))
        x = torch.randn(sum(sizes) + chance.choice([1, 20]), k, device="cuda").to(dtype)
        x[sum(sizes) :] = math.nan
        guarded = torch.full((len(x) + 16, n), math.nan, dtype=dtype, device="cuda")
        job = Operands(x, q, torch.tensor(sizes, device="cuda"), None, guarded[8:-8])

        y = run_tiled(kernel, tiling, job)

        assert y is job.out and guarded[[6, 7, -8, -7]].isnan().all()
        assert torch.equal(y, run_tiled(kernel, tiling, job._replace(out=None)))
        assert_within_rounding(y, loop_of_matmuls(x.double(), exact(q), sizes), q)


@every_kernel
@every_format
@every_dtype
def test_gates_and_expert_biases_are_applied_under_every_tiling(kernel, format, dtype):
    chance = random.Random(f"{kernel}{format}{dtype}")
    for tiling in tilings(kernel, chance):
        sizes = [chance.choice([0, 1, 9, chance.randint(2, 150)]) for _ in range(chance.randint(2, 6))]
        n, gate = chance.randint(20, 40) * 16, chance.choice(list(GATES))
        weights = torch.randn(len(sizes), n, 2048, device="cuda") / 20
        q = quantized_as_imported(
            weights * torch.rand_like(weights[..., :1]).add(0.5), format, chance.choice(["row", 32, 128])
        )
        x = torch.randn(sum(sizes) + 3, 2048, device="cuda").to(dtype)
        bias = torch.randn_like(weights[..., 0]).to(dtype)
        guarded = x.new_full((len(x) + 2, n // 2), math.nan)
        job = Operands(x, q, torch.tensor(sizes, device="cuda"), bias, guarded[1:-1])

        y = run_tiled(kernel, tiling, job, GATES[gate])

        assert y is job.out and guarded[[0, -1]].isnan().all() and not y[-3:].any()
        # A product of two sums has the errors of both.
        expected = STOCK_GATES[gate](loop_of_matmuls(x.double(), exact(q), sizes, bias))
        assert ((y - expected).norm(dim=1) <= torch.finfo(dtype).eps * expected.norm(dim=1)).all()


@every_kernel
@every_format
@every_dtype
def test_random_linear_layers_are_right_under_every_tiling(kernel, format, dtype):
    chance = random.Random(f"{kernel}{format}{dtype}")
    for tiling in tilings(kernel, chance):
        rows, n = chance.choice([1, 16, chance.randint(2, 300)]), chance.randint(100, 400) * 2
        k = chance.choice([2048, 2880, 10944])
        if kernel == "widening_wgmma" and chance.random() < 0.4:
            tiling = tiling._replace(max_splits=2, blocks=114)  # clusters, if the tiles are few
        q = quantized_as_imported(
            torch.randn(n, k, device="cuda") / 50, format, chance.choice(["row", 32, 128])
        )
        x, bias = (
            torch.randn(rows, k, device="cuda").to(dtype),
            torch.randn(n, device="cuda").to(dtype),
        )
        job = Operands(x, q, None, bias)

        y = run_tiled(kernel, tiling, job)

        assert torch.equal(y, run_tiled(kernel, tiling, job))
        assert_within_rounding(y, x.double() @ exact(q).T + bias, q)


@every_kernel
@pytest.mark.parametrize("format", ["fp6", "int4", "nvfp4"])
@pytest.mark.parametrize("group_size", ["row", 32])
def test_a_poisoned_scale_spoils_its_channel_alone(kernel, format, group_size):
    weights = torch.randn(40, 192, device="cuda")
    weights[7, 191] = math.inf
    q = quantized_as_imported(weights, format, group_size)
    y = ops.linear(torch.randn(3, 192, device="cuda").bfloat16(), q, kernel=kernel)
    assert y[:, 7].isnan().all() and y.isnan().sum() == 3


@pytest.mark.parametrize("format", ["fp8", "fp6", "fp6_e2m3", "fp4", "int4", "nvfp4"])
@pytest.mark.parametrize("k", [576, 1408, 2880, 10944])
@pytest.mark.parametrize("rows", [1, 40])
def test_awkward_shapes_run_fused(format, k, rows):
    for n in (1000, 1001):
        q = ops.quantize(torch.randn(n, k, device="cuda"), format)
        x = torch.randn(rows, k, device="cuda").bfloat16()
        assert ops.select_kernel(q, rows=rows).name.startswith("widening")
        assert_within_rounding(ops.linear(x, q), x.double() @ exact(q).T, q)


@every_kernel
@pytest.mark.parametrize(("format", "group_size"), [("fp6", "row"), ("fp6", 32), ("nvfp4", 16)])
@pytest.mark.parametrize(("weight_size", "token_size"), [(1e8, 1e25), (1e-12, 1e-12), (1e-15, 1e30)])
def test_bf16_keeps_its_range(kernel, format, group_size, weight_size, token_size):
    q = ops.quantize(torch.randn(256, 256, device="cuda") * weight_size, format, group_size)
    x = (torch.randn(5, 256, device="cuda") * token_size).bfloat16()
    assert_within_rounding(ops.linear(x, q, kernel=kernel), x.double() @ exact(q).T, q)
