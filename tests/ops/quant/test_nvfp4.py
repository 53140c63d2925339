import math
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch

from narrowcast import ops
from narrowcast.ops import runtime
from narrowcast.ops.gemm import Problem, choose
from narrowcast.ops.quant import nvfp4
from support import (
    assert_matmul_close,
    exact,
    loop_of_matmuls,
    quantized_as_imported,
    relative_error,
    rounded_to_e4m3,
)


def rounded_by_numpy(matrix):
    """The definition in docs/formats.md."""
    padded = np.pad(matrix.numpy(), ((0, 0), (0, -matrix.shape[1] % 16))).reshape(len(matrix), -1, 16)
    wanted = np.abs(padded).max(-1, keepdims=True) / np.float32(6)
    global_scale = np.float32(2 ** math.ceil(math.log2(wanted.max() / 448)))
    scales = np.maximum(wanted / global_scale, 2**-9).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    codes = np.clip(padded / (scales * global_scale), -6, 6).astype(ml_dtypes.float4_e2m1fn)
    return torch.from_numpy(codes.astype(np.float32) * scales * global_scale).flatten(1)[:, : matrix.shape[1]]


@pytest.mark.parametrize("columns", [128, 96, 21])
def test_each_matrix_is_rounded_as_defined_and_to_bf16_numbers(columns, device):
    x = torch.randn(3, 8, columns) * torch.tensor([1, 1e-20, 1e20])[:, None, None]
    x *= torch.logspace(-7, 0, 8)[:, None]  # down past the smallest scale
    q, expected = ops.quantize(x.to(device), "nvfp4"), torch.stack([rounded_by_numpy(each) for each in x])
    assert torch.equal(ops.dequantize(q, torch.float32).cpu(), expected)
    assert torch.equal(ops.selective_dequantize(q, torch.tensor([2, -3])).float().cpu(), expected[[2, 0]])


def test_a_weight_takes_four_and_a_half_bits_and_a_word_for_each_row():
    assert ops.quantize(torch.randn(8, 1024), "nvfp4").nbytes == 8 * (1024 * 4.5 / 8 + 4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_only_the_groups_of_a_nan_or_an_infinity_are_not_finite(dtype, device):
    x = torch.zeros(2, 2, 32, dtype=dtype, device=device)
    x[0, 0, 0], x[0, 0, 16], x[0, 1, 0] = math.nan, -math.inf, torch.finfo(dtype).max
    values = ops.dequantize(ops.quantize(x, "nvfp4"), dtype)
    assert values[0, 0].isnan().all() and values[0, 1].isfinite().all() and not values[1].any()


def test_a_negative_global_scale_divides(device):
    scales, factor = torch.arange(8, 120, device=device).byte().view(torch.float8_e4m3fn), torch.tensor(0.37)
    stored = nvfp4.join(scales.expand(2, -1), torch.stack([factor, -factor])[:, None].to(device))
    expected = torch.stack([scales.cpu().float() * factor, scales.cpu().float() / factor])
    assert torch.equal(nvfp4.group_scales(stored, 112 * 16).cpu(), expected)


def test_another_group_size_is_refused():
    with pytest.raises(ValueError, match="nvfp4 has groups of 16"):
        ops.quantize(torch.randn(4, 64), "nvfp4", 32)


def test_a_gemm_multiplies_by_its_values(device):
    q = ops.quantize(torch.randn(3, 32, 64, device=device), "nvfp4")
    x, sizes = torch.randn(9, 64, device=device).bfloat16(), [4, 0, 5]
    expected = loop_of_matmuls(x.double(), ops.dequantize(q).double(), sizes)
    assert_matmul_close(ops.grouped_gemm(x, q, torch.tensor(sizes, device=device)), expected)


def weight_with_uneven_groups(k):
    sizes = torch.rand(136, k // 16).add(0.1).repeat_interleave(16, 1)
    return quantized_as_imported(torch.randn(136, k) * sizes, "nvfp4")


@pytest.mark.parametrize("k", [32, 160, 1216, 4224])
def test_beside_fp8_activations_it_is_rounded_to_e4m3_under_its_global_scale(k, hopper_or_cpu):
    q = weight_with_uneven_groups(k)
    scales, global_scales = nvfp4.split(q.scales, k)
    under = exact(replace(q, scales=nvfp4.join(scales, torch.ones(1))))
    expected = rounded_to_e4m3(under) * global_scales.abs() ** global_scales.sign()
    identity = torch.eye(k, device=hopper_or_cpu, dtype=torch.bfloat16)
    given = ops.linear(identity, q.to(hopper_or_cpu), activations="fp8").T.double().cpu()
    torch.testing.assert_close(given, expected, rtol=1.25 * 2**-8, atol=0)
    assert relative_error(given, exact(q)) < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [256, 96, 48, 21])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_kernel_dequantizes_any_stored_bytes_as_the_reference_does(columns, dtype):
    q = ops.quantize(torch.ones(5, 70, columns), "nvfp4")
    scales, global_scales = nvfp4.split(q.scales, columns)
    q.codes.random_(256), scales.view(torch.uint8).random_(256), global_scales.normal_()
    expected, indexes = ops.dequantize(q, dtype), torch.tensor([4, -5, 2, 2])
    assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
    assert_equal(ops.dequantize(q.to("cuda"), dtype).cpu(), expected)
    assert_equal(ops.selective_dequantize(q.to("cuda"), indexes, dtype).cpu(), expected[indexes])


def test_an_index_out_of_range_is_an_error(device):
    q = ops.quantize(torch.randn(4, 8, 64, device=device), "nvfp4")
    with pytest.raises(IndexError, match="out of range"):
        ops.selective_dequantize(q, torch.tensor([0, 4], device=device))
        ops.check_errors()


@pytest.mark.parametrize("shape", [(4096, 4096), (8, 1024, 2048)])
@pytest.mark.parametrize(
    ("m", "kernel"), [(1, "widening_mma"), (64, "widening_wgmma"), (8192, "convert_matmul")]
)
def test_on_hopper_it_takes_our_kernels(shape, m, kernel):
    problem = Problem("nvfp4", 16, shape, torch.bfloat16, runtime.absent_gpu(hopper=True), "auto")
    assert choose(problem, m, "auto").name == kernel
