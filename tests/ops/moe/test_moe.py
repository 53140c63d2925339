import pytest
import torch

from narrowcast import ops
from narrowcast.ops.gemm.activations import GATES, POLYNOMIALS
from narrowcast.ops.moe import combine, dispatch, sort_by_expert
from support import STOCK_GATES, drawn_once, exact, relative_error

TOLERANCES = [(torch.bfloat16, 0.01), (torch.float16, 0.002), (torch.float32, 1e-5)]


@drawn_once
def layer(
    device, tokens, format="fp8", dtype=torch.bfloat16, experts=5, top_k=3, sizes=(64, 48), group_size=None
):
    """Some ids are past the last expert."""
    hidden, intermediate = sizes
    x = torch.randn(tokens, hidden, device=device).to(dtype)
    gate_up, down = (
        ops.quantize(torch.randn(experts, *shape, device=device) / 8, format, group_size)
        for shape in [(2 * intermediate, hidden), (hidden, intermediate)]
    )
    ids = torch.rand(tokens, experts + 2, device=device).argsort()[:, :top_k]
    return x, gate_up, down, ids, torch.rand(tokens, top_k, device=device)


def expert_by_expert(
    x, gate_up, down, ids, weights, biases=(0, 0), rounded=lambda x: x, gate="silu", scale_inputs=False
):
    """Every expert sees every token, and the routing weights pick."""
    chosen = ids == torch.arange(gate_up.shape[0], device=x.device)[:, None, None]
    shares = (weights * chosen).sum(2, keepdim=True)
    both = rounded(x * shares if scale_inputs else x) @ exact(gate_up).mT + biases[0]
    outputs = rounded(STOCK_GATES[gate](both)) @ exact(down).mT + biases[1]
    return (outputs * (chosen.any(2, keepdim=True) if scale_inputs else shares)).sum(0)


def random_biases(x, gate_up, down):
    biases = [torch.randn(q.shape[:2], device=x.device).to(x.dtype) for q in (gate_up, down)]
    return {"gate_up_bias": biases[0], "down_bias": biases[1]}, [bias[:, None] for bias in biases]


