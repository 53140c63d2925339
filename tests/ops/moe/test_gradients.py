import pytest
import torch
from torch.utils.checkpoint import checkpoint

from narrowcast import ops
from narrowcast.ops.gemm import DenseWeight, LoraWeight, LowRank, PackedWeight, TrainedWeight, packed
from narrowcast.ops.gemm.activations import GATES, activate
from narrowcast.ops.gemm.kernels import dequantize_matmul
from narrowcast.ops.gemm.plan import GemmPlan
from narrowcast.ops.moe import Experts, run_experts
from support import STOCK_GATES, assert_matmul_close, exact, loop_of_matmuls, relative_error

EXPERTS, HIDDEN, INTERMEDIATE, IDLE = 5, 128, 64, 2
SHAPES = (EXPERTS, 2 * INTERMEDIATE, HIDDEN), (EXPERTS, HIDDEN, INTERMEDIATE)


def leaf(*shape, device, size=1.0, dtype=torch.bfloat16):
    return (size * torch.randn(shape)).to(device, dtype).requires_grad_()


def routed_tokens(device, tokens=60):
    """One expert gets none, and some slots are another rank's."""
    ids = torch.rand(tokens, EXPERTS + 1, device=device).argsort()[:, :3]
    return (
        leaf(tokens, HIDDEN, device=device),
        ids.masked_fill(ids == IDLE, 99),
        leaf(tokens, 3, device=device),
    )


def dense_layer(x, gate_up, down, ids, weights):
    shares = (weights.double() * (ids == torch.arange(EXPERTS, device=x.device)[:, None, None])).sum(2, True)
    return (STOCK_GATES["silu"](x.double() @ gate_up.double().mT) @ down.double().mT * shares).sum(0)


def gradients_agree(y, expected, inputs, tolerance):
    gradient = torch.randn_like(y)
    given, wanted = (torch.autograd.grad(result, inputs, gradient.to(result)) for result in (y, expected))
    assert max(map(relative_error, (y, *given), (expected, *wanted))) < tolerance
    return given


@pytest.mark.parametrize("format", ["fp8", "fp8_e5m2", "fp6", "fp6_e2m3", "fp4", "int4"])
def test_a_frozen_layer_passes_gradients_and_keeps_no_weight_for_them(device, format):
    x, ids, weights = routed_tokens(device)
    frozen, saved = [ops.quantize(torch.randn(shape, device=device) / 8, format) for shape in SHAPES], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        y = ops.moe(x, *frozen, ids, weights, activations="unquantized")
    assert max(saved) == x.numel()
    gradients_agree(y, dense_layer(x, *map(exact, frozen), ids, weights), (x, weights), 0.01)


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpointed", "reentrant"])
def test_the_backward_pass_of_a_frozen_layer_repeats_only_the_up_gemm(device, monkeypatch, reentrant):
    x, ids, weights = routed_tokens(device)
    frozen = [ops.quantize(torch.randn(shape, device=device) / 8, "fp6") for shape in SHAPES]

    def block(x):
        return x + ops.moe(x.tanh(), *frozen, ids, weights)

    y = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
    expected, gradient = x + dense_layer(x.tanh(), *map(exact, frozen), ids, weights), torch.randn_like(y)
    gemms, transposed = [], []
    run, input_gradient = GemmPlan.run, packed.input_gradient
    monkeypatch.setattr(GemmPlan, "run", lambda plan, of: gemms.append(of.weight.shape) or run(plan, of))
    monkeypatch.setattr(
        packed,
        "input_gradient",
        lambda y, q, sizes: transposed.append(q.shape) or input_gradient(y, q, sizes),
    )
    y.backward(gradient)

    up, down = SHAPES
    assert gemms == ([up, down, up] if reentrant else [up])  # that kind reruns the whole block
    assert transposed == [down, up]
    wanted = torch.autograd.grad(expected, (x, weights), gradient.double())
    assert max(map(relative_error, (y, x.grad, weights.grad), (expected, *wanted))) < 0.01


