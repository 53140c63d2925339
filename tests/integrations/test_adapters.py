"""The oracle is stock PEFT on the stock model, which holds the quantized model's rounded weights."""

import copy

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import narrowcast
from narrowcast.generation import Generator
from support import (
    FAMILIES,
    assert_unchanged,
    load_rounded_weights,
    quantized_names,
    relative_error,
    snapshot,
    tiny_model,
)

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
FP6 = {"weights": "fp6"}
TOKENS = torch.arange(3, 39).view(2, 18)
FP32_ERROR = 1e-4


def lora(**options):
    """Its B is random, and not zero as usual, so that A has a gradient and a mistake shows."""
    usual = {"r": 4, "lora_alpha": 6, "target_modules": ["o_proj"], "target_parameters": EXPERTS}
    return peft.LoraConfig(**usual | {"init_lora_weights": False, "task_type": "CAUSAL_LM"} | options)


def quantized_and_stock(device, family="qwen3_moe", block=FP6, dtype=torch.float32, **settings):
    model, stock = (tiny_model(family, dtype, **settings).to(device) for _ in range(2))
    narrowcast.inject(model, {"narrowcast": {"activations": "unquantized", **block}})
    if dtype == torch.float32:
        stock.set_experts_implementation("eager")
    return model, load_rounded_weights(stock, model)


def adapted_pair(device, family="qwen3_moe", block=FP6, dtype=torch.float32, **options):
    """The same seed gives the same adapters only if they are made in the same shapes and order."""
    pair = []
    for maker, model in zip(
        (narrowcast, peft), quantized_and_stock(device, family, block, dtype), strict=True
    ):
        torch.manual_seed(1)
        pair.append(maker.get_peft_model(model, lora(**options)).eval())
    return pair


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits


def gradients(model):
    tokens = TOKENS.to(model.device)
    model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_same_logits(model, expected):
    assert relative_error(logits(model), logits(expected)) < FP32_ERROR


def assert_same_gradients(model, stock):
    given, expected = gradients(model), gradients(stock)
    assert given.keys() == expected.keys()
    for name, gradient in expected.items():
        assert gradient.any() and relative_error(given[name], gradient) < FP32_ERROR, name


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_trains_saves_loads_and_merges_as_on_the_dequantized_model(device, family, tmp_path):
    model, stock = adapted_pair(device, family)
    assert_same_logits(model, stock)
    assert_same_gradients(model, stock)

    model.eval().save_pretrained(tmp_path / "ours")
    stock.eval().save_pretrained(tmp_path / "stock")
    quantized, plain = quantized_and_stock(device, family)
    assert relative_error(logits(plain), logits(stock)) > 0.1
    loaded_by_stock = peft.PeftModel.from_pretrained(plain, tmp_path / "ours", strict_adapter_check="error")
    assert_same_logits(loaded_by_stock, stock)
    assert_same_logits(narrowcast.load_adapter(quantized, tmp_path / "stock"), stock)

    merged, merged_by_stock = model.merge_and_unload(), loaded_by_stock.merge_and_unload()
    assert_unchanged(merged, snapshot(merged_by_stock))
    assert_same_logits(merged, stock)