@pytest.mark.parametrize("tokens", [0, 1, 50])
@pytest.mark.parametrize("sizes", [(64, 48), (72, 44), (13, 7)], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
def test_a_layer_with_biases_equals_its_experts_one_by_one(device, tokens, sizes, dtype, tolerance):
    x, *rest = layer(device, tokens, dtype=dtype, sizes=sizes)
    options, biases = random_biases(x, *rest[:2])
    y = ops.moe(x, *rest, **options, activations="unquantized")
    assert (y.shape, y.dtype) == (x.shape, dtype)
    assert relative_error(y, expert_by_expert(x.double(), *rest, biases)) < tolerance


@pytest.mark.parametrize("tokens", [1, 3, 9, 300])
@pytest.mark.parametrize("format", ["fp8", "fp8_e5m2", "fp6", "fp6_e2m3", "fp4", "int4", "nvfp4"])
@pytest.mark.parametrize(("gate", "scale_inputs"), [*((gate, False) for gate in GATES), ("silu", True)])
def test_every_gate_is_right_in_every_format_and_the_same_each_time(
    device, tokens, format, gate, scale_inputs
):
    x, *rest = layer(device, tokens, format, torch.float16, experts=20, sizes=(256, 192))
    options, biases = random_biases(x, *rest[:2])
    options |= {"gate": gate, "scale_inputs": scale_inputs, "activations": "unquantized"}
    y = ops.moe(x * 2, *rest, **options)
    expected = expert_by_expert(x.double() * 2, *rest, biases, gate=gate, scale_inputs=scale_inputs)
    assert relative_error(y, expected) < 0.002
    assert torch.equal(y, ops.moe(x * 2, *rest, **options))


@pytest.mark.parametrize("name", POLYNOMIALS)
def test_the_kernels_formula_gives_each_activation(name):
    g = torch.linspace(-30, 30, 60001, dtype=torch.float64)
    *_, linear, cubic, quintic = GATES[name].fields(2)
    square = g.square().clamp(max=49)
    given = g / (1 + torch.exp2(g * (linear + square * cubic + square**2 * quintic)))
    assert (given - STOCK_GATES[name](torch.cat([g, torch.ones_like(g)]))).abs().max() < 2.6e-5


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("scale_inputs", [False, True])
def test_any_function_can_be_the_gate(device, tokens, scale_inputs):
    x, *rest = layer(device, tokens, sizes=(64, 64))
    y = ops.moe(x, *rest, gate=STOCK_GATES["gelu"], scale_inputs=scale_inputs)
    assert (
        relative_error(y, expert_by_expert(x.double(), *rest, gate="gelu", scale_inputs=scale_inputs)) < 0.01
    )


@pytest.mark.parametrize("tokens", [1, 5, 400])
@pytest.mark.parametrize("gate", ["silu", "gpt_oss"])
def test_a_nan_stays_in_its_token(device, tokens, gate):
    x, gate_up, down, ids, weights = layer(device, tokens, sizes=(64, 64))
    x[0, 3] = torch.nan
    y = ops.moe(x, gate_up, down, ids % 5, weights, gate=gate)
    assert y[0].isnan().all() and y[1:].isfinite().all()


@pytest.mark.parametrize("tokens", [1, 400])
def test_a_token_with_only_foreign_experts_gives_zeros(device, tokens):
    x, gate_up, down, ids, weights = layer(device, tokens, sizes=(64, 64))
    options, _ = random_biases(x, gate_up, down)
    ids[0], weights[0] = 2**40, torch.nan
    inputs = [tensor.requires_grad_() for tensor in (x, weights, *options.values())]
    y = ops.moe(x, gate_up, down, ids, weights, **options)
    gradients = torch.autograd.grad(y.sum(), inputs)
    assert not any(tensor[0].any() for tensor in (y, *gradients[:2]))
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("intermediate", [272, 320])
def test_block_scaled_weights_get_activations_with_a_scale_per_128(device, intermediate):
    x, *rest = layer(device, 200, sizes=(384, intermediate), group_size=(128, 128))
    x[:, 5] = 3e4  # under one scale to a row, this would flush the other columns
    rest[0].codes[..., 5] = 0
    expected = expert_by_expert(x, *rest, rounded=lambda x: exact(ops.quantize(x.float(), "fp8", 128)))
    assert relative_error(ops.moe(x, *rest, activations="fp8"), expected) < 0.02


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gate": "gleu"}, "did you mean 'gelu'"),
        ({"gate": torch.relu}, "the gate makes 96 values"),
        ({"down": (5, 64, 40)}, "twice the 40 inputs"),
        ({"gate_up": (5, 96, 80)}, r"x must be \[tokens, 80\]"),
    ],
)
def test_a_layer_that_does_not_fit_together_is_refused(device, change, message):
    given = dict(
        zip(("x", "gate_up", "down", "expert_ids", "routing_weights"), layer(device, 2), strict=True)
    )
    for name, value in change.items():
        given[name] = value if name == "gate" else ops.quantize(torch.ones(value, device=device), "fp8")
    with pytest.raises(ValueError, match=message):
        ops.moe(**given)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fp8_activations_are_rounded_before_each_projection(device, dtype):
    x, *rest = layer(device, 200, dtype=dtype)
    y = ops.moe(x, *rest, activations="fp8")
    expected = expert_by_expert(x, *rest, rounded=lambda x: exact(ops.quantize(x.float(), "fp8")))
    # A 16-bit rounding before the second quantization moves a few values to the next code.
    assert relative_error(y, expected) < 0.02 < relative_error(y, expert_by_expert(x.double(), *rest))


@pytest.mark.parametrize("tokens", [1, 20, 300])
def test_needing_gradients_does_not_change_the_result(device, tokens):
    x, *rest = layer(device, tokens, sizes=(64, 64))
    assert torch.equal(ops.moe(x, *rest), ops.moe(x.requires_grad_(), *rest))


@pytest.mark.parametrize("scale_inputs", [False, True])
def test_biases_and_a_router_that_reads_the_input_get_their_gradients(device, scale_inputs):
    x, gate_up, down, ids, _ = layer(device, 20, dtype=torch.float32)
    options, _ = random_biases(x, gate_up, down)
    inputs = [tensor.requires_grad_() for tensor in (x, *options.values())]
    y = ops.moe(x, gate_up, down, ids, x[:, :3].sigmoid(), **options, scale_inputs=scale_inputs)
    biases = [bias[:, None] for bias in options.values()]
    expected = expert_by_expert(
        x.double(), gate_up, down, ids, x[:, :3].sigmoid(), biases, scale_inputs=scale_inputs
    )
    gradients = (torch.autograd.grad(result.square().sum(), inputs) for result in (y, expected))
    assert max(map(relative_error, *gradients)) < 1e-5


