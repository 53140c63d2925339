"""The backward pass through frozen weights, with and without LoRA."""

import math

import pytest
import torch

from narrowcast import ops
from narrowcast.ops.gemm import LoraWeight, LowRank, PackedWeight
from narrowcast.ops.gemm.kernels import dequantize_matmul, input_gradient
from support import (
    assert_matmul_close,
    drawn_once,
    exact,
    loop_of_matmuls,
    quantized_as_imported,
    relative_error,
)

FORMATS = ["fp8", "fp8_e5m2", "fp6", "fp6_e2m3", "fp4", "int4", "nvfp4"]
every_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture
def direct(hopper_or_cpu, monkeypatch):
    """The device. On Hopper, no weight may be dequantized."""
    if hopper_or_cpu == "cuda":
        monkeypatch.delattr(dequantize_matmul, "input_gradient")
    return hopper_or_cpu


def weights(device, *shape):
    """Rows and runs of 32 differ in size, so that a scale taken from the wrong place shows."""
    sizes = torch.rand(*shape[:-1], shape[-1] // 32, device=device).add(0.1).repeat_interleave(32, -1)
    return torch.randn(shape, device=device) * sizes * torch.rand(*shape[:-1], 1, device=device).add(0.2)


@pytest.mark.parametrize("format", FORMATS)
@every_dtype
def test_each_weight_reaches_its_place_in_the_gradient(direct, format, dtype):
    for group_size in [16] if format == "nvfp4" else ("row", "tensor", 32, 64, 128, 256, (128, 128)):
        for k in (64, 704, 1024):
            q = quantized_as_imported(weights(direct, 1, 200, k), format, group_size)
            given = input_gradient(
                torch.eye(200, device=direct, dtype=dtype), q, torch.tensor([200], device=direct)
            )
            # The scale is rounded, and so is its product with the code.
            torch.testing.assert_close(
                given.double(), exact(q)[0], rtol=1.01 * torch.finfo(dtype).eps, atol=1e-6
            )


@pytest.mark.parametrize(
    ("format", "k"), [("fp8", 288), ("fp6", 1344), ("fp4", 32), ("int4", 1312), ("nvfp4", 288)]
)
def test_groups_of_every_size_get_their_gradient_and_trailing_rows_zero(direct, format, k):
    sizes = [*range(0, 160, 32), *range(1, 160, 32), 17 * 128 + 5, *[0, 3] * 20]
    q = ops.quantize(weights(direct, len(sizes), 456, k), format)
    gradient = torch.randn(sum(sizes) + 9, 456, device=direct).bfloat16()
    gradient[sum(sizes) :] = math.nan
    given = input_gradient(gradient, q, torch.tensor(sizes, device=direct))
    assert_matmul_close(given, loop_of_matmuls(exact(gradient), exact(q).mT, sizes))


@pytest.mark.parametrize("format", ["fp6", "fp4"])
def test_a_linear_layer_gets_its_inputs_gradient(direct, format):
    q, gradient = (
        ops.quantize(weights(direct, 136, 2048), format),
        torch.randn(1000, 136, device=direct).bfloat16(),
    )
    x = gradient.new_ones(1000, 2048).requires_grad_()
    ops.linear(x, q).backward(gradient)
    assert_matmul_close(x.grad, exact(gradient) @ exact(q))


@drawn_once
def fp4_experts(device, experts, n, k):
    return ops.quantize(weights(device, experts, n, k) / k**0.5, "fp4")


@pytest.mark.parametrize("rank", [1, 8, 20, 64, 72])
@pytest.mark.parametrize(("n", "k"), [(8, 32), (1096, 352)])
@pytest.mark.parametrize("x_needs_gradient", [False, True])
@every_dtype
def test_an_adapter_and_all_its_gradients_are_right(device, rank, n, k, x_needs_gradient, dtype):
    sizes = [0, 1, 16, 17, 300, *[0] * 30, 65]
    q = fp4_experts(device, len(sizes), n, k)
    x, gradient = (torch.randn(sum(sizes) + 5, width, device=device, dtype=dtype) for width in (k, n))
    a, b = (torch.randn(len(sizes), rank, width, device=device, dtype=dtype) / 8 for width in (k, n))
    x[sum(sizes) :] = math.nan
    inputs = [tensor.requires_grad_() for tensor in (a, b, x)[: 2 + x_needs_gradient]]

    y = LoraWeight(PackedWeight(q, "unquantized"), LowRank(a, b)).matmul(
        x, torch.tensor(sizes, device=device)
    )

    rows = x.double()
    update = loop_of_matmuls(loop_of_matmuls(rows, a.double(), sizes), b.double().mT, sizes)
    expected = loop_of_matmuls(rows, exact(q), sizes) + update
    given, wanted = (torch.autograd.grad(result, inputs, gradient.to(result)) for result in (y, expected))
    assert max(map(relative_error, (y, *given), (expected, *wanted))) < 1.5 * torch.finfo(dtype).eps
    assert not given[0][5:35].any() and not given[1][0].any()


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)], ids=str)
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_an_adapter_is_scaled_and_its_factors_are_stored_in_any_way(device, order, stored):
    sizes, rank, n, k, scaling = [70, 0, 17], 12, 136, 96, 0.3
    q = fp4_experts(device, len(sizes), n, k)
    x, gradient = (torch.randn(sum(sizes), width, device=device).bfloat16() for width in (k, n))
    a, b = (
        torch.empty_permuted((len(sizes), rank, width), order, device=device, dtype=stored).normal_()
        for width in (k, n)
    )
    inputs = [tensor.requires_grad_() for tensor in (a, b, x)]

    weight = LoraWeight(PackedWeight(q, "unquantized"), LowRank(a, b), scaling)
    y = weight.matmul(x, torch.tensor(sizes, device=device))

    expected = loop_of_matmuls(x.double(), exact(q) + scaling * b.double().mT @ a.double(), sizes)
    given, wanted = (torch.autograd.grad(result, inputs, gradient.to(result)) for result in (y, expected))
    assert max(map(relative_error, (y, *given), (expected, *wanted))) < torch.finfo(torch.bfloat16).eps
