import pytest
import torch

from narrowcast import ops
from narrowcast.ops.quant import gptq, quantize_with_hessians


def problem(device, count=3, n=40, k=160):
    """Weights, and the Hessians of inputs that are correlated and of unequal sizes."""
    x = torch.randn(count, 500, 20) @ torch.randn(count, 20, k) + torch.randn(count, 500, k)
    x *= torch.rand(k) + 0.2
    return torch.randn(count, n, k).to(device, torch.bfloat16), (x.mT @ x).to(device)


def output_errors(q, weight, hessians):
    error = ops.dequantize(q, torch.float32) - weight
    return (error @ hessians * error).sum((1, 2))


@pytest.mark.parametrize(
    ("format", "group_size"),
    [
        *(("int4", 128), ("int4", "tensor"), ("fp4", 32), ("fp4", 48), ("nvfp4", 16), ("fp6_e2m3", 64)),
        *(("fp6", "row"), ("fp8", "row"), ("fp8", (128, 128)), ("fp8_e5m2", "tensor")),
    ],
)
def test_every_format_gets_closer_outputs_in_the_same_bytes(format, group_size, device, monkeypatch):
    for name in ("CHUNK_VALUES", "GPU_CHUNK_VALUES"):
        monkeypatch.setattr(gptq, name, 2 * 160 * 160)
    weight, hessians = problem(device)
    plain = ops.quantize(weight, format, group_size)
    q, solved = quantize_with_hessians(weight, hessians, format, group_size)
    assert solved.all() and (q.scales.shape, q.scales.dtype) == (plain.scales.shape, plain.scales.dtype)
    assert (output_errors(q, weight, hessians) < 0.4 * output_errors(plain, weight, hessians)).all()


def test_the_codes_are_those_of_the_published_algorithm(device):
    weight, hessians = problem(device, count=2)
    q, _ = quantize_with_hessians(weight, hessians, "fp8", "tensor")
    scale, given = q.scales.item(), ops.dequantize(q, torch.float32).cpu()
    for values, hessian, result in zip(weight.cpu().double(), hessians.cpu().double(), given, strict=True):
        inverse = hessian.inverse()
        for j in hessian.diagonal().argsort(descending=True):
            nearest = (values[:, j] / scale).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale
            values -= torch.outer((values[:, j] - nearest) / inverse[j, j], inverse[j])
            inverse -= torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
            inverse[j], inverse[:, j] = 0, 0
        # One value that fp32 rounds the other way changes the rest of its row.
        assert torch.isclose(result.double(), values).all(1).float().mean() > 0.9


def test_scales_favour_the_columns_with_large_inputs(device):
    weight = torch.randn(1, 64, 128, device=device)
    importance = torch.ones(128, device=device).index_fill(0, torch.arange(0, 128, 32, device=device), 1e4)
    hessians = importance.diag()[None]  # so there is no error to pass on
    q, _ = quantize_with_hessians(weight, hessians, "fp4", 32)
    unweighted = ops.quant.quantize_with_searched_scales(weight, "fp4", 32)
    assert output_errors(q, weight, hessians) < 0.2 * output_errors(unweighted, weight, hessians)


def test_a_matrix_whose_hessian_has_no_factors_is_rounded_to_nearest(device):
    weight, hessians = problem(device, count=5)
    hessians[0], hessians[1], hessians[2, 3, 3], hessians[3, 5, 5] = 0, 1, torch.nan, torch.inf
    plain, (q, solved) = ops.quantize(weight, "int4"), quantize_with_hessians(weight, hessians, "int4", 128)
    assert solved.tolist() == [False] * 4 + [True]
    assert q.codes[:4].equal(plain.codes[:4]) and q.scales[:4].equal(plain.scales[:4])


@pytest.mark.parametrize("format", ["int4", "fp4", "nvfp4", "fp8"])
def test_zeros_and_the_largest_values_stay_finite(format, device):
    weight, hessians = problem(device, count=1)
    weight = weight.half()
    weight[0, 0], weight[0, 1] = 0, weight[0, 1].sign() * 65504
    q, _ = quantize_with_hessians(weight, hessians, format, ops.quantize(weight, format).group_size)
    values = ops.dequantize(q, torch.float16)
    assert values.isfinite().all() and not values[0, 0].any()
