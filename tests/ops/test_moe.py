import pytest
import torch
import torch.nn.functional as F

from narrowcast import ops
from narrowcast.ops.routing import combine, sort_by_expert
from support import exact, relative_error


def layer(device, tokens, format="fp8", dtype=torch.bfloat16, experts=5, top_k=3):
    """Some ids are past the last expert."""
    x = torch.randn(tokens, 64, device=device).to(dtype)
    gate_up, down = (
        ops.quantize(torch.randn(experts, *shape, device=device) / 8, format)
        for shape in [(96, 64), (64, 48)]
    )
    ids = torch.rand(tokens, experts + 2, device=device).argsort()[:, :top_k]
    return x, gate_up, down, ids, torch.rand(tokens, top_k, device=device)


def expert_by_expert(x, gate_up, down, ids, weights, biases=(0, 0), rounded=lambda x: x):
    """Every expert sees every token, and the routing weights pick."""
    gate, up = (rounded(x) @ exact(gate_up).mT + biases[0]).chunk(2, dim=-1)
    outputs = rounded(F.silu(gate) * up) @ exact(down).mT + biases[1]
    return sum(y * (weights * (ids == expert)).sum(1, keepdim=True) for expert, y in enumerate(outputs))


@pytest.mark.parametrize("tokens", [0, 1, 50])
@pytest.mark.parametrize("format", ["fp8", "fp6"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 0.01), (torch.float16, 0.002), (torch.float32, 1e-5)]
)
def test_a_layer_with_biases_equals_its_experts_one_by_one(device, tokens, format, dtype, tolerance):
    x, *rest = layer(device, tokens, format, dtype)
    biases = [torch.randn(5, width, device=device).to(dtype) for width in (96, 64)]
    y = ops.moe(x, *rest, gate_up_bias=biases[0], down_bias=biases[1], activations="unquantized")
    assert (y.shape, y.dtype) == (x.shape, dtype)
    assert (
        relative_error(y, expert_by_expert(x.double(), *rest, [bias[:, None] for bias in biases])) < tolerance
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fp8_activations_are_rounded_before_each_projection(device, dtype):
    x, *rest = layer(device, 200, dtype=dtype)
    y = ops.moe(x, *rest, activations="fp8")
    expected = expert_by_expert(x, *rest, rounded=lambda x: exact(ops.quantize(x.float(), "fp8")))
    # A 16-bit rounding before the second quantization moves a few values to the next code.
    assert relative_error(y, expected) < 0.02 < relative_error(y, expert_by_expert(x.double(), *rest))


def test_the_input_and_the_routing_weights_get_their_gradients(device):
    x, gate_up, down, ids, weights = layer(device, 20, dtype=torch.float32)
    inputs = x.requires_grad_(), weights.requires_grad_()
    given = torch.autograd.grad(ops.moe(x, gate_up, down, ids, weights).square().sum(), inputs)
    expected = torch.autograd.grad(
        expert_by_expert(x.double(), gate_up, down, ids, weights).square().sum(), inputs
    )
    assert max(map(relative_error, given, expected)) < 1e-5


def test_a_negative_expert_id_is_an_error(device):
    x, gate_up, down, ids, weights = layer(device, 4)
    ids[2, 1] = -1
    with pytest.raises(IndexError, match="negative id"):
        ops.moe(x, gate_up, down, ids, weights)
        ops.check_errors()


@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(1, 8, 128), (33, 3, 4), (9001, 2, 300)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_sorting_is_stable_and_puts_foreign_slots_last(device, tokens, top_k, experts, dtype):
    ids = torch.randint(experts + 2, (tokens, top_k), dtype=dtype)
    flat = ids.flatten().tolist()
    order = sorted(range(len(flat)), key=lambda slot: min(flat[slot], experts))
    rows = {slot: row if flat[slot] < experts else -1 for row, slot in enumerate(order)}

    routes = sort_by_expert(ids.to(device), experts)

    assert routes.group_sizes.tolist() == [flat.count(expert) for expert in range(experts)]
    assert routes.token_of_row.tolist() == [slot // top_k for slot in order]
    assert routes.row_of_slot.flatten().tolist() == [rows[slot] for slot in range(len(flat))]


@pytest.mark.parametrize("width", [8, 13, 2056])
def test_combining_skips_foreign_slots_whatever_the_rows_hold(device, width):
    rows = torch.tensor([torch.nan, 1, 2, 4, torch.nan], device=device)[:, None].repeat(1, width)
    row_of_slot = torch.tensor([[3, 1], [-1, 2]], dtype=torch.int32, device=device)
    weights = torch.tensor([[0.5, 8], [torch.nan, 3]], device=device)
    assert combine(rows, row_of_slot, weights).tolist() == [[10] * width, [6] * width]
