import pytest
import torch
import torch.nn.functional as F

from narrowcast import ops
from narrowcast.ops.gemm.kernels.table import KERNELS
from support import as_the_kernel_sees, assert_matmul_close, exact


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
        assert_matmul_close(y, F.linear(*as_the_kernel_sees(x, q, activations=activations)) + bias)


@pytest.mark.parametrize("rows", [1, 100])
def test_tiny_weights_times_huge_inputs_stay_finite(device, rows):
    x = torch.full((rows, 64), torch.finfo(torch.bfloat16).max, device=device, dtype=torch.bfloat16)
    q = ops.quantize(torch.tensor([0.0, 1e-30], device=device).repeat(4)[:, None].expand(8, 64), "fp8")
    assert_matmul_close(ops.linear(x, q), exact(x) @ exact(q).T)


def test_the_input_and_the_bias_get_their_gradients(device):
    q = ops.quantize(torch.randn(64, 96, device=device), "fp8")
    x, bias = (
        torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True)
        for shape in [(2, 5, 96), (64,)]
    )
    gradient = torch.randn(2, 5, 64, device=device, dtype=torch.bfloat16)
    ops.linear(x, q, bias).backward(gradient)
    assert_matmul_close(x.grad, gradient.double() @ exact(q))
    assert_matmul_close(bias.grad, gradient.double().sum((0, 1)))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("shape", "format", "options", "kernel", "reason"),
    [
        ((64, 2048), "fp8", {}, "fp8_wgmma", None),
        ((4, 64, 10944), "fp8", {}, "fp8_wgmma", None),
        ((64, 100), "fp8", {}, "dequantize_matmul", "multiples of 16"),
        ((8192, 128), "fp6", {}, "mixed_input", "fp8_e4m3"),
        ((64, 128), "fp8", {"activations": "unquantized"}, "dequantize_matmul", "FP8 activations"),
        ((64, 128), "fp8", {"kernel": "reference"}, "reference", "was asked for"),
        ((4, 64, 128), "fp8", {"dtype": torch.float32}, "reference", "bf16 or fp16"),
    ],
)
def test_a_slower_kernel_comes_with_its_reason(shape, format, options, kernel, reason):
    choice = ops.select_kernel(ops.quantize(torch.ones(shape, device="cuda"), format), **options)
    assert choice.name == kernel
    assert reason in choice.passed_over["fp8_wgmma"] if reason else "fp8_wgmma" not in choice.passed_over


