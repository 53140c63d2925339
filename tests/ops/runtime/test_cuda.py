"""What only a GPU has: streams, graphs, deferred errors and room for more than 2^31 values."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from narrowcast import ops
from support import as_the_kernel_sees, assert_matmul_close, exact

pytestmark = pytest.mark.gpu


def randn(*shape, device="cuda"):
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def replayable(function):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@pytest.mark.hopper
@pytest.mark.parametrize(
    "kernel", ["widening_mma", "widening_wgmma", "fp8_wgmma", "fp8_promoting", "dequantize_matmul"]
)
@pytest.mark.parametrize("rows", [3, 300])
def test_a_graph_replays_with_other_group_sizes(kernel, rows):
    x, q = randn(rows, 2048), ops.quantize(randn(4, 136, 2048), "fp8")
    sizes = torch.tensor([1, 1, 1, 0], device="cuda")
    graph, y = replayable(lambda: ops.grouped_gemm(x, q, sizes, kernel=kernel))
    for other in ([0, 0, 0, rows], [rows - 2, 0, 1, 0], [0, 0, 0, 0]):
        sizes.copy_(torch.tensor(other))
        graph.replay()
        assert torch.equal(y, ops.grouped_gemm(x, q, sizes, kernel=kernel))


@pytest.mark.parametrize("format", ["fp8", "fp6"])
@pytest.mark.parametrize("tokens", [1, 9, 300])
def test_a_graph_of_a_whole_layer_replays_with_another_routing(format, tokens):
    x, weights, ids = randn(tokens, 64), randn(tokens, 2), torch.randint(8, (tokens, 2), device="cuda")
    gate_up, down = ops.quantize(randn(8, 128, 64), format), ops.quantize(randn(8, 64, 64), format)
    graph, y = replayable(lambda: ops.moe(x, gate_up, down, ids, weights))
    ids.random_(10)
    graph.replay()
    assert torch.equal(y, ops.moe(x, gate_up, down, ids, weights))


@pytest.mark.hopper
def test_a_graph_of_a_layers_backward_pass_replays_with_another_routing():
    inputs = randn(50, 128), randn(50, 2), randn(8, 128)
    gate_up, down = (ops.quantize(randn(8, n, 128), "fp6") for n in (256, 128))
    ids = torch.randint(8, (50, 2), device="cuda")

    def gradients():
        x, weights, bias = (t.detach().requires_grad_() for t in inputs)
        y = ops.moe(x, gate_up, down, ids, weights, down_bias=bias)
        return torch.autograd.grad(y.sum(), (x, weights, bias))

    graph, replayed = replayable(gradients)
    ids.random_(10)
    graph.replay()
    assert all(map(torch.equal, replayed, gradients()))


@pytest.mark.hopper
@pytest.mark.parametrize(("tokens", "launches"), [(1, 3), (20, 5), (500, 7)])
def test_a_layer_is_a_handful_of_our_own_launches(tokens, launches):
    routing = torch.randint(8, (tokens, 2), device="cuda"), randn(tokens, 2)
    arguments = randn(tokens, 256), *(ops.quantize(randn(8, n, 256), "fp8") for n in (512, 256)), *routing
    biases = {"gate_up_bias": randn(8, 512), "down_bias": randn(8, 256)}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ops.moe(*arguments, gate="gpt_oss", **biases)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert len(names) == launches and all("narrowcast" in name for name in names)


def test_ops_are_ordered_on_the_current_stream():
    source, sizes = randn(2, 128, 128), torch.tensor([100, 28], device="cuda")

    def work(x):
        q = ops.quantize(x, "fp8")
        return ops.grouped_gemm(ops.dequantize(q)[0], q, sizes)

    expected, x = work(source), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # an op on any other stream would overtake the copy
        y = work(x.copy_(source))
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


@pytest.mark.hopper
@pytest.mark.parametrize("kernel", ["widening_mma", "widening_wgmma", "fp8_wgmma"])
def test_a_kernel_can_be_a_threads_first_cuda_call(kernel):
    x, q = randn(20, 256), ops.quantize(randn(64, 256), "fp8")
    expected = ops.linear(x, q, kernel=kernel)
    with ThreadPoolExecutor() as pool:
        assert torch.equal(pool.submit(ops.linear, x, q, kernel=kernel).result(), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_ops_run_on_their_tensors_device_when_it_is_not_current():
    x = randn(128, 128, device="cuda:1")
    q = ops.quantize(x, "fp8")
    assert_matmul_close(ops.linear(x, q), F.linear(*as_the_kernel_sees(x, q)))
    assert torch.cuda.current_device() == 0


def test_a_device_error_is_raised_once_by_the_next_op():
    q = ops.quantize(randn(4, 64), "fp8")
    y = ops.selective_dequantize(q, [1, 9])
    assert y[0].isfinite().all() and y[1].isnan().all()
    with pytest.raises(IndexError, match="earlier call"):
        ops.dequantize(q)
    assert torch.equal(ops.dequantize(q)[1], y[0])


@pytest.mark.large
@pytest.mark.parametrize("scheme", [("fp8", "row"), ("fp6", 128), ("fp8", (128, 128))], ids=str)
def test_the_last_of_64_large_experts_is_right(scheme):
    weights = randn(64, 14336, 4096)
    q, last = ops.quantize(weights, *scheme), ops.quantize(weights[-1], *scheme)
    del weights
    assert torch.equal(q.codes[-1], last.codes) and torch.equal(q.scales[-1], last.scales)
    assert torch.equal(ops.dequantize(q)[-1], ops.dequantize(last))
    assert torch.equal(ops.selective_dequantize(q, [63])[0], ops.dequantize(last))
    x = randn(20, 4096)
    y = ops.grouped_gemm(x, q, torch.tensor([0] * 63 + [20], device="cuda"))
    assert_matmul_close(y, as_the_kernel_sees(x, q)[0] @ exact(last).T)


@pytest.mark.large
@pytest.mark.parametrize("group_size", ["row", 128])
def test_the_end_of_a_vector_of_over_two_billion_values_is_right(group_size):
    x = randn(2**31 + 133)
    x[-1] = 100
    tail = ops.dequantize(ops.quantize(x[2**31 :], "fp6", group_size))
    assert torch.equal(ops.dequantize(ops.quantize(x, "fp6", group_size))[2**31 :], tail)