@pytest.mark.parametrize("weights", ["fp8", "fp8_e5m2", "fp6", "fp6_e2m3", "fp4", "int4"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_adapters_below_frozen_layers_get_their_gradients_under_checkpointing(device, weights, reentrant):
    model, stock = adapted_pair(device, block={"weights": weights})
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_gradients(model, stock)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize(
    ("unquantized", "targets"),
    [
        ("down_proj", EXPERTS),
        ("gate_up_proj", EXPERTS),
        ("down_proj", EXPERTS[:1]),
        ("down_proj", EXPERTS[1:]),
    ],
)
def test_one_weight_of_the_two_may_be_unquantized_or_without_an_adapter(device, family, unquantized, targets):
    block = FP6 | {"rules": {rf"re:.*\.experts\.{unquantized}": None}}
    assert_same_gradients(*adapted_pair(device, family, block, target_parameters=targets))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"target_modules": "all-linear", "target_parameters": None}),
        ("deepseek_v3", {"target_modules": ["gate_proj", "up_proj", "down_proj"], "target_parameters": None}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3"], "target_parameters": None}),
        ("qwen3_moe", {"use_rslora": True, "rank_pattern": {"down_proj": 9}, "lora_alpha": 4}),
        ("qwen3_moe", {"target_parameters": ["layers.1.mlp.experts.down_proj"]}),
        ("qwen3_moe", {"modules_to_save": ["lm_head"], "r": 8, "lora_alpha": 8}),
    ],
)
def test_pefts_options_mean_what_they_do_on_the_stock_model(device, family, options):
    model, stock = adapted_pair(device, family, **options)
    assert any("experts.lora_A" in name for name, _ in model.named_parameters())
    assert_same_gradients(model, stock)


def test_in_bf16_an_experts_adapter_is_within_rounding_of_exact_arithmetic(device):
    """One layer with fixed routing, since in a model rounding may change a router's choice."""
    model, _ = adapted_pair(device, dtype=torch.bfloat16)
    _, stock = adapted_pair(device)
    load_rounded_weights(stock, model).load_state_dict(peft_parameters(model), strict=False)
    x, weights = torch.randn(40, 64).bfloat16(), torch.rand(40, 2).bfloat16()
    ids = torch.rand(40, 3).argsort()[:, :2].to(device)
    results = []
    for each in (model, stock):
        experts = each.get_base_model().model.layers[0].mlp.experts
        y = experts(x.to(device, each.dtype), ids, weights.to(device, each.dtype))
        y.sum().backward()
        results.append([y, *(p.grad for p in experts.parameters() if p.requires_grad)])
        assert not experts.lora_A.default.weight.grad.view(4, -1)[3].any()  # the expert without tokens
    assert len(results[0]) == 5
    assert all(relative_error(*pair) < 0.01 for pair in zip(*results, strict=True))


def peft_parameters(model):
    return {name: p for name, p in model.named_parameters() if "lora_" in name}


class LargestResult(TorchDispatchMode):
    """Inside narrowcast's own ops it sees nothing, so a weight that is dequantized there does not count."""

    values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.values = max(self.values, result.numel())
        return result


def test_nothing_as_large_as_an_experts_weight_is_formed(device):
    largest = []
    for model in adapted_pair(device):
        experts = model.get_base_model().model.layers[0].mlp.experts
        x = torch.randn(4, 64, device=device, requires_grad=True)
        with LargestResult() as watch:
            experts(x, torch.arange(4, device=device)[:, None], x[:, :1]).sum().backward()
        largest.append(watch.values)
    assert largest[0] < 4 * 64 * 32 <= largest[1]  # down_proj, the smaller weight


@pytest.mark.parametrize("weights", ["fp8", "fp6", "int4"])
def test_no_quantized_layer_keeps_a_wide_weight_for_the_backward_pass(device, weights):
    def largest_kept(model):
        x, sizes = torch.randn(1, 64, device=device, dtype=torch.bfloat16, requires_grad=True), []

        def note(tensor):
            sizes.append(tensor.numel() * tensor.is_floating_point())
            return tensor

        layer = model.get_base_model().model.layers[0]
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            layer.mlp.experts(layer.self_attn.o_proj(x), torch.tensor([[1]], device=device), x[:, :1])
        return max(sizes)

    ours, stock = map(largest_kept, adapted_pair(device, block={"weights": weights}, dtype=torch.bfloat16))
    assert ours < 64 * 64 <= stock  # o_proj, the smallest of the three weights


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_adapters_are_added_combined_disabled_and_unloaded_as_usual(device, family, tmp_path):
    model, stock = adapted_pair(device, family)
    stock.add_adapter("other", lora(r=3, lora_alpha=1))
    stock.save_pretrained(tmp_path)
    model.load_adapter(tmp_path / "other", "other")
    for active in ("other", ["default", "other"]):
        for each in (model, stock):
            each.base_model.set_adapter(active)
        assert_same_logits(model, stock)
    assert_same_gradients(model, stock)

    quantized, plain = quantized_and_stock(device, family)
    with model.eval().disable_adapter():
        assert_same_logits(model, plain)
    assert_unchanged(model.unload(), snapshot(quantized))