@pytest.mark.parametrize(
    ("format", "code"), [("fp8", 0x7F), ("fp8", 0xFF), ("fp8_e5m2", 0x7C), ("fp8_e5m2", 0xFE)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("groups", [1, 2])
def test_a_code_for_nan_or_infinity_spoils_its_output_alone_at_any_number_of_rows(
    device, format, code, dtype, groups
):
    codes = torch.randint(0x40, (64, 256), dtype=torch.uint8, device=device)
    q = ops.QuantizedTensor.from_codes(codes, torch.ones(64, groups, device=device), format)
    codes[7, 100] = codes[20, 255] = code  # later than any check in from_codes
    for rows in (1, 40, 200):
        y = ops.linear(torch.randn(rows, 256, device=device, dtype=dtype), q)
        assert not y[:, [7, 20]].isfinite().any() and y.isfinite().sum() == rows * 62


@pytest.mark.parametrize("kernel", ["auto", "reference"])
@pytest.mark.parametrize("rows", [1, 4096])
def test_every_other_kernel_has_a_reason(device, kernel, rows):
    q = ops.quantize(torch.ones(64, 256, device=device), "fp6")
    choice = ops.select_kernel(q, rows=rows, kernel=kernel)
    assert list(choice.passed_over) == [name for name in KERNELS if name != choice.name]
    assert choice.passed_over["fp8_wgmma"].startswith("needs")
    assert choice.name == "reference" or choice.passed_over["reference"] == f"ranks below {choice.name}"


def test_a_forced_kernel_that_cannot_run_says_why():
    x = torch.ones(16, 16)
    with pytest.raises(ValueError, match="fp8_wgmma needs a Hopper GPU"):
        ops.linear(x, ops.quantize(x, "fp8"), kernel="fp8_wgmma")


@pytest.mark.hopper
def test_the_number_of_rows_picks_the_kernel():
    def kernels(shape, format, **options):
        q = ops.quantize(torch.ones(shape, device="cuda"), format)
        choices = [ops.select_kernel(q, rows=1, **options)]
        while (limit := choices[-1].most_rows) is not None:
            assert ops.select_kernel(q, rows=limit, **options).name == choices[-1].name
            choices.append(ops.select_kernel(q, rows=limit + 1, **options))
            earlier, later = sorted(choices[-2:], key=lambda choice: list(KERNELS).index(choice.name))
            side = "beyond" if later is choices[-1] else "up to"
            assert later.passed_over[earlier.name] == f"is slower {side} {limit} rows"
        return [choice.name for choice in choices]

    assert kernels((64, 256), "fp8") == ["widening_mma", "widening_wgmma", "fp8_wgmma"]
    assert kernels((64, 256), "fp8", activations="fp8") == ["fp8_wgmma"]
    weight_only = ["widening_mma", "widening_wgmma"]
    converting = [*weight_only, "mixed_input", "convert_matmul"]
    assert kernels((4096, 4096), "fp4") == kernels((4, 1024, 1024), "int4") == converting
    assert kernels((4096, 4096), "fp6") == [*weight_only, "mixed_input"]
    assert kernels((4096, 4096), "fp6", activations="unquantized") == [*weight_only, "dequantize_matmul"]
    assert kernels((64, 256), "fp6") == [*weight_only, "dequantize_matmul"]
    assert kernels((1056, 512), "fp6") == [*weight_only, "dequantize_matmul", "mixed_input"]
    assert kernels((4, 64, 256), "int4") == weight_only
    assert kernels((4, 63, 256), "int4") == ["widening_mma"]  # rather than the reference
    assert kernels((64, 256), "fp4", kernel="widening_mma") == ["widening_mma"]


@pytest.mark.hopper
@pytest.mark.parametrize("kernel", KERNELS)
def test_every_kernel_passes_gradients_and_gives_the_same_result_with_them(kernel):
    """So gradient checkpointing, which runs a layer both ways, recomputes what it had."""
    format = "fp4" if kernel in ("mixed_input", "convert_matmul") else "fp8"
    q = ops.quantize(torch.randn(64, 256, device="cuda"), format)
    x = torch.randn(20, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    y = ops.linear(x, q, kernel=kernel)
    y.backward(gradient := torch.randn_like(y))
    assert torch.equal(y, ops.linear(x.detach(), q, kernel=kernel))
    assert_matmul_close(x.grad, gradient.double() @ exact(q))


def test_one_compiled_function_takes_weights_of_several_group_sizes(device):
    compiled = torch.compile(lambda x, q: ops.linear(x, q), fullgraph=True, backend="aot_eager")
    x = torch.randn(3, 64, device=device)
    for group_size in (32, 16, "row"):
        q = ops.quantize(torch.randn(8, 64, device=device), "fp6", group_size)
        assert torch.equal(compiled(x, q), ops.linear(x, q))


def test_a_gradient_has_a_gradient(device):
    x, q = (
        torch.randn(3, 64, device=device, requires_grad=True),
        ops.quantize(torch.randn(8, 64, device=device), "fp8"),
    )

    def of_penalty(y):
        [gradient] = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    expected = of_penalty(x @ ops.dequantize(q, torch.float32).T)
    torch.testing.assert_close(of_penalty(ops.linear(x, q)), expected, rtol=1e-4, atol=0.1)


def test_autocast_does_not_round_the_reference():
    q, x = ops.quantize(torch.randn(32, 64), "fp8"), torch.randn(5, 64)
    with torch.autocast("cpu"):
        y = ops.linear(x, q)
    assert torch.equal(y, ops.linear(x, q))


@pytest.mark.parametrize("group_size", [32, 128, "row"])
@pytest.mark.parametrize(("rows", "activations"), [(1, "unquantized"), (200, "unquantized"), (200, "fp8")])
def test_int4_scales_may_be_negative_as_autorounds_are(group_size, rows, activations, device):
    q = ops.quantize(torch.randn(64, 256, device=device), "int4", group_size)
    q.scales.mul_(torch.randn_like(q.scales).sign())
    x = torch.randn(rows, 256, device=device).bfloat16()
    inputs, weight = as_the_kernel_sees(x, q, activations=activations)
    assert_matmul_close(ops.linear(x, q, activations=activations), inputs @ weight.T)
