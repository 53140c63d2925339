import copy
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import narrowcast
from narrowcast.ops.gemm.activations import GATES, GatedActivation
from support import FAMILIES, relative_error, tiny_model

FP8 = {"narrowcast": {"weights": "fp8"}}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def moe_block(model, layer=-1):
    return next(module for module in model.model.layers[layer].modules() if hasattr(module, "experts"))


def first(output):
    return output[0] if isinstance(output, tuple) else output


@pytest.mark.parametrize(
    ("family", "settings", "gate"),
    [
        ("mixtral", {}, GATES["silu"]),
        ("mixtral", {"hidden_act": "gelu"}, GATES["gelu"]),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}, GATES["gelu_tanh"]),
        ("gpt_oss", {}, GATES["gpt_oss"]),
        ("mixtral", {"hidden_act": "relu2"}, None),
        ("mixtral", {"hidden_act": "gelu_10"}, None),  # differs only beyond 10
        ("mixtral", {"hidden_act": "prelu"}, None),
    ],
)
def test_a_gate_is_fused_only_if_the_kernels_have_it(family, settings, gate):
    model = tiny_model(family, **settings)
    report = narrowcast.inject(model, FP8)
    assert moe_block(model).experts.fused_activation == gate
    assert ("the kernels do not have its gate" in str(report)) == (gate is None)


def test_a_models_own_limit_is_found():
    model = tiny_model("gpt_oss")
    moe_block(model).experts.limit = 3.5
    narrowcast.inject(model, FP8)
    assert moe_block(model).experts.fused_activation == GatedActivation("silu", 1.702, 3.5, 1, True)


@pytest.mark.parametrize(
    ("family", "attribute", "value"),
    [
        ("gpt_oss", "limit", 0.25),
        ("mixtral", "act_fn", torch.nn.GELU()),
        ("mixtral", "act_fn", torch.nn.Tanh()),
    ],
)
@torch.no_grad()
def test_a_gate_that_is_changed_after_injection_is_followed(family, attribute, value):
    early, late, tokens = tiny_model(family), tiny_model(family), torch.arange(3, 9)[None]
    setattr(moe_block(early).experts, attribute, value)
    for model in (early, late):
        narrowcast.inject(model, FP8)
    unchanged = late(tokens).logits
    setattr(moe_block(late).experts, attribute, value)
    assert torch.equal(late(tokens).logits, early(tokens).logits)
    assert not torch.equal(late(tokens).logits, unchanged)


def test_a_gate_with_a_parameter_of_its_own_is_not_fused():
    model = tiny_model()
    moe_block(model).experts.slope = torch.nn.Parameter(torch.ones(()))
    narrowcast.inject(model, FP8)
    assert moe_block(model).experts.fused_activation is None


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_the_default_dtype_changes_nothing(family):
    model = tiny_model(family)
    expected = str(narrowcast.inject(copy.deepcopy(model), FP8))
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert str(narrowcast.inject(model, FP8)) == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_llama_4_sends_each_token_to_its_own_experts_alone():
    model = tiny_model("llama4_text")
    narrowcast.inject(model, FP8)
    block, rows = pickle.loads(pickle.dumps(moe_block(model))), []
    block.experts.register_forward_hook(lambda _, inputs, output: rows.append(len(inputs[0])))
    block(torch.randn(1, 7, 64).bfloat16())
    assert rows == [7]


def test_a_block_that_only_looks_like_llama_4s_keeps_its_forward():
    model = tiny_model("llama4_text")
    block = moe_block(model)

    class Doubling(type(block)):
        def forward(self, x):
            y, logits = super().forward(x)
            return 2 * y, logits

    block.__class__ = Doubling
    assert "its block does its own routing" in str(narrowcast.inject(model, FP8))
    assert type(block) is Doubling


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_block_compiles_whole(device, family):
    model = tiny_model(family).to(device)
    narrowcast.inject(model, {"narrowcast": {"weights": "fp4", "group_size": 16}})
    block, x = moe_block(model), torch.randn(2, 5, 64, device=device).bfloat16()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    assert torch.equal(first(compiled(x)), first(block(x)))


@pytest.mark.parametrize("settings", [{}, {"hidden_act": "relu2"}], ids=str)
@pytest.mark.parametrize("rules", [{}, {"re:.*gate_up_proj": None}], ids=["all", "down only"])
@torch.no_grad()
def test_one_compilation_serves_every_layer_and_every_number_of_tokens(device, settings, rules):
    model = tiny_model("qwen2_moe", **settings).to(device)
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8", "group_size": [128, 128], "rules": rules}})
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda block, x: block(x), fullgraph=True, backend=counter)
    for layer, tokens in ((0, 3), (1, 700)):
        block, x = moe_block(model, layer), torch.randn(1, tokens, 64, device=device).bfloat16()
        torch._dynamo.mark_dynamic(x, 1)
        assert torch.equal(compiled(block, x), block(x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss", "llama4_text"])
def test_a_compiled_block_passes_the_same_gradients(device, family):
    model = tiny_model(family, torch.float32).to(device)
    narrowcast.inject(model, FP8)
    block, x = moe_block(model), torch.randn(2, 5, 64, device=device, requires_grad=True)
    clone = copy.deepcopy(block)

    def gradients(forward, module):
        trainable = [x, *(p for p in module.parameters() if p.requires_grad)]
        return torch.autograd.grad(first(forward(x)).square().sum(), trainable)

    given = gradients(torch.compile(clone, fullgraph=True, backend="aot_eager"), clone)
    assert max(map(relative_error, given, gradients(block, block))) < 1e-5
