"""What LoRA on quantized experts takes from PEFT. The oracle is PEFT by itself, on the dequantized model."""

from unittest import mock

import peft
import pytest
import torch
from peft import peft_model
from safetensors.torch import load_file

import narrowcast
from narrowcast.integrations.peft import base_model, lora, saving
from support import assert_unchanged, quantized_names, snapshot, tiny_model
from tests.integrations.test_adapters import (
    adapted_pair,
    assert_same_gradients,
    assert_same_logits,
    quantized_and_stock,
)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {}),
        ("gpt_oss", {}),  # whose experts say that they are transposed
        ("llama4_text", {}),  # whose experts are, and do not say so
        ("mixtral", {"target_modules": ["w1", "w2", "w3"], "target_parameters": None}),  # which PEFT converts
    ],
)
def test_the_factors_on_experts_lie_as_in_peft(family, options, tmp_path):
    model, stock = adapted_pair("cpu", family, **options)
    assert any(type(module) is lora.ParamWrapper for module in model.modules())
    assert_same_gradients(model, stock)
    stock.eval().save_pretrained(tmp_path)
    assert_same_logits(narrowcast.load_adapter(quantized_and_stock("cpu", family)[0], tmp_path), stock)
    assert_unchanged(model.merge_and_unload(), snapshot(stock.merge_and_unload()))


def test_injection_sees_through_pefts_wrappers():
    model, _ = adapted_pair("cpu", modules_to_save=["lm_head"])
    bare, _ = quantized_and_stock("cpu")
    report = narrowcast.inject(model, {"narrowcast": {}})
    assert {row.name for row in report.layers if row.scheme} == quantized_names(bare)
    assert type(base_model(model)) is type(bare)


def test_a_new_adapter_is_cast_by_the_tuners_method():
    model, _ = adapted_pair("cpu", dtype=torch.bfloat16)
    with mock.patch.object(lora, "mark_adapters") as mark:
        model.add_adapter("second", peft.LoraConfig(target_modules=["q_proj"]))
    mark.assert_called_with(model.base_model)


def test_the_options_that_are_checked_exist():
    checked = {*lora.REFUSED_OPTIONS, "alora_invocation_tokens", "arrow_config", "lora_bias", "lora_dropout"}
    added_later = {"kasa_config"} if peft.__version__.startswith("0.20.") else set()
    assert checked - vars(peft.LoraConfig()).keys() == added_later


@pytest.mark.parametrize(("layers", "complaint"), [(1, "missing"), (3, "unexpected")])
def test_loading_finds_the_tensors_that_do_not_fit(layers, complaint, tmp_path):
    config = peft.LoraConfig(target_modules="all-linear")
    peft.get_peft_model(tiny_model(num_hidden_layers=layers), config).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=f"{complaint} adapter keys"):
        narrowcast.load_adapter(quantized_and_stock("cpu")[0], tmp_path)


def test_saving_and_loading_pass_through_the_patched_functions(tmp_path):
    model, _ = adapted_pair("cpu")
    gathered = {name: tensor + 1 for name, tensor in peft.get_peft_model_state_dict(model).items()}
    model.save_pretrained(tmp_path, state_dict=saving.Gathered(default=gathered))
    torch.testing.assert_close(load_file(tmp_path / "adapter_model.safetensors"), gathered, rtol=0, atol=0)
    setter = peft_model.set_peft_model_state_dict
    with mock.patch.object(peft_model, "set_peft_model_state_dict", wraps=setter) as spy:
        model.load_adapter(tmp_path, "second")
    assert spy.call_args.args[1].keys() == gathered.keys()