@pytest.mark.parametrize("rank", [3, 8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_adapters_act_as_if_added_to_the_weights(device, rank, dtype):
    x, ids, weights = routed_tokens(device)
    frozen = [ops.quantize(torch.randn(shape, device=device) / 8, "fp6") for shape in SHAPES]
    options = {"device": device, "size": 0.2, "dtype": dtype}
    adapters = [LowRank(leaf(e, rank, k, **options), leaf(e, rank, n, **options)) for e, n, k in SHAPES]
    halves = [LoraWeight(PackedWeight(q, "unquantized"), ab) for q, ab in zip(frozen, adapters, strict=True)]
    merged = [exact(q) + b.double().mT @ a.double() for q, (a, b) in zip(frozen, adapters, strict=True)]

    y, inputs = (
        run_experts(x, Experts(*halves, GATES["silu"]), ids, weights),
        (*adapters[0], *adapters[1], x, weights),
    )
    given = gradients_agree(y, dense_layer(x, *merged, ids, weights), inputs, 0.012)
    assert not any(gradient[IDLE].any() for gradient in given[:4])


def test_a_layer_trained_in_fp8_gets_every_gradient(hopper_or_cpu):
    x, ids, weights = routed_tokens(hopper_or_cpu, 300)
    values = [leaf(*shape, device=x.device, size=0.1) for shape in SHAPES]
    y = run_experts(x, Experts(*map(TrainedWeight, values), GATES["silu"]), ids, weights)
    given = gradients_agree(y, dense_layer(x, *values, ids, weights), (*values, x, weights), 0.08)
    assert not given[0][IDLE].any() and not given[1][IDLE].any()


def test_a_layer_trained_in_fp8_gives_the_same_bits_without_gradients(hopper_or_cpu):
    x, ids, weights = routed_tokens(hopper_or_cpu)
    layer = Experts(*(TrainedWeight(leaf(*shape, device=x.device)) for shape in SHAPES), GATES["silu"])
    y = run_experts(x, layer, ids, weights)
    with torch.no_grad():
        assert torch.equal(run_experts(x, layer, ids, weights), y)


KINDS = {
    "packed": lambda q, values, adapter: PackedWeight(q, "unquantized"),
    "dense": lambda q, values, adapter: DenseWeight(values),
    "lora": lambda q, values, adapter: LoraWeight(PackedWeight(q, "unquantized"), adapter),
}


@pytest.mark.parametrize("kinds", [("packed", "dense"), ("packed", "lora"), ("lora", "packed")], ids=str)
def test_weights_of_different_kinds_make_one_layer_eager_or_compiled(device, kinds):
    torch.compiler.reset()
    x, ids, weights = routed_tokens(device)
    halves, exact_halves, inputs = [], [], [x, weights]
    for kind, (e, n, k) in zip(kinds, SHAPES, strict=True):
        q = ops.quantize(torch.randn(e, n, k, device=device) / 8, "fp6")
        values, a, b = (leaf(e, *shape, device=device, size=0.1) for shape in [(n, k), (8, k), (8, n)])
        halves.append(KINDS[kind](q, values, LowRank(a, b)))
        exact_halves.append(
            values if kind == "dense" else exact(q) + (kind == "lora") * b.double().mT @ a.double()
        )
        inputs += {"packed": [], "dense": [values], "lora": [a, b]}[kind]
    arguments = x, Experts(*halves, GATES["silu"]), ids, weights
    compiled = torch.compile(run_experts, fullgraph=True, backend="aot_eager")

    gradients_agree(compiled(*arguments), dense_layer(x, *exact_halves, ids, weights), inputs, 0.012)
    with torch.no_grad():
        y = run_experts(*arguments)
        assert relative_error(y, dense_layer(x, *exact_halves, ids, weights)) < 0.012
        assert relative_error(compiled(*arguments), y) < 0.005


@pytest.mark.parametrize("name", GATES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.007), (torch.float32, 1e-4)])
@pytest.mark.parametrize("order", [1, 2])
def test_a_gate_of_its_own_has_the_stock_gates_gradient(device, name, dtype, tolerance, order):
    both = leaf(37, 80, device=device, size=4, dtype=dtype)
    y, expected = activate(both, GATES[name]), STOCK_GATES[name](both.double())
    if order == 2:
        y, expected = (torch.autograd.grad(v.sum(), both, create_graph=True)[0] for v in (y, expected))
    gradients_agree(y, expected, (both,), order * tolerance)


@pytest.mark.parametrize("name", GATES)
def test_a_compiled_gate_rounds_as_the_eager_one_does(device, name):
    torch.compiler.reset()
    both = leaf(37, 80, device=device, size=4)
    y = torch.compile(activate, fullgraph=True)(both, GATES[name])  # Inductor would fuse a gate that it saw
    assert torch.equal(y, activate(both, GATES[name]))
    gradients_agree(y, STOCK_GATES[name](both.double()), (both,), 0.007)


@pytest.mark.parametrize("sizes", [[1, 7, 8, 17], [5, 0, 17, 0], [0, 0, 0, 0]], ids=str)
@pytest.mark.parametrize("buffer_values", [2**20, 4 * 40 * 64])
def test_a_grouped_inputs_gradient_is_right_in_chunks_too(device, monkeypatch, sizes, buffer_values):
    monkeypatch.setattr(dequantize_matmul, "GRADIENT_BUFFER_BYTES", 2 * buffer_values)
    # No kernel of ours takes groups of 16.
    q, x = ops.quantize(torch.randn(4, 136, 64, device=device), "fp6", 16), leaf(35, 64, device=device)
    ops.grouped_gemm(x, q, torch.tensor(sizes, device=device)).sum().backward()
    assert_matmul_close(x.grad, loop_of_matmuls(exact(x.new_ones(35, 136)), exact(q).mT, sizes))


@pytest.mark.parametrize("sizes", [[1, 7, 8, 17], [5, 0, 17, 0]], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_an_unquantized_weight_ignores_the_rows_past_the_last_group(device, sizes, transposed):
    x, stored = leaf(35, 64, device=device), leaf(4, 64, 64, device=device)
    weight, poisoned = stored.mT if transposed else stored, x + 0
    poisoned[sum(sizes) :] = torch.nan
    y = DenseWeight(weight).matmul(poisoned, torch.tensor(sizes, device=device))
    gradients_agree(y, loop_of_matmuls(x.double(), weight.double(), sizes), (x, stored), 0.004)


def test_a_frozen_layers_routing_weights_get_a_gradient_that_fp16_could_not_hold(device):
    up, down = (ops.quantize(torch.zeros(shape, device=device), "fp6") for shape in SHAPES)
    x, bias = (torch.ones(rows, HIDDEN, dtype=torch.float16, device=device) for rows in (3, EXPERTS))
    weights = torch.full((3, 1), 0.5, device=device, requires_grad=True)
    ops.moe(x, up, down, torch.arange(3, device=device)[:, None], weights, down_bias=bias).backward(4096 * x)
    assert (weights.grad == 4096 * HIDDEN).all()
