"""Exports of INT4, NVFP4 and block FP8, as compressed-tensors itself reads them."""

import json
import re
import warnings

import pytest
import torch
from imported import DATA, edited, values_at
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

import narrowcast
from narrowcast.cli import main
from support import load_rounded_weights, quantized_names, tiny_model

compressors = pytest.importorskip("compressed_tensors.compressors")
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 4, "num_hidden_layers": 1}
BLOCKS = {
    "int4": {"weights": "int4", "group_size": 32},
    "nvfp4": {"weights": "nvfp4"},
    "blocks": {"weights": "fp8", "group_size": [128, 128]},
    "mixed": {
        "weights": "int4",
        "group_size": "row",
        "rules": {"re:.*experts": {"weights": "nvfp4", "group_size": 16}},
    },
}

pytestmark = pytest.mark.filterwarnings(
    "ignore:the model has no use.*input_scale", "ignore:You passed", "ignore:load this export"
)


def layers_of(folder):
    """The tensors of each quantized layer."""
    tensors = {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}
    paths = [key.removesuffix("weight_scale") for key in tensors if key.endswith("weight_scale")]
    return {p[:-1]: {k.removeprefix(p): t for k, t in tensors.items() if k.startswith(p)} for p in paths}


def assert_the_library_reads(folder, model, count):
    from compressed_tensors.quantization import QuantizationConfig

    config = QuantizationConfig(**json.loads((folder / "config.json").read_text())["quantization_config"])
    layers = layers_of(folder)
    assert len(layers) == count
    for path, own in layers.items():
        scheme, *named = config.config_groups.values()
        scheme = next((other for other in named if re.match(other.targets[0][3:], path)), scheme)
        values = compressors.BaseCompressor.get_value_from_registry(scheme.format).decompress(own, scheme)
        assert torch.equal(values["weight"], values_at(model, path).to(values["weight"].dtype)), path


@pytest.mark.parametrize("name", ["int4", "nvfp4", "blocks"])
def test_a_dense_export_loads_through_transformers(name, tmp_path):
    model = tiny_model("llama", **SIZES)
    narrowcast.inject(model, {"narrowcast": BLOCKS[name]})
    model.save_pretrained(tmp_path, format="compressed-tensors")
    stock = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=CompressedTensorsConfig(dequantize=True)
    )
    assert len(quantized_names(model)) == 7
    for key, expected in load_rounded_weights(tiny_model("llama", **SIZES), model).named_parameters():
        # transformers rounds FP8's scales to bf16.
        torch.testing.assert_close(
            stock.get_parameter(key), expected, rtol=2**-7 * (name == "blocks"), atol=0
        )


@pytest.mark.parametrize("name", BLOCKS)
def test_experts_are_exported_one_by_one_and_are_read_back(name, tmp_path):
    model = tiny_model("granitemoe", **SIZES)
    narrowcast.inject(model, {"narrowcast": BLOCKS[name]})
    with pytest.warns(UserWarning, match="transformers fails on experts"):
        model.save_pretrained(tmp_path, format="compressed-tensors")
    assert_the_library_reads(tmp_path, model, 16)
    assert_the_library_reads(tmp_path, narrowcast.from_pretrained(tmp_path), 16)


def test_layers_that_vllm_joins_share_a_global_scale_also_in_a_streamed_export(tmp_path, capsys):
    model, config = tiny_model("llama", **SIZES), tmp_path / "config.json"
    model.model.layers[0].self_attn.v_proj.weight.data /= 9
    model.model.layers[0].self_attn.k_proj.weight.data[0] = 0
    model.model.layers[0].mlp.up_proj.weight.data *= 5
    model.save_pretrained(tmp_path / "original")
    config.write_text('{"narrowcast": {"weights": "nvfp4"}}')
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*global scale")
        paths = [str(tmp_path / name) for name in ("original", "out")]
        assert main(["quantize", *paths, "--config", str(config), "--format", "compressed-tensors"]) == 0
    narrowcast.inject(model, config)
    assert_the_library_reads(tmp_path / "out", model, 7)
    of = {
        path.split(".")[-1]: own["weight_global_scale"] for path, own in layers_of(tmp_path / "out").items()
    }
    assert (
        of["q_proj"] == of["k_proj"] == of["v_proj"] and of["gate_proj"] == of["up_proj"] != of["down_proj"]
    )


def test_sharing_a_global_scale_warns_of_rounding_tiny_groups_and_refuses_to_change_more(tmp_path):
    model = tiny_model("llama", **SIZES)
    model.model.layers[0].self_attn.v_proj.weight.data *= 1e-5
    narrowcast.inject(model, {"narrowcast": BLOCKS["nvfp4"]})
    with pytest.warns(UserWarning, match="rounds the scales of some groups"):
        model.save_pretrained(tmp_path / "rounded", format="compressed-tensors")
    key = "model.layers.0.self_attn.k_proj.weight_scale_2"
    model = narrowcast.from_pretrained(edited("modelopt_nvfp4", tmp_path / "in", lambda t: t[key].mul_(0.7)))
    with pytest.raises(ValueError, match=r"one global scale for .*k_proj"), pytest.warns(UserWarning):
        model.save_pretrained(tmp_path / "refused", format="compressed-tensors")
    assert not list((tmp_path / "refused").glob("*"))


def test_int4_in_groups_of_32_comes_back_at_the_size_of_its_file(tmp_path):
    model = tiny_model("qwen3_moe", **SIZES | {"hidden_size": 512, "moe_intermediate_size": 256}).half()
    narrowcast.inject(model, {"narrowcast": BLOCKS["int4"]})
    model.save_pretrained(tmp_path, format="compressed-tensors")
    loaded, layers = narrowcast.from_pretrained(tmp_path), layers_of(tmp_path)
    assert_the_library_reads(tmp_path, loaded, len(layers))
    on_disk = sum(tensor.nbytes for layer in layers.values() for tensor in layer.values())
    assert sum(p.nbytes for p in loaded.parameters() if not p.is_floating_point()) <= 1.03 * on_disk


def test_symmetric_int4_leaves_with_its_values(tmp_path):
    def in_order(tensors):
        for key in [key for key in tensors if key.endswith("g_idx")]:
            del tensors[key]

    model = narrowcast.from_pretrained(edited("compressed_act_order", tmp_path / "in", in_order))
    assert model.model.layers[0].mlp.experts.quantized("down_proj").scales.dtype == torch.bfloat16
    model.save_pretrained(tmp_path / "out", format="compressed-tensors")
    assert_the_library_reads(tmp_path / "out", model, 10)


def test_imports_leave_with_their_values_unless_they_are_in_activation_order(tmp_path):
    model = narrowcast.from_pretrained(DATA / "auto_round_v2")
    model.save_pretrained(tmp_path, format="compressed-tensors")
    assert_the_library_reads(tmp_path, model, 10)
    with pytest.raises(ValueError, match="is int4/32/act_order, which"):
        narrowcast.from_pretrained(DATA / "gptq_act_order").save_pretrained(
            tmp_path, format="compressed-tensors"
        )