@pytest.mark.parametrize("offload", [{}, {"offload_experts": {"gpu_cache_gb": 0}}])
def test_a_merged_model_is_bf16_and_saves_as_any_other(device, offload, tmp_path):
    model, stock = adapted_pair(device, block=FP6 | offload, dtype=torch.bfloat16)
    with pytest.raises(NotImplementedError, match="merge_and_unload"):
        model.merge_adapter()
    model.merge_and_unload().save_pretrained(tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert reloaded.dtype == torch.bfloat16
    torch.testing.assert_close(reloaded.state_dict(), stock.merge_and_unload().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"safe_merge": True}, "not finite"), ({"adapter_names": ["absent"]}, "no adapter 'absent'")],
)
def test_a_refused_merge_leaves_the_model_quantized(options, complaint):
    model, _ = adapted_pair("cpu")
    list(peft_parameters(model).values())[-1].data[0, 0] = torch.nan
    before = snapshot(model)
    with pytest.raises(ValueError, match=complaint):
        model.merge_and_unload(**options)
    assert_unchanged(model, before)


@pytest.mark.parametrize("layer", ["self_attn.o_proj", "mlp.experts"])
def test_a_safe_merge_of_finite_factors_that_overflow_leaves_the_model_quantized(layer):
    model, _ = adapted_pair("cpu")
    for name, factor in peft_parameters(model).items():
        if f"layers.1.{layer}.lora" in name:
            factor.data.fill_(1e30)
    before = snapshot(model)
    with pytest.raises(ValueError, match=f"{layer} gives values that are not finite"):
        model.merge_and_unload(safe_merge=True)
    assert_unchanged(model, before)


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize("option", [{"lora_bias": True}, {"alora_invocation_tokens": [5]}], ids=str)
def test_an_adapter_that_peft_cannot_merge_leaves_the_model_quantized(option):
    model, _ = adapted_pair("cpu", target_parameters=None, **option)
    before = snapshot(model)
    with pytest.raises((ValueError, NotImplementedError), match="merge"):
        model.merge_and_unload()
    assert_unchanged(model, before)


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_a_safe_merge_takes_experts_that_lie_the_other_way(family):
    model, stock = adapted_pair("cpu", family)
    assert_same_logits(model.merge_and_unload(safe_merge=True), stock)


def test_a_safe_merge_looks_only_at_the_adapters_that_it_merges():
    model, stock = adapted_pair("cpu")
    model.add_adapter("broken", lora())
    model.get_base_model().model.layers[0].self_attn.o_proj.lora_A["broken"].weight.data.fill_(torch.nan)
    assert_same_logits(model.merge_and_unload(safe_merge=True), stock)


def test_a_merged_model_can_be_quantized_again(device):
    merged, expected = (each.merge_and_unload() for each in adapted_pair(device, "llama4_text"))
    for model in (merged, expected):
        narrowcast.inject(model, {"narrowcast": {"weights": "fp8"}})
    assert_unchanged(merged, snapshot(expected))
    assert torch.equal(logits(merged), logits(expected))


