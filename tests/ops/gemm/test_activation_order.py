import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from narrowcast import ops
from narrowcast.ops.gemm.activation_order import MAX_K, permute_columns
from narrowcast.ops.gemm.kernels.mixed_input import as_multiplied
from support import STOCK_GATES, assert_matmul_close, exact, loop_of_matmuls, relative_error


def in_activation_order(*shape, device):
    """A weight whose columns are stored shuffled, and its values."""
    q = ops.quantize(torch.randn(shape, device=device) / 8, "int4", 32)
    perm = torch.rand(*shape[:-2], shape[-1], device=device).argsort()
    stored = ops.dequantize(q, torch.float32)
    return replace(q, perm=perm.int()), stored.take_along_dim(perm.argsort().unsqueeze(-2), -1).double()


@pytest.mark.parametrize("shape", [(8, 64), (3, 8, 64)])
def test_dequantizing_restores_the_order_of_the_columns(shape, device):
    q, values = in_activation_order(*shape, device=device)
    assert torch.equal(ops.dequantize(q.to("cpu").to(device), torch.float32).double(), values)
    indexes = torch.tensor([[2, -1], [0, 2]], device=device)
    assert torch.equal(ops.selective_dequantize(q, indexes, torch.float32).double(), values[indexes])


@pytest.mark.parametrize(
    "k", [8, 21, 776, 4104, *(pytest.param(k, marks=pytest.mark.gpu) for k in (MAX_K, MAX_K + 8))]
)
@pytest.mark.parametrize("sizes", [[1], [0, 3, 0, 2], [0, 2, 1] * 50])
def test_each_row_is_permuted_in_its_own_groups_order(k, sizes, device):
    perm = torch.stack([torch.randperm(k) for _ in sizes])
    x = torch.randn(sum(sizes) + 1, k).half()
    expected = x[:-1].gather(1, perm.repeat_interleave(torch.tensor(sizes), 0))
    x, perm = x.to(device), perm.int().to(device)
    assert torch.equal(permute_columns(x, perm, torch.tensor(sizes, device=device))[:-1].cpu(), expected)
    assert torch.equal(permute_columns(x, perm[0], None), x[:, perm[0]])


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["widening_mma", pytest.param("widening_wgmma", marks=pytest.mark.hopper)])
@pytest.mark.parametrize("shape", [(4096, 8192), (130, 28672), (6, 1024, 2080)])
@pytest.mark.parametrize("m", [1, 16, 100])
def test_a_gemm_that_starts_early_waits_for_its_input(kernel, shape, m):
    q, _ = in_activation_order(*shape, device="cuda")
    inputs = torch.randn(20, m, shape[-1], device="cuda").bfloat16()
    gemm, perm = (
        partial(ops.linear, kernel=kernel),
        q.perm.expand(m, -1) if len(shape) == 2 else q.perm[[3] * m],
    )
    if len(shape) == 3:
        sizes = torch.tensor([0, 0, 0, m, 0, 0], device="cuda")
        gemm = partial(ops.grouped_gemm, group_sizes=sizes, kernel=kernel)
    expected = [gemm(x.gather(1, perm), replace(q, perm=None)) for x in inputs]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # each call reuses the last one's buffer
        replayed = [gemm(x, q) for x in inputs]
    graph.replay()
    assert all(map(torch.equal, replayed, expected))
    assert all(map(torch.equal, [gemm(x, q) for x in inputs], expected))


@pytest.mark.parametrize("sizes", [None, [4, 0, 3]])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_gemm_and_its_gradient_use_the_original_columns(sizes, compiled, device):
    q, values = in_activation_order(*([3] if sizes else []), 32, 64, device=device)
    x = torch.randn(9, 64, device=device).bfloat16().requires_grad_()
    wide, gradient = x.detach().double().requires_grad_(), torch.randn(9, 32, device=device).bfloat16()
    gemm, rest = (ops.grouped_gemm, [torch.tensor(sizes, device=device)]) if sizes else (ops.linear, [])
    y = (torch.compile(gemm, backend="aot_eager", fullgraph=True) if compiled else gemm)(x, q, *rest)
    expected = loop_of_matmuls(wide, values, sizes) if sizes else wide @ values.T
    y.backward(gradient)
    expected.backward(gradient.double())
    assert_matmul_close(y.detach(), expected.detach())
    assert_matmul_close(x.grad, wide.grad)


