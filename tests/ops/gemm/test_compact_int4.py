"""INT4 with 16-bit scales in place of words. Everything gives the bits that it gives with words."""

from dataclasses import replace

import pytest
import torch

from narrowcast import ops
from narrowcast.ops.gemm import PackedWeight, parse_activation
from narrowcast.ops.gemm.kernels.heuristics import Fp8Tiling
from narrowcast.ops.gemm.plan import Operands
from narrowcast.ops.quant import Slicing, int4
from support import run_tiled


@pytest.fixture(params=["bfloat16", "float16", "symmetric bfloat16", "symmetric float16"])
def in_both_forms(request, device):
    *symmetric, name = request.param.split()

    def make(shape, group_size):
        q = ops.quantize(torch.randn(shape, device=device), "int4", group_size)
        signs = torch.randn_like(q.scales).sign()  # some libraries' scales are negative
        scales = (signs * (torch.rand_like(signs) + 0.01)).to(getattr(torch, name))
        scales.view(torch.int16).bitwise_or_(name == "float16")  # no ties in bf16, which a zero point breaks
        zeros = torch.full_like(signs, 8) if symmetric else torch.randint_like(signs, 16)
        words = (scales.float().view(torch.int32) + zeros.int()).view(torch.float32)
        return replace(q, scales=int4.compact(words, scales.dtype, bool(symmetric))), replace(q, scales=words)

    return make


@pytest.mark.parametrize(("k", "group_size"), [(384, 32), (352, 16), (61, 24)])
def test_it_dequantizes_alike(k, group_size, in_both_forms):
    q, words = in_both_forms((3, 5, k), group_size)
    assert torch.equal(ops.dequantize(q, torch.float32), ops.dequantize(words, torch.float32))
    assert torch.equal(ops.selective_dequantize(q, [2, 0]), ops.dequantize(words)[[2, 0]])


# Rows that are aligned or not, that end within a step, that have an odd number of groups, or only one.
ROWS = [(576, 32), (1312, 32), (2304, 32), (2816, 64), (2304, 128), (224, 128), (96, 128)]


@pytest.mark.parametrize("activations", ["unquantized", "fp8"])
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.gpu)], ids=str
)
def test_gemms_and_their_gradients_are_alike(dtype, activations, in_both_forms, device):
    all_sizes = [[1, 0, 1], [9, 40, 0], [300, 90, 0], [4500, 90, 900]] if device == "cuda" else [[1, 0, 1]]
    for k, group_size in ROWS:
        forms = in_both_forms((3, 72, k), group_size)
        for sizes in all_sizes:
            x = torch.randn(sum(sizes), k, device=device).to(dtype).requires_grad_()
            gradient, results = torch.randn(len(x), 72, device=device).to(dtype), []
            for q in forms:
                y = ops.grouped_gemm(x, q, torch.tensor(sizes, device=device), activations=activations)
                results.append((y, *torch.autograd.grad(y, x, gradient)))
            assert all(map(torch.equal, *results)), (k, group_size, sizes)


@pytest.mark.hopper
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("kernel", ["widening_mma", "widening_wgmma", "mixed_input", "convert_matmul"])
def test_each_kernel_reads_it_under_a_gated_activation_and_at_any_address(kernel, in_both_forms):
    for k, group_size in ROWS:
        q, words = in_both_forms((320, k), group_size)
        shifted = q.scales.new_empty(q.scales.numel() + 2)[2:].view_as(q.scales).copy_(q.scales)
        for m in (1, 16, 30, 200):
            x = torch.randn(m, k, device="cuda").bfloat16()
            expected, *results = (
                PackedWeight(each, kernel=kernel).matmul(x, activation=parse_activation("silu"))
                for each in (words, q, replace(q, scales=shifted))
            )
            assert all(map(expected.equal, results)), (k, group_size, m)


@pytest.mark.hopper
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("split", [{"max_splits": 4}, {"splits_steps": True}], ids=str)
def test_a_split_of_k_may_start_within_a_chunk_of_its_scales(split, in_both_forms):
    for k, group_size in ROWS:
        x, tiling = torch.randn(200, k, device="cuda").bfloat16(), Fp8Tiling(256, 2, 1, 12, **split)
        forms = in_both_forms((320, k), group_size)
        assert torch.equal(*(run_tiled("mixed_input", tiling, Operands(x, q)) for q in forms)), (
            k,
            group_size,
        )


@pytest.mark.parametrize(("axis", "count"), [(1, 3), (1, 4), (1, 12), (0, 2)])
def test_its_shards_are_compact_and_join_again(axis, count, in_both_forms):
    (q, words), slicing = in_both_forms((4, 384), 32), Slicing(axis, count)
    shards = [slicing.take_quantized(q, index) for index in range(count)]
    assert {shard.scales.dtype for shard in shards} == {q.scales.dtype}
    assert torch.equal(torch.cat(list(map(ops.dequantize, shards)), axis), ops.dequantize(words))
    assert torch.equal(slicing.join_quantized(shards).scales.view(torch.int32), q.scales.view(torch.int32))
