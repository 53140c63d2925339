"""A quantized model's own `generate`. The expected tokens are those of transformers' own loop."""

import copy
import pickle
import weakref

import peft
import pytest
import torch
from transformers import LlamaForCausalLM

import narrowcast
from decoding import dense_model, prompts
from layer_kinds import GREEDY
from narrowcast.integrations.transformers import stock_generate

pytestmark = pytest.mark.filterwarnings("error:narrowcast")


def quantized(device="cpu"):
    model = dense_model().to(device)
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8", "activations": "unquantized"}})
    return model


def assert_as_stock(model, **options):
    options |= prompts(model.device) | {"max_new_tokens": 4} | GREEDY
    with stock_generate():
        expected = model.generate(**options)
    assert torch.equal(model.generate(**options), expected)


def test_it_takes_the_fast_loop_and_keeps_its_step_until_the_model_trains(device, preparations):
    assert_as_stock(dense_model().to(device))
    assert not preparations
    model = quantized(device)
    for _ in range(2):
        assert_as_stock(model.eval().to(device))
    assert preparations == [3]
    assert_as_stock(model.train().eval())
    assert preparations == [3, 3]


def test_in_training_mode_it_is_fast_and_keeps_nothing_unless_there_is_dropout(device, preparations):
    model = quantized(device).train()
    for _ in range(2):
        assert_as_stock(model)
    assert preparations == [3, 3] and all(module.training for module in model.modules())

    noisy = peft.get_peft_model(
        quantized(device), peft.LoraConfig(target_modules=["q_proj"], lora_dropout=0.1)
    )
    model.model.layers[1].self_attn.attention_dropout = 0.1
    for each in (model, noisy):
        with pytest.warns(UserWarning, match="is in training mode"):
            each.generate(**prompts(device), max_new_tokens=2)


def test_merging_an_adapter_frees_the_packed_weights(device):
    model = peft.get_peft_model(quantized(device), peft.LoraConfig(target_modules=["q_proj"]))
    assert_as_stock(model)
    codes = weakref.ref(model.get_base_model().model.layers[0].mlp.up_proj.weight_codes)
    merged = model.merge_and_unload()
    assert codes() is None and merged is model.get_base_model()


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["copy", "pickle"]
)
def test_a_copy_generates_from_its_own_weights(clone, device, preparations):
    assert_as_stock(model := quantized(device))
    other = clone(model)
    other.model.norm.weight.data.neg_()
    assert_as_stock(other)
    assert_as_stock(model)
    assert preparations == [3, 3]


def test_the_weights_and_the_pool_go_with_the_last_reference_to_the_model(device):
    model = quantized(device)
    output = model.generate(**prompts(device), max_new_tokens=3, return_dict_in_generate=True, **GREEDY)
    held = [
        weakref.ref(part)
        for part in (model, model.narrowcast_generator._engine._kept[0], *model.parameters())
    ]
    del model
    assert not any(part() is not None for part in held)
    assert output.past_key_values.get_seq_length() == 9


def test_a_model_that_leaves_its_device_lets_go_of_the_pool(device):
    assert_as_stock(model := quantized(device))
    runner = weakref.ref(model.narrowcast_generator._engine._kept[0])
    model.to("meta")
    assert runner() is None


def test_a_peft_model_around_it_is_fast_with_and_without_its_adapter(device, preparations):
    lora = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(quantized(device), lora).eval()
    for _ in range(2):
        assert_as_stock(model)
    with model.disable_adapter():
        assert_as_stock(model)
    assert preparations == [3, 3]


@pytest.mark.filterwarnings("ignore:Position ids")
@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_prompt_learning_around_it_runs_in_transformers_loop(kind):
    model = peft.get_peft_model(quantized(), kind(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()
    with pytest.warns(UserWarning, match="the adapter sets itself up"):
        assert_as_stock(model)


def test_a_generate_of_the_models_own_runs_once(preparations):
    class Own(LlamaForCausalLM):
        def generate(self, **options):
            return super().generate(**options | {"max_new_tokens": options["max_new_tokens"] - 1})

    model = quantized()
    model.__class__ = Own
    assert model.generate(**prompts("cpu"), max_new_tokens=4, **GREEDY).shape[1] == 7 + 3 and not preparations
