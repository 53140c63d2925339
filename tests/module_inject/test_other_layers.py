"""Layers that are neither nn.Linear nor transformers' usual experts."""

import copy
import pickle
import re

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, Conv1D

import narrowcast
from support import quantized_names, relative_error

FP6 = {"weights": "fp6", "group_size": 16, "activations": "unquantized"}
TOKENS = torch.arange(3, 21).view(2, 9)
COMMON = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
COMMON |= {"initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2}
# family: its config, and a pattern for the weights that are of interest
FAMILIES = {
    "gpt2": ({}, r"c_\w+\.weight"),
    "falcon": ({"bias": True}, r"(query_key_value|dense\w*)\.weight"),
    "jetmoe": (
        {"num_key_value_heads": 1, "kv_channels": 16, "intermediate_size": 48, "num_local_experts": 4},
        r"(in|out)put_linear\.weight",
    ),
    "aria_text": ({"intermediate_size": 32, "moe_num_experts": 4, "pad_token_id": 0}, r"fc\d\.weight"),
    "dbrx": (
        {
            "d_model": 32,
            "attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8},
            "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48, "moe_num_experts": 4, "moe_top_k": 2},
        },
        "(w1|v1|w2)",
    ),
    "longcat_flash": (
        {"num_layers": 1, "ffn_hidden_size": 32, "expert_ffn_hidden_size": 48, "n_routed_experts": 4}
        | {"zero_expert_num": 2, "moe_topk": 3, "q_lora_rank": 16, "kv_lora_rank": 16, "head_dim": 8}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16, "num_hidden_layers": 2},
        r"experts\.\w+_proj",
    ),
}


def tiny(family):
    """The model, and the names of those weights."""
    settings, pattern = FAMILIES[family]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **COMMON | settings)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    names = [name for name, _ in model.named_parameters() if re.search(rf"\.{pattern}$", name)]
    assert len(names) >= 2
    return model, names


def injected(model, **block):
    model = copy.deepcopy(model)
    narrowcast.inject(model, {"narrowcast": FP6 | block})
    return model


def logits(model):
    return model(TOKENS.to(model.device)).logits


@pytest.mark.filterwarnings("error:a quantized weight is used outside")
@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_quantized_takes_an_adapter_and_merges_into_its_own_class(device, family):
    stock, names = tiny(family)
    model = injected(stock.to(device))
    assert set(names) <= quantized_names(model)
    plain = logits(model)
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), plain)

    targets = {"target_modules": [], "target_parameters": names}
    if family in ("gpt2", "falcon"):
        targets = {"target_modules": [name.removesuffix(".weight") for name in names]}
    lora = peft.LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=family == "gpt2", **targets)
    model = narrowcast.get_peft_model(model, lora)
    adapted = logits(model)
    adapted.square().sum().backward()
    assert [bool(p.grad.any()) for p in model.parameters() if p.requires_grad] == [True] * 2 * len(names)
    assert relative_error(adapted, plain) > 0.01

    adapted_first = peft.get_peft_model(copy.deepcopy(stock), lora)
    peft.set_peft_model_state_dict(adapted_first, peft.get_peft_model_state_dict(model))
    assert torch.equal(logits(injected(adapted_first)), adapted)

    unadapted = copy.deepcopy(model).merge_and_unload(adapter_names=[])
    assert [type(module) for module in unadapted.modules()] == [type(module) for module in stock.modules()]
    assert relative_error(logits(unadapted), plain) < 1e-4
    for name in names:
        assert 0.01 < relative_error(unadapted.get_parameter(name), stock.get_parameter(name)) < 0.08
    assert relative_error(logits(model.merge_and_unload(safe_merge=True)), adapted) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_saved_and_opened_again_with_one_weight_left_in_16_bits(family, tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    stock, names = tiny(family)
    model = injected(stock, rules={names[0]: None})
    model.save_pretrained(tmp_path)
    opened = narrowcast.from_pretrained(tmp_path, {"narrowcast": FP6})
    assert quantized_names(opened) & set(names) == set(names[1:])
    assert torch.equal(logits(opened), logits(model))
    with pytest.raises(ValueError, match="give that weight a null rule"):
        injected(stock).load_state_dict(model.state_dict())

    with pytest.warns(UserWarning, match="dequantized each time"):
        for name in quantized_names(model):
            path, _, attribute = name.rpartition(".")
            stock.get_parameter(name).data.copy_(getattr(model.get_submodule(path), attribute))
    assert relative_error(logits(model), logits(stock)) < 1e-4


FORWARDS = {
    "scaled": lambda self, x: F.linear(x, self.weight, self.bias) * 1.01,
    "clamped": lambda self, x: F.linear(x, self.weight, self.bias).clamp(-30, 30),
    "dropout": lambda self, x: F.dropout(F.linear(x, self.weight, self.bias), 0.1, self.training),
    "fp32": lambda self, x: F.linear(x.float(), self.weight.float(), self.bias.float()),
    "a pair": lambda self, x: (F.linear(x, self.weight, self.bias), None),
    "an option": lambda self, x, scale=1: F.linear(x, self.weight, self.bias) * scale,
}


def test_a_layer_that_computes_something_else_is_left_alone_and_no_random_number_is_drawn():
    others = {name: type("Own", (nn.Linear,), {"forward": f})(64, 64) for name, f in FORWARDS.items()}
    model = nn.ModuleDict(others | {"square": Conv1D(64, 64)}).eval()
    state = torch.get_rng_state()
    narrowcast.inject(model, {"narrowcast": FP6})
    assert quantized_names(model) == {"square.weight"}
    assert torch.equal(torch.get_rng_state(), state)


def test_flat_experts_whose_gate_is_not_their_first_weight_are_left_alone():
    model, names = tiny("dbrx")
    mlp = model.get_submodule(names[0].rpartition(".")[0])
    mlp._parameters = {name: mlp._parameters[name] for name in ("v1", "w1", "w2")}
    with pytest.warns(UserWarning, match="DbrxExpertGLU is an unknown kind"):
        assert not quantized_names(injected(model)) & set(names)


@pytest.mark.parametrize("family", ["dbrx", "longcat_flash"])
def test_what_these_experts_cannot_do_is_refused_or_reported(family, tmp_path):
    model, names = tiny(family)
    with pytest.raises(ValueError, match="offload_experts cannot take"):
        injected(model, offload_experts={})
    with pytest.raises(ValueError, match="cannot be exported"):
        injected(model).save_pretrained(tmp_path, format="compressed-tensors")
    rows = narrowcast.inject(model.bfloat16(), {"narrowcast": {"training": "fp8"}}).layers
    assert ["training in FP8 does not take" in row.note for row in rows if row.name in names] == [True] * len(
        names
    )
