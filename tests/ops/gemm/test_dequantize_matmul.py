"""The kernel is called directly, since the table offers it only on a GPU."""

import pytest
import torch

from narrowcast import ops
from narrowcast.ops.gemm.kernels import dequantize_matmul
from narrowcast.ops.gemm.plan import Operands
from support import assert_matmul_close, exact, loop_of_matmuls

SCHEMES = [
    ("fp8", "row"),
    ("fp8", "tensor"),
    ("fp8", (128, 128)),
    ("fp6", 48),
    ("fp4", 32),
    ("nvfp4", 16),
    ("int4", 128),
    ("int4", "tensor"),
    ("int4", (128, 128)),
]


@pytest.fixture
def buffers(monkeypatch):
    """The shape of everything that the kernel dequantizes."""
    shapes = []

    def recording(function):
        def call(*arguments):
            values = function(*arguments)
            shapes.append(values.shape)
            return values

        return call

    for name in ("dequantize", "selective_dequantize"):
        monkeypatch.setattr(dequantize_matmul, name, recording(getattr(ops, name)))
    return shapes


def limit_buffer(monkeypatch, values, dtype=torch.bfloat16):
    monkeypatch.setattr(dequantize_matmul, "BUFFER_BYTES", values * dtype.itemsize)


def uneven_weight(shape, scheme, device):
    """Its rows differ in size, so that a scale taken from the wrong row or block shows."""
    sizes = torch.linspace(1, 4, torch.Size(shape[:-1]).numel()).view(*shape[:-1], 1)
    return ops.quantize((torch.randn(shape) * sizes).to(device), *scheme)


def multiply(x, q, sizes=None, bias=None):
    return dequantize_matmul.run(None, Operands(x, q, sizes, bias))


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(("n", "k", "fitting"), [(768, 256, 300), (601, 131, 256), (328, 200, 40)])
def test_a_dense_weight_is_multiplied_within_the_buffer(device, monkeypatch, buffers, scheme, n, k, fitting):
    limit_buffer(monkeypatch, fitting * k)
    q = uneven_weight((n, k), scheme, device)
    x, bias = torch.randn(5, k).bfloat16().to(device), 30 * torch.randn(n).bfloat16().to(device)
    assert_matmul_close(multiply(x, q), exact(x) @ exact(q).T)
    assert_matmul_close(multiply(x, q, bias=bias), exact(x) @ exact(q).T + bias)
    assert max(shape.numel() for shape in buffers) <= fitting * k


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(("n", "k", "fitting"), [(512, 256, 256), (328, 136, 130), (72, 64, 20)])
@pytest.mark.parametrize(
    ("rows", "sizes"), [(14, [3, 0, 5, 1, 2]), (3, [0, 1, 0, 0, 1])], ids=["all experts", "a selection"]
)
def test_experts_are_multiplied_within_the_buffer(
    device, monkeypatch, buffers, scheme, n, k, fitting, rows, sizes
):
    experts_read = min(rows, len(sizes))
    limit_buffer(monkeypatch, experts_read * fitting * k)
    q = uneven_weight((len(sizes), n, k), scheme, device)
    x = torch.randn(rows, k).bfloat16().to(device)
    y = multiply(x, q, torch.tensor(sizes, device=device))
    assert_matmul_close(y, loop_of_matmuls(exact(x), exact(q), sizes))
    assert max(shape.numel() for shape in buffers) <= experts_read * fitting * k
    assert sum(shape.numel() for shape in buffers) == experts_read * n * k


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_gradient_of_a_dense_input_is_found_within_the_buffer(device, monkeypatch, buffers, dtype):
    limit_buffer(monkeypatch, 16 * 96, dtype)
    q = uneven_weight((1001, 96), ("fp6", 32), device)
    x = torch.randn(7, 96).to(device, dtype).requires_grad_()
    y, gradient = ops.linear(x, q), torch.randn(7, 1001).to(device, dtype)
    buffers.clear()
    y.backward(gradient)
    assert_matmul_close(x.grad, exact(gradient) @ exact(q))
    assert max(shape.numel() for shape in buffers) <= 16 * 96


@pytest.mark.parametrize(
    ("n", "fitting", "widths"),
    [
        (1000, 1000, [1000]),
        (1536, 1400, [768, 768]),
        (1800, 800, [768, 768, 264]),
        (200, 70, [64, 64, 64, 8]),
        (20, 1, [8, 8, 4]),
    ],
)
def test_chunks_are_even_and_hold_whole_tiles(monkeypatch, buffers, n, fitting, widths):
    limit_buffer(monkeypatch, fitting * 32)
    multiply(torch.randn(1, 32).bfloat16(), ops.quantize(torch.randn(n, 32), "fp6"))
    assert [shape.numel() // 32 for shape in buffers] == widths


@pytest.mark.hopper
@pytest.mark.parametrize("scheme", [("fp6", "row"), ("fp8", (128, 128))], ids=str)
@pytest.mark.parametrize("rows", [3, 12])
def test_chunks_replay_in_a_graph_with_other_group_sizes(monkeypatch, scheme, rows):
    limit_buffer(monkeypatch, 5 * 64 * 128)
    q, x = uneven_weight((5, 328, 128), scheme, "cuda"), torch.randn(rows, 128).bfloat16().cuda()
    sizes, graph = torch.tensor([1, 1, 1, 0, 0]).cuda(), torch.cuda.CUDAGraph()
    multiply(x, q, sizes)
    with torch.cuda.graph(graph):
        y = multiply(x, q, sizes)
    sizes.copy_(torch.tensor([0, 0, 0, 1, 1]))
    graph.replay()
    assert_matmul_close(y, loop_of_matmuls(exact(x), exact(q), sizes.tolist()))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4096, 2048), (4, 1024, 2048)])
def test_only_one_chunk_is_held_at_a_time(monkeypatch, shape):
    limit_buffer(monkeypatch, 2**21)
    q, x = uneven_weight(shape, ("fp6", "row"), "cuda"), torch.randn(8, 2048).bfloat16().cuda()
    sizes = torch.full((4,), 2).cuda() if len(shape) == 3 else None
    multiply(x, q, sizes)  # cuBLAS keeps its workspace
    torch.cuda.reset_peak_memory_stats()
    multiply(x, q, sizes)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 1.5 * 2**22
