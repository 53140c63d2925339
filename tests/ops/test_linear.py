import pytest
import torch

from narrowcast import ops
from support import as_the_kernel_sees, assert_product_close, exact


@pytest.mark.parametrize(
    "scheme",
    [("fp8", "row"), ("fp8", (128, 128)), ("fp8_e5m2", "tensor"), ("fp6", 128), ("fp4", 32)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("activations", ["auto", "fp8", "unquantized"])
def test_linear_equals_a_matmul_with_the_dequantized_weight(device, scheme, dtype, activations):
    q = ops.quantize(torch.randn(200, 576, device=device), *scheme)
    bias = torch.randn(200, device=device).mul(10).to(dtype)
    for shape in [(576,), (0, 576), (2, 3, 576), (700, 576)]:
        x = torch.randn(shape, device=device).to(dtype)
        y = ops.linear(x, q, bias, activations=activations)
        assert y.dtype == dtype
        assert_product_close(y, as_the_kernel_sees(x, q, activations=activations) @ exact(q).T + bias)


@pytest.mark.parametrize("rows", [1, 100])
def test_tiny_weights_times_huge_inputs_stay_finite(device, rows):
    x = torch.full((rows, 64), torch.finfo(torch.bfloat16).max, device=device, dtype=torch.bfloat16)
    q = ops.quantize(torch.tensor([0.0, 1e-30], device=device).repeat(4)[:, None].expand(8, 64), "fp8")
    assert_product_close(ops.linear(x, q), exact(x) @ exact(q).T)


def test_the_input_and_the_bias_get_their_gradients(device):
    q = ops.quantize(torch.randn(64, 96, device=device), "fp8")
    x, bias = (
        torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True)
        for shape in [(2, 5, 96), (64,)]
    )
    gradient = torch.randn(2, 5, 64, device=device, dtype=torch.bfloat16)
    ops.linear(x, q, bias).backward(gradient)
    assert_product_close(x.grad, gradient.double() @ exact(q))
    assert_product_close(bias.grad, gradient.double().sum((0, 1)))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("shape", "format", "options", "kernel", "reason"),
    [
        ((64, 2048), "fp8", {}, "fp8_wgmma", None),
        ((4, 64, 10944), "fp8", {}, "fp8_wgmma", None),
        ((64, 100), "fp8", {}, "dequantize_matmul", "multiples of 16"),
        ((64, 128), "fp6", {}, "dequantize_matmul", "fp8_e4m3"),
        ((64, 128), "fp8", {"activations": "unquantized"}, "dequantize_matmul", "FP8 activations"),
        ((64, 128), "fp8", {"kernel": "reference"}, "reference", "was asked for"),
        ((4, 64, 128), "fp8", {"dtype": torch.float32}, "reference", "bf16 or fp16"),
    ],
)
def test_a_slower_kernel_comes_with_its_reason(shape, format, options, kernel, reason):
    choice = ops.select_kernel(ops.quantize(torch.ones(shape, device="cuda"), format), **options)
    assert choice.name == kernel
    assert reason in choice.passed_over["fp8_wgmma"] if reason else "fp8_wgmma" not in choice.passed_over


def test_a_forced_kernel_that_cannot_run_says_why():
    x = torch.ones(16, 16)
    with pytest.raises(ValueError, match="fp8_wgmma needs a Hopper GPU"):
        ops.linear(x, ops.quantize(x, "fp8"), kernel="fp8_wgmma")
