"""A checkpoint opens as its own class, with its vision tower or encoder."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import narrowcast
from narrowcast import ops
from narrowcast.cli import main
from support import quantized_names, tiny_model

FP8 = {"narrowcast": {"weights": "fp8"}}
TOKENS = torch.arange(3, 9)[None]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
TEXT = SIZES | {"vocab_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
VISION = SIZES | {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 24}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
SPEECH = {"vocab_size": 64, "d_model": 32, "num_mel_bins": 4, "max_source_positions": 4} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}
CONFIGS = {
    "Qwen3_5ForConditionalGeneration": {
        "text_config": TEXT | {"layer_types": ["full_attention"]},
        "vision_config": QWEN_VISION,
    },
    "Qwen3VLMoeForConditionalGeneration": {"text_config": TEXT | EXPERTS, "vision_config": QWEN_VISION},
    "Llama4ForConditionalGeneration": {
        "text_config": TEXT | {"num_local_experts": 2, "intermediate_size_mlp": 32},
        "vision_config": VISION
        | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
    },
    "Mistral3ForConditionalGeneration": {"text_config": TEXT, "vision_config": VISION},
    "WhisperForConditionalGeneration": SPEECH | SPECIAL,
    "T5ForConditionalGeneration": {
        "vocab_size": 64,
        "d_model": 32,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 2,
    },
    "BertForSequenceClassification": SIZES | {"vocab_size": 64, "num_attention_heads": 2, "num_labels": 3},
    "LlamaForTokenClassification": TEXT,
    "LlamaModel": TEXT,
}


def tiny(name, **text):
    kind, config = getattr(transformers, name), json.loads(json.dumps(CONFIGS[name]))
    config.get("text_config", {}).update(text)
    torch.manual_seed(0)
    return kind._from_config(kind.config_class(**config), dtype=torch.bfloat16).eval()


def output(model):
    if not model.config.is_encoder_decoder:
        return model(TOKENS)[0]
    given = torch.ones(1, 4, 8, dtype=model.dtype) if model.main_input_name == "input_features" else TOKENS
    return model(given, decoder_input_ids=TOKENS)[0]


def assert_same(given, expected):
    assert type(given) is type(expected)
    torch.testing.assert_close(given.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(output(given), output(expected))


@pytest.mark.filterwarnings("error:the model has no use")
@pytest.mark.parametrize("name", CONFIGS)
def test_the_whole_model_is_loaded_quantized_saved_and_opened_again(name, tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    tiny(name).save_pretrained(original := tmp_path / "original")
    expected = getattr(transformers, name).from_pretrained(original)
    narrowcast.inject(expected, FP8)
    assert_same(model := narrowcast.from_pretrained(original, FP8), expected)

    model.save_pretrained(tmp_path / "saved")
    (config := tmp_path / "ds.json").write_text(json.dumps(FP8))
    assert main(["quantize", str(original), str(tmp_path / "converted"), "--config", str(config)]) == 0
    for folder in (tmp_path / "saved", tmp_path / "converted"):
        assert_same(narrowcast.from_pretrained(folder), expected)
    reopened, problems = type(model).from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not any(problems.values())
    assert_same(reopened, expected)


@pytest.mark.filterwarnings("ignore:the model has no use")
@pytest.mark.parametrize("name", ["Qwen3_5ForConditionalGeneration", "Llama4ForConditionalGeneration"])
def test_the_language_model_can_be_opened_alone(name, tmp_path):
    tiny(name).save_pretrained(tmp_path / "original")
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "original")
    narrowcast.inject(expected, FP8)
    alone = {"architectures": [type(expected).__name__]}
    assert_same(narrowcast.from_pretrained(tmp_path / "original", FP8, **alone), expected)
    narrowcast.from_pretrained(tmp_path / "original", FP8).save_pretrained(tmp_path / "whole")
    assert_same(narrowcast.from_pretrained(tmp_path / "whole", **alone), expected)
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole"), expected)


def test_a_tower_stays_unquantized_unless_a_rule_covers_it(tmp_path):
    model = tiny("Mistral3ForConditionalGeneration")
    notes = {row.name: row.note for row in narrowcast.inject(model, FP8).layers}
    assert {name.split(".")[1] for name in quantized_names(model)} == {"language_model"}
    assert notes["model.multi_modal_projector.linear_1.weight"] == "vision or audio tower"
    model.save_pretrained(tmp_path, format="compressed-tensors")
    ignore = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    assert "re:(.*[.])?vision_tower[.].*" in ignore

    narrowcast.inject(model, {"narrowcast": {"weights": "fp8", "rules": {"model.vision_tower": {}}}})
    assert sum("vision_tower" in name for name in quantized_names(model)) == 7
    with pytest.raises(ValueError, match=r"vLLM would not read .*vision_tower"):
        model.save_pretrained(tmp_path, format="compressed-tensors")
    model.save_pretrained(tmp_path)
    assert quantized_names(narrowcast.from_pretrained(tmp_path, FP8)) == quantized_names(model)


@pytest.mark.parametrize("part", ["model", "model.layers.1", "model.layers.0.mlp.experts", "lm_head"])
def test_the_parent_of_an_injected_part_saves_what_opens_again(part, tmp_path):
    model = tiny_model(dtype=torch.float32, tie_word_embeddings=True)
    narrowcast.inject(model.get_submodule(part), FP8)
    model.save_pretrained(tmp_path)
    assert_same(narrowcast.from_pretrained(tmp_path), model)


def test_a_class_of_the_programs_own_opens_with_all_its_weights(tmp_path):
    class WithValueHead(transformers.LlamaForCausalLM):
        _keys_to_ignore_on_save = ("value.bias",)

        def __init__(self, config):
            super().__init__(config)
            self.value = torch.nn.Linear(32, 1)

    model = WithValueHead(transformers.LlamaConfig(**TEXT)).eval()
    narrowcast.inject(model, FP8)
    model.save_pretrained(tmp_path)
    assert_same(narrowcast.from_pretrained(tmp_path), model)


def test_stacked_fp8_experts_that_lie_transposed_keep_their_values(tmp_path):
    """As Qwen3-VL's do: [experts, in, out]."""
    model = tiny("Qwen3VLMoeForConditionalGeneration", hidden_size=256, moe_intermediate_size=192)
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    model.save_pretrained(tmp_path)
    tensors, expected = {k: t.clone() for k, t in load_file(tmp_path / "model.safetensors").items()}, {}
    path = "model.language_model.layers.0.mlp.experts"
    for name, (inputs, outputs) in {"gate_up_proj": (256, 384), "down_proj": (192, 256)}.items():
        codes = torch.randn(2, inputs, outputs).to(torch.float8_e4m3fn)
        scales = torch.rand(2, 2, outputs // 128)
        tensors |= {f"{path}.{name}": codes, f"{path}.{name}_scale_inv": scales}
        expected[name] = codes.float() * torch.kron(scales, torch.ones(1, 128, 128))[:, :inputs]
    save_file(tensors, tmp_path / "model.safetensors")
    experts = narrowcast.from_pretrained(tmp_path).get_submodule(path)
    for name, values in expected.items():
        assert torch.equal(ops.dequantize(experts.quantized(name), torch.float32), values.mT)
