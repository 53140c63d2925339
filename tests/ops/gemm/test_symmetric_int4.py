"""INT4 with bf16 scales in place of words. Everything gives the bits that it gives with zero points of 8."""

from dataclasses import replace

import pytest
import torch

from narrowcast import ops
from narrowcast.ops.quant import Slicing, int4


def in_both_forms(shape, group_size, device):
    q = ops.quantize(torch.randn(shape, device=device), "int4", group_size)
    scales = (int4.split(q.scales)[0] * torch.randn_like(q.scales)).bfloat16()  # some libraries' are negative
    words = (scales.float().view(torch.int32) + 8).view(torch.float32)
    return replace(q, scales=scales), replace(q, scales=words)


@pytest.mark.parametrize(("k", "group_size"), [(128, 32), (45, 24)])
def test_it_dequantizes_alike(k, group_size, device):
    q, words = in_both_forms((3, 5, k), group_size, device)
    assert torch.equal(ops.dequantize(q, torch.float32), ops.dequantize(words, torch.float32))
    assert torch.equal(ops.selective_dequantize(q, [2, 0]), ops.dequantize(words)[[2, 0]])


@pytest.mark.parametrize(("k", "group_size"), [(1344, 32), (1024, 64), (2304, 128), (224, 128)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("activations", ["unquantized", "fp8"])
@pytest.mark.parametrize(
    "sizes", [[1, 0, 1], [9, 40, 0], pytest.param([1500, 90, 900], marks=pytest.mark.gpu)]
)
def test_gemms_and_their_gradients_are_alike(k, group_size, dtype, activations, sizes, device):
    x = torch.randn(sum(sizes), k, device=device).to(dtype).requires_grad_()
    gradient, results = torch.randn(len(x), 72, device=device).to(dtype), []
    for q in in_both_forms((3, 72, k), group_size, device):
        y = ops.grouped_gemm(x, q, torch.tensor(sizes, device=device), activations=activations)
        results.append((y, *torch.autograd.grad(y, x, gradient)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("count", "dtype"), [(3, torch.bfloat16), (2, torch.float32)])
def test_a_shard_with_an_odd_number_of_groups_gets_words(count, dtype, device):
    q, words = in_both_forms((4, 192), 32, device)
    shard = Slicing(1, count).take_quantized(q, 1)
    assert shard.scales.dtype == dtype
    assert torch.equal(ops.dequantize(shard), ops.dequantize(words).chunk(count, 1)[1])