def differentiable_layer(device, tokens, **options):
    """The inputs that get gradients, the layer as a function of them, and the same expert by expert."""
    x, gate_up, down, ids, weights = layer(device, tokens, **options)
    inputs = [t.requires_grad_() for t in (x, weights, *random_biases(x, gate_up, down)[0].values())]

    def given(x, weights, first, second):
        options = {"gate_up_bias": first, "down_bias": second, "activations": "unquantized"}
        return ops.moe(x, gate_up, down, ids, weights, **options)

    def expected(x, weights, *biases):
        return expert_by_expert(x.double(), gate_up, down, ids, weights, [bias[:, None] for bias in biases])

    return inputs, given, expected


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 3), (40, 1), (20, 3)])
@pytest.mark.parametrize("sizes", [(128, 64), (72, 44)], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
def test_a_layer_of_any_shape_gives_every_gradient(device, tokens, top_k, sizes, dtype, tolerance):
    inputs, *layers = differentiable_layer(device, tokens, dtype=dtype, top_k=top_k, sizes=sizes)
    gradient = torch.randn_like(inputs[0])
    gradients = (torch.autograd.grad(run(*inputs), inputs, gradient) for run in layers)
    assert all(error < tolerance for error in map(relative_error, *gradients))


@pytest.mark.parametrize("which", range(4), ids=["x", "weights", "gate_up_bias", "down_bias"])
def test_any_one_input_can_be_alone_in_needing_a_gradient(device, which):
    inputs, *layers = differentiable_layer(device, 20, dtype=torch.float32, sizes=(13, 7))
    inputs = [tensor.requires_grad_(i == which) for i, tensor in enumerate(inputs)]
    gradients = (torch.autograd.grad(run(*inputs).sum(), inputs[which])[0] for run in layers)
    assert relative_error(*gradients) < 1e-5


def test_a_layers_gradients_can_be_differentiated_again(device):
    inputs, *layers = differentiable_layer(device, 20, dtype=torch.float32)

    def second_order(run):
        first = torch.autograd.grad(run(*inputs).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)

    assert all(error < 1e-5 for error in map(relative_error, *map(second_order, layers)))


def test_a_compiled_layer_gives_every_gradient(device):
    torch.compiler.reset()
    inputs, given, expected = differentiable_layer(device, 20, dtype=torch.float32)
    layers = torch.compile(given, fullgraph=True, backend="aot_eager"), expected
    gradients = (torch.autograd.grad(run(*inputs).square().sum(), inputs) for run in layers)
    assert max(map(relative_error, *gradients)) < 1e-5


@pytest.mark.parametrize("tokens", [1, 4])
def test_a_negative_expert_id_is_an_error(device, tokens):
    x, gate_up, down, ids, weights = layer(device, tokens, sizes=(64, 64))
    ids[-1, 1] = -1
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

    group_sizes, token_of_row, row_of_slot = sort_by_expert(ids.to(device), experts)

    assert group_sizes.tolist() == [flat.count(expert) for expert in range(experts)]
    assert token_of_row.tolist() == [slot // top_k for slot in order]
    assert row_of_slot.flatten().tolist() == [rows[slot] for slot in range(len(flat))]


@pytest.mark.parametrize("width", [13, 400])
@pytest.mark.parametrize("quantized", [False, True])
def test_dispatch_puts_each_token_in_the_rows_of_its_slots(device, width, quantized):
    x = torch.randn(3, width, device=device)
    x = ops.quantize(x, "fp8", 128) if quantized else x
    row_of_slot = torch.tensor([[4, 0], [-1, 1], [2, 3]], dtype=torch.int32, device=device)
    assert torch.equal(exact(dispatch(x, row_of_slot))[:5], exact(x)[[0, 1, 2, 2, 0]])


@pytest.mark.parametrize("width", [8, 13, 2056])
def test_combining_skips_foreign_slots_whatever_the_rows_hold(device, width):
    rows = torch.tensor([torch.nan, 1, 2, 4, torch.nan], device=device)[:, None].repeat(1, width)
    row_of_slot = torch.tensor([[3, 1], [-1, 2]], dtype=torch.int32, device=device)
    weights = torch.tensor([[0.5, 8], [torch.nan, 3]], device=device)
    assert combine(rows, row_of_slot, weights).tolist() == [[10] * width, [6] * width]