def test_the_engines_injection_finds_the_same_weights_under_pefts_names(device):
    rules = {"model.layers.0.self_attn.o_proj": None, r"re:.*\.experts\.down_proj": {"weights": "fp8"}}
    config = {"narrowcast": FP6 | {"rules": rules}}
    model = tiny_model().to(device)
    report = narrowcast.inject(model, config)
    model = narrowcast.get_peft_model(model, lora(modules_to_save=["lm_head"]))
    before = snapshot(model)
    assert narrowcast.inject(model, config) == report
    assert_unchanged(model, before)


@pytest.mark.filterwarnings("ignore:narrowcast. generate runs without")
def test_generation_follows_the_active_adapter(device):
    model, stock = adapted_pair(device)
    generate, prompt = Generator(model), {"input_ids": TOKENS[:, :5].to(device), "max_new_tokens": 6}
    with_adapter = generate(**prompt, disable_compile=True)
    assert torch.equal(with_adapter, stock.generate(**prompt))
    with model.disable_adapter(), stock.disable_adapter():
        assert torch.equal(without := generate(**prompt, disable_compile=True), stock.generate(**prompt))
    assert not torch.equal(with_adapter, without)


@pytest.mark.filterwarnings("error:narrowcast")
@torch.no_grad()
def test_in_bf16_generation_with_adapters_needs_no_fallback(hopper_or_cpu):
    """Every token takes every expert, so that rounding cannot change a router's choice."""
    model, _ = quantized_and_stock(hopper_or_cpu, dtype=torch.bfloat16, num_experts_per_tok=4)
    model = narrowcast.get_peft_model(model, lora()).eval()
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    output = Generator(model)(TOKENS[:, :5].to(hopper_or_cpu), **options)
    assert relative_error(torch.stack(output.logits, 1), model(output.sequences).logits[:, 4:-1]) < 0.03


@torch.no_grad()
def test_an_adapted_model_can_be_copied_and_traced_whole(device):
    model, stock = adapted_pair(device)
    experts, expected = (each.get_base_model().model.layers[0].mlp for each in (copy.deepcopy(model), stock))
    x = torch.randn(1, 5, 64, device=device)
    traced = torch.compile(experts, fullgraph=True, backend="eager")
    assert relative_error(traced(x), expected(x)) < FP32_ERROR


@pytest.mark.parametrize(
    "options",
    [{}, {"target_modules": []}, {"target_modules": "all-linear", "target_parameters": None}],
)
def test_pefts_own_functions_adapt_the_experts_too(options, tmp_path):
    pair = []
    for model in quantized_and_stock("cpu"):
        torch.manual_seed(1)
        pair.append(peft.get_peft_model(model, lora(**options)))
    assert_same_gradients(*pair)
    stock = pair[1].eval()
    stock.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(quantized_and_stock("cpu")[0], tmp_path)
    assert_same_logits(loaded, stock)
    assert_same_logits(loaded.merge_and_unload(), stock)
    in_place, _ = quantized_and_stock("cpu")
    in_place.load_adapter(str(tmp_path))  # which is transformers'
    assert_same_logits(in_place, stock)


def test_a_learned_prompt_needs_no_layer_of_ours():
    pair = []
    for model in quantized_and_stock("cpu"):
        torch.manual_seed(1)
        pair.append(
            peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
        )
    assert_same_gradients(*pair)


@pytest.mark.parametrize("maker", [narrowcast, peft], ids=["ours", "stock"])
@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (lora(use_dora=True, target_parameters=None), "use_dora cannot"),
        (lora(init_lora_weights="pissa_niter_4"), "needs the unquantized weights"),
        (lora(init_lora_weights="olora"), "needs the unquantized weights"),
        (lora(layer_replication=[(0, 2), (0, 1)]), "layer_replication cannot"),
        (lora(modules_to_save=["mlp"]), "layers.0.mlp, which is quantized"),
        (lora(target_parameters=["q_proj.weight"]), "name a Linear layer in target_modules"),
        (lora(target_parameters=["experts.down_proj_bias"]), "only the experts' weights"),
        (lora(lora_dropout=0.1), "lora_dropout"),
        (lora(target_modules=["o_proj", "input_layernorm"]), "not supported"),
        (peft.IA3Config(target_modules=["o_proj"], feedforward_modules=[]), "not a IA3Config"),
    ],
)
def test_what_cannot_work_is_refused_and_changes_nothing(maker, config, complaint):
    model, stock = quantized_and_stock("cpu", "gpt_oss")
    before = snapshot(model)
    with pytest.raises((TypeError, ValueError), match=complaint):
        maker.get_peft_model(model, copy.deepcopy(config))
    assert_unchanged(model, before)
    assert model.lm_head.weight.requires_grad
    assert_same_logits(model, stock)