@pytest.mark.parametrize("sizes", [None, [4, 0, 5]])
def test_fp8_activations_meet_the_original_columns(sizes, hopper_or_cpu):
    q, _ = in_activation_order(*([3] if sizes else []), 32, 128, device=hopper_or_cpu)
    x = torch.randn(9, 128, device=hopper_or_cpu).bfloat16()
    rounded, values = exact(ops.quantize(x, "fp8")), exact(as_multiplied(q))
    gemm, rest = (ops.grouped_gemm, [torch.tensor(sizes, device=x.device)]) if sizes else (ops.linear, [])
    expected = loop_of_matmuls(rounded, values, sizes) if sizes else rounded @ values.T
    assert_matmul_close(gemm(x, q, *rest, activations="fp8"), expected)


def test_an_input_that_is_already_quantized_is_permuted_too(device):
    q, values = in_activation_order(32, 64, device=device)
    x = ops.quantize(torch.randn(5, 64, device=device), "fp8")
    assert_matmul_close(ops.linear(x, q), exact(x) @ values.T)


@pytest.mark.parametrize(("tokens", "activations", "error"), [(1, "auto", 0.01), (9, "fp8", 0.1)])
def test_each_expert_of_a_layer_has_its_own_order(tokens, activations, error, device):
    (gate_up, first), (down, second) = (in_activation_order(4, n, 64, device=device) for n in (128, 64))
    x, weights = torch.randn(tokens, 64, device=device).bfloat16(), torch.rand(tokens, 2, device=device)
    ids = torch.rand(tokens, 4, device=device).argsort()[:, :2]
    hidden = STOCK_GATES["silu"](torch.einsum("tk,tenk->ten", x.double(), first[ids]))
    expected = torch.einsum("tek,tenk,te->tn", hidden, second[ids], weights.double())
    assert relative_error(ops.moe(x, gate_up, down, ids, weights, activations=activations), expected) < error


def test_a_layers_gradients_are_in_the_original_order(device):
    (gate_up, first), (down, second) = (in_activation_order(4, n, 64, device=device) for n in (128, 64))
    x, weights = torch.randn(30, 64, device=device).bfloat16(), torch.rand(30, 2, device=device)
    ids, gradient = torch.rand(30, 4, device=device).argsort()[:, :2], torch.randn_like(x)
    inputs = x.requires_grad_(), weights.requires_grad_()
    hidden = STOCK_GATES["silu"](torch.einsum("tk,tenk->ten", x.double(), first[ids]))
    expected = torch.einsum("tek,tenk,te->tn", hidden, second[ids], weights.double())
    y = ops.moe(x, gate_up, down, ids, weights, activations="unquantized")
    gradients = (torch.autograd.grad(result, inputs, gradient) for result in (y, expected))
    assert all(error < 0.01 for error in map(relative_error, *gradients))


@pytest.mark.gpu
@pytest.mark.parametrize("permuted", [(0,), (1,), (0, 1)])
def test_a_few_tokens_are_permuted_without_a_sort(permuted, monkeypatch):
    pair = [in_activation_order(16, *shape, device="cuda")[0] for shape in ((192, 256), (256, 96))]
    pair = [q if i in permuted else replace(q, perm=None) for i, q in enumerate(pair)]
    x, weights = torch.randn(3, 256, device="cuda").bfloat16(), torch.rand(3, 2, device="cuda")
    ids = torch.tensor([[15, 0], [7, 16], [2, 7]], device="cuda")  # 16 is another rank's
    expected = ops.moe(x.cpu(), *(q.to("cpu") for q in pair), ids.cpu(), weights.cpu())
    monkeypatch.delattr(sys.modules["narrowcast.ops.moe.experts"], "sort_by_expert")
    assert relative_error(ops.moe(x, *pair, ids, weights).cpu(), expected.double()) < 0.01


@pytest.mark.gpu
def test_a_graph_replays_with_other_group_sizes():
    q, values = in_activation_order(3, 32, 64, device="cuda")
    x, sizes = torch.randn(9, 64, device="cuda").bfloat16(), torch.tensor([4, 0, 3], device="cuda")
    ops.grouped_gemm(x, q, sizes)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ops.grouped_gemm(x, q, sizes)
    sizes.copy_(torch.tensor([1, 6, 2]))
    graph.replay()
    assert_matmul_close(y, loop_of_matmuls(x.double(), values, [1, 6, 2]))