@pytest.mark.parametrize("option", [{"lora_bias": True}, {"lora_dropout": 0.1}], ids=str)
def test_a_second_adapter_is_refused_what_the_first_would_be(option):
    model, _ = adapted_pair("cpu")
    before = snapshot(model)
    with pytest.raises(ValueError, match="adapters on experts have no lora_"):
        model.add_adapter("second", lora(init_lora_weights=True, **option))
    assert_unchanged(model, before)
    assert list(model.peft_config) == ["default"]


def test_an_adapter_of_another_model_is_refused_and_changes_nothing(tmp_path):
    peft.get_peft_model(tiny_model(num_hidden_layers=1), lora()).save_pretrained(tmp_path)
    model, _ = quantized_and_stock("cpu")
    before = snapshot(model)
    with pytest.raises(RuntimeError, match="missing adapter keys"):
        narrowcast.load_adapter(model, tmp_path)
    with pytest.raises(FileNotFoundError, match="no directory"):
        narrowcast.load_adapter(model, tmp_path / "absent")
    assert_unchanged(model, before)
    assert quantized_names(narrowcast.get_peft_model(model, lora()))


def test_a_model_that_is_unquantized_or_adapted_already_is_told_what_to_call():
    with pytest.raises(ValueError, match=r"narrowcast\.inject first"):
        narrowcast.get_peft_model(tiny_model(), lora())
    with pytest.raises(ValueError, match="add_adapter"):
        narrowcast.get_peft_model(adapted_pair("cpu")[0], lora())


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_a_model_is_quantized_under_the_adapters_that_it_has(device, family):
    expected, _ = adapted_pair(device, family)
    model = tiny_model(family, torch.float32).to(device)
    torch.manual_seed(1)
    model = peft.get_peft_model(model, lora()).eval()
    for _ in range(2):
        narrowcast.inject(model, {"narrowcast": {"activations": "unquantized", **FP6}})
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
        assert torch.equal(logits(model), logits(expected))
    assert_same_gradients(model, expected)
    assert torch.equal(logits(model.merge_and_unload().eval()), logits(expected.merge_and_unload().eval()))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"use_dora": True, "target_parameters": None}, "use_dora"),
        ({"modules_to_save": ["q_proj"]}, "null rule"),
        ({"target_parameters": ["q_proj.weight"]}, "only the experts'"),
        ({}, "unmerge_adapter"),
    ],
)
def test_adapters_that_cannot_run_on_quantized_weights_are_refused_before_quantizing(options, complaint):
    model = peft.get_peft_model(tiny_model(), lora(**options))
    if not options:
        model.merge_adapter()
    before = snapshot(model)
    with pytest.raises(ValueError, match=complaint):
        narrowcast.inject(model, {"narrowcast": FP6})
    assert_unchanged(model, before)


def test_training_in_fp8_leaves_experts_under_adapters_alone_with_a_warning():
    model = peft.get_peft_model(tiny_model(), lora())
    before = logits(model)
    with pytest.warns(UserWarning, match="an adapter rewrites its weights"):
        narrowcast.inject(model, {"narrowcast": {"training": "fp8"}})
    assert 0 < relative_error(logits(model), before) < 0.2
