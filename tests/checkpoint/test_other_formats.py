"""tests/data/awq was packed, and dequantized, by AutoAWQ 0.2.7. Other formats are read by their loaders."""

import itertools
import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    CompressedTensorsConfig,
    FineGrainedFP8Config,
    Mxfp4Config,
)

import narrowcast
from narrowcast import ops
from support import ROOT, load_rounded_weights, quantized_names, relative_error, tiny_model

AWQ = ROOT / "tests/data/awq"
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
DENSE = {"mlp_only_layers": [0, 1]}
TOKENS = torch.arange(3, 12)[None]
EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"

pytestmark = pytest.mark.filterwarnings("error:the model has no use")


def compressed(weights, inputs=(), **settings):
    inputs = FP8 | {"strategy": "token", "dynamic": True} | dict(inputs)
    group = {"targets": ["Linear"], "weights": FP8 | weights, "input_activations": inputs}
    header = {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["lm_head"]}
    return header | {"quantization_status": "compressed", "config_groups": {"group_0": group}, **settings}


def rewrite(folder, quantization=None, change=lambda tensors: None):
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    if quantization is not None:
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return tensors


def in_blocks(rows, columns):
    return -(-rows // 128), -(-columns // 128)


def write_fp8(folder, model, quantization, suffix="_scale_inv", scales_shape=in_blocks, dtype=torch.float32):
    """Every scale differs, so that one in the wrong place shows."""

    def change(tensors):
        for key in [key for key in tensors if "_proj" in key or ".experts." in key]:
            tensors[key + suffix] = ((torch.rand(scales_shape(*tensors[key].shape)) + 0.5) / 1000).to(dtype)
            tensors[key] = (tensors[key].float() * 500).to(torch.float8_e4m3fn)

    model.save_pretrained(folder)
    return rewrite(folder, quantization, change)


def values_of(model, name, dtype):
    path, _, attribute = name.rpartition(".")
    layer = model.get_submodule(path)
    weight = ops.dequantize(layer.quantized(attribute), dtype)
    return weight.mT if layer.is_transposed else weight


def assert_holds_the_values_of(model, stock, count, device="cpu"):
    model, stock, names = model.to(device), stock.to(device), quantized_names(model)
    assert len(names) == count
    for name, expected in stock.named_parameters():
        if not name.endswith(("_scale", "_zero_point")):
            given = values_of(model, name, expected.dtype) if name in names else model.get_parameter(name)
            assert torch.equal(given, expected), name


def assert_runs_like(model, stock, device):
    """Rounding to 16 bits in other places costs about 1%."""
    tokens = TOKENS.to(device)
    assert relative_error(model.to(device)(tokens).logits, stock.to(device)(tokens).logits) < 0.03


@pytest.mark.parametrize(
    ("family", "width", "scales", "count"),
    [("qwen3_moe", 256, torch.bfloat16, 12), ("deepseek_v3", 128, torch.float32, 18)],
)
def test_block_scaled_fp8_has_the_values_that_transformers_gives(
    family, width, scales, count, device, tmp_path
):
    model = tiny_model(family, hidden_size=256, moe_intermediate_size=width, initializer_range=0.05)
    write_fp8(tmp_path, model, BLOCK_FP8, dtype=scales)
    stock = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=FineGrainedFP8Config(dequantize=True)
    )
    model = narrowcast.from_pretrained(tmp_path)
    assert_holds_the_values_of(model, stock, count, device)
    assert {row.scheme for row in narrowcast.inject(model, {"narrowcast": {}}).layers} == {
        "fp8_e4m3/128x128",
        None,
    }


def test_block_scaled_fp8_is_requantized_to_int4_experts_and_all(tmp_path):
    write_fp8(tmp_path, tiny_model("deepseek_v3", hidden_size=256, moe_intermediate_size=128), BLOCK_FP8)
    config = {"narrowcast": {"weights": "int4", "requantize": True}}
    stored, model = (
        narrowcast.from_pretrained(tmp_path, each, dtype=torch.float32) for each in (None, config)
    )
    rows = {row.name: row for row in narrowcast.inject(model, config).layers if row.scheme}
    assert rows.keys() == quantized_names(stored)
    for name, row in rows.items():
        before, after = (values_of(each, name, torch.float32) for each in (stored, model))
        assert torch.equal(after, ops.dequantize(ops.quantize(before, "int4"), torch.float32))
        assert row.relative_error == pytest.approx(relative_error(after, before), rel=0.01)


def with_scale_names(tensors):
    for key in [key for key in tensors if key.endswith("weight_scale_inv")]:
        tensors[key.replace("weight_scale_inv", "scale")] = tensors.pop(key)


def with_stacked_experts(tensors):
    for layer, suffix in itertools.product(range(2), ("", "_scale_inv")):
        path = f"model.layers.{layer}.mlp.experts"
        gate, up, down = (
            torch.stack([tensors.pop(f"{path}.{e}.{part}_proj.weight{suffix}") for e in range(4)])
            for part in ("gate", "up", "down")
        )
        tensors[f"{path}.gate_up_proj{suffix}"] = torch.cat([gate, up], 1)
        tensors[f"{path}.down_proj{suffix}"] = down


@pytest.mark.parametrize(
    "variant",
    [
        {"change": with_scale_names},
        {"change": with_stacked_experts},
        {"quantization": {"quant_method": "fp8"}},
    ],
)
def test_variants_of_block_scaled_fp8_give_the_same_model(variant, tmp_path):
    write_fp8(tmp_path, tiny_model(hidden_size=256, moe_intermediate_size=128), BLOCK_FP8)
    expected = narrowcast.from_pretrained(tmp_path).state_dict()
    rewrite(tmp_path, **variant)
    torch.testing.assert_close(narrowcast.from_pretrained(tmp_path).state_dict(), expected, rtol=0, atol=0)


def test_fp8_with_no_block_size_and_one_scale_for_each_tensor_is_read_so(tmp_path):
    write_fp8(tmp_path, tiny_model(hidden_size=256), {"quant_method": "fp8"}, "_scale", lambda *_: ())
    query = narrowcast.from_pretrained(tmp_path).model.layers[0].self_attn.q_proj
    assert str(query.storage["weight"].scheme) == "fp8_e4m3/tensor"


def test_edge_blocks_use_their_own_scales_also_where_gate_and_up_meet(device, tmp_path):
    """transformers spreads the scales evenly over such a shape, so the blocks are multiplied out here."""
    model = tiny_model("qwen3_moe", torch.float32, hidden_size=192, moe_intermediate_size=160)
    tensors = write_fp8(tmp_path / "fp8", model, BLOCK_FP8)
    for key in [key.removesuffix("_scale_inv") for key in tensors if key.endswith("_scale_inv")]:
        tensors[key], scales = tensors[key].float(), tensors.pop(key + "_scale_inv")
        for i, j in itertools.product(*map(range, scales.shape)):
            tensors[key][128 * i : 128 * (i + 1), 128 * j : 128 * (j + 1)] *= scales[i, j]
    model.save_pretrained(tmp_path)
    rewrite(tmp_path, change=lambda plain: plain.update(tensors))
    stock = AutoModelForCausalLM.from_pretrained(tmp_path)

    model = narrowcast.from_pretrained(tmp_path / "fp8")
    assert_holds_the_values_of(model, stock, 12, device)
    assert_runs_like(model, stock, device)
    model.save_pretrained(tmp_path / "ours")
    assert_holds_the_values_of(narrowcast.from_pretrained(tmp_path / "ours"), stock, 12, device)


@pytest.mark.parametrize(
    ("weights", "scales_shape", "settings"),
    [
        ({"strategy": "channel"}, lambda rows, _: (rows, 1), {"mlp_only_layers": [0]}),
        ({"strategy": "tensor"}, lambda *_: (1,), {"mlp_only_layers": [0]}),
        ({"strategy": "group", "group_size": 16}, lambda rows, columns: (rows, columns // 16), DENSE),
        ({"strategy": "block", "block_structure": [128, 128]}, in_blocks, DENSE | {"hidden_size": 192}),
    ],
)
def test_compressed_tensors_has_the_values_that_its_library_gives(weights, scales_shape, settings, tmp_path):
    pytest.importorskip("compressed_tensors")
    write_fp8(tmp_path, tiny_model(**settings), compressed(weights), "_scale", scales_shape, torch.bfloat16)
    stock = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=CompressedTensorsConfig(dequantize=True)
    )
    count = 12 + len(settings["mlp_only_layers"])
    assert_holds_the_values_of(narrowcast.from_pretrained(tmp_path), stock, count)


def test_awq_has_the_values_that_autoawq_gives_and_leaves_other_layers_in_16_bits(device, tmp_path):
    shutil.copy(AWQ / "config.json", tmp_path)
    shutil.copy(AWQ / "dequantized.safetensors", tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    assert "k_proj" in config.pop("quantization_config")["modules_to_not_convert"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, stock = narrowcast.from_pretrained(AWQ), AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_holds_the_values_of(model, stock, 5, device)
    assert model.get_parameter("model.layers.0.self_attn.k_proj.weight").dtype == torch.float16
    assert_runs_like(model, stock, device)


@pytest.mark.parametrize("width", [64, 96])  # an even and an odd number of scales in a row
def test_mxfp4_has_the_values_that_transformers_gives(width, device, tmp_path):
    def change(tensors):
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(key).shape
            tensors[key + "_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16)).byte()
            tensors[key + "_scales"] = torch.randint(119, 123, (experts, outputs, inputs // 32)).byte()

    tiny_model("gpt_oss", intermediate_size=width, num_experts_per_tok=4).save_pretrained(tmp_path)
    rewrite(tmp_path, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, change)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=Mxfp4Config(dequantize=True))
    model = narrowcast.from_pretrained(tmp_path)
    assert_holds_the_values_of(model, stock, 4, device)
    assert_runs_like(model, stock, device)


@pytest.mark.parametrize(
    ("quantization", "reason"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "the method 'bitsandbytes'"),
        ({"load_in_8bit": True}, "the method 'bitsandbytes'"),
        ({"bits": 4, "group_size": 64}, "names no quant_method"),
        ({"desc_act": False, "bits": 2}, "GPTQ in 2 bits"),
        ({"quant_method": "gptq", "dynamic": {"+:.*down_proj": {"bits": 3}}}, "GPTQ in 3 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "'marlin' layout"),
        ({"quant_method": "gptq", "group_size": 0}, "groups of 0"),
        ({"quant_method": "gptq", "dynamic": ["down_proj"]}, "quantization_config .* is damaged"),
        ({"quant_method": "auto-round", "extra_config": {"lm_head": {"bits": 8}}}, "AutoRound in 8 bits"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "AutoRound's mx_fp weights"),
        ({"quant_algo": "W8A8_SQ_PER_CHANNEL"}, "INT8 activations"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        (compressed({"type": "int", "num_bits": 4}, inputs={"type": "int"}), "INT8 activations"),
        (compressed({"strategy": "channel", "type": "int", "num_bits": 3}), "int3 weights"),
        (compressed({"strategy": "group", "num_bits": 4, "group_size": 32}), "MXFP4"),
        (BLOCK_FP8 | {"weight_block_size": [64, 64]}, r"blocks of \[64, 64\]"),
        ({"quant_method": "awq", "version": "GEMV"}, "only GEMM"),
        ({"quant_method": "awq", "bits": 3}, "3 bits"),
        ({"quant_method": "awq", "zero_point": False}, "without zero points"),
        (compressed({"strategy": "channel", "type": "int"}), "int8 weights"),
        (compressed({"strategy": "channel", "symmetric": False}), "zero points"),
        (compressed({"strategy": "group", "actorder": "group"}), "activation order"),
        (compressed({"strategy": "channel"}, transform_config={"config_groups": {}}), "transforms"),
        (compressed({"strategy": "channel"}, sparsity_config={"format": "sparse-24-bitmask"}), "sparse"),
    ],
)
def test_a_variant_that_cannot_be_held_is_refused_from_config_json_alone(quantization, reason, tmp_path):
    config = json.loads((AWQ / "config.json").read_text()) | {"quantization_config": quantization}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=reason):
        narrowcast.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda t: [t.pop(EXPERT), t.pop(EXPERT + "_scale_inv")], "differ in number"),
        (lambda t: t.pop(EXPERT + "_scale_inv"), f"{EXPERT} is unquantized"),
        (lambda t: t.update({EXPERT + "_scale_inv": torch.ones(2, 1)}), r"shape \[2, 1\], not \[1, 1\]"),
        (lambda t: t.update({EXPERT: t[EXPERT].view(torch.int8)}), "is I8, but only F8_E4M3"),
        (lambda t: t[EXPERT].view(torch.uint8)[3, 4].fill_(255), f"{EXPERT} .* holds a NaN"),
    ],
)
def test_tensors_that_do_not_make_the_experts_are_an_error(change, complaint, tmp_path):
    write_fp8(tmp_path, tiny_model(), BLOCK_FP8)
    rewrite(tmp_path, change=change)
    with pytest.raises(ValueError, match=complaint):
        narrowcast.from_pretrained(tmp_path)


def test_awq_that_scales_an_activation_is_refused(tmp_path):
    shutil.copytree(AWQ, tmp_path, dirs_exist_ok=True)
    rewrite(tmp_path, change=lambda t: t.update({"model.layers.0.mlp.act.scales": torch.ones(8)}))
    with pytest.raises(ValueError, match="scales on an activation"):
        narrowcast.from_pretrained(tmp_path)


def test_an_export_whose_keys_transformers_renames_runs_there(tmp_path):
    pytest.importorskip("compressed_tensors")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 128, "num_key_value_heads": 2, "head_dim": 16}
    vision = sizes | {"image_size": 28, "patch_size": 14}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8", "activations": "unquantized"}})
    model.save_pretrained(tmp_path, format="compressed-tensors")
    assert (
        relative_error(AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits)
        < 0.02
    )
    model.half().model.language_model.layers[0].mlp.up_proj.weight_scales.view(torch.float32).fill_(1e-7)
    with pytest.raises(ValueError, match=r"up_proj.weight do not fit torch.float16"):
        model.save_pretrained(tmp_path, format="compressed-tensors")


def test_awq_scales_that_leave_no_room_for_the_zero_point_are_refused(tmp_path):
    shutil.copytree(AWQ, tmp_path, dirs_exist_ok=True)
    rewrite(tmp_path, change=lambda t: t.update({k: t[k].float() for k in t if k.endswith(".scales")}))
    with pytest.raises(ValueError, match="is F32, but only F16 or BF16"):
        narrowcast.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("family", "block"),
    [
        ("qwen2_moe", {"rules": {"re:.*o_proj|.*0.mlp.experts": None}}),
        ("qwen3_moe", {"activations": "unquantized", "rules": {"re:.*experts": None}}),
        ("mixtral", {"group_size": "tensor"}),
        ("deepseek_v3", {}),
    ],
)
def test_an_export_loads_through_transformers_and_compressed_tensors(family, block, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = tiny_model(family, torch.float32, tie_word_embeddings=family == "mixtral")
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8", **block}})
    model.save_pretrained(tmp_path, format="compressed-tensors")
    assert "narrowcast" not in (tmp_path / "config.json").read_text()

    stock, problems = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=CompressedTensorsConfig(dequantize=True), output_loading_info=True
    )
    assert not any(problems.values())
    expected = load_rounded_weights(
        tiny_model(family, torch.float32, tie_word_embeddings=family == "mixtral"), model
    )
    for name, parameter in expected.named_parameters():
        loaded = stock.get_parameter(name)
        if ".experts." in name and name in quantized_names(model) and torch.equal(loaded, loaded.bfloat16()):
            parameter = parameter.bfloat16()  # as older transformers dequantizes experts
        assert torch.equal(loaded.float(), parameter.float()), name
    assert_holds_the_values_of(narrowcast.from_pretrained(tmp_path), expected, len(quantized_names(model)))


@pytest.mark.parametrize(
    ("family", "left", "ignored"),
    [("granitemoe", "", {0, 1, 10}), ("gpt_oss", "", {0, 1, 10}), ("mixtral", "[.]1[.].*", {1})],
)
def test_unquantized_experts_are_ignored_under_any_name_that_vllm_asks_for(family, left, ignored, tmp_path):
    """It asks for the first expert's projections, below the name of its own module."""
    model = tiny_model(family, num_hidden_layers=11)
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8", "rules": {f"re:.*{left}experts": None}}})
    model.save_pretrained(tmp_path, format="compressed-tensors")
    ignore = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]

    def is_ignored(name):
        return name in ignore or any(re.match(each[3:], name) for each in ignore if each.startswith("re:"))

    for block, part in itertools.product(("mlp", "block_sparse_moe"), ("gate_proj", "down_proj", "w1")):
        assert {i for i in (0, 1, 10) if is_ignored(f"model.layers.{i}.{block}.experts.0.{part}")} == ignored
    assert not any(is_ignored(name.removesuffix(".weight")) for name in quantized_names(model))


def test_exported_experts_run_in_a_process_without_narrowcast(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = tiny_model()
    narrowcast.inject(model, {"narrowcast": {"rules": {"re:.*experts": {"weights": "fp8"}}}})
    model.save_pretrained(tmp_path, format="compressed-tensors")
    script = f"""
import sys, torch, transformers
sys.modules["narrowcast"] = None
model = transformers.AutoModelForCausalLM.from_pretrained(".")
torch.save(model(torch.tensor({TOKENS.tolist()})).logits, "logits.pt")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert relative_error(torch.load(tmp_path / "logits.pt"), model(TOKENS).logits) < 0.02


@pytest.mark.parametrize(
    ("family", "block", "reason"),
    [
        ("mixtral", {"weights": "fp6"}, "is fp6_e3m2/row, which no other library reads.*requantize"),
        ("mixtral", {"weights": "fp4"}, "is fp4_e2m1/32, which compressed-tensors cannot hold"),
        ("mixtral", {"weights": "int4"}, "has 64 inputs, but compressed-tensors needs whole groups of 128"),
        ("mixtral", {"weights": "fp8", "group_size": [128, 128]}, "q_proj.weight, which end within a block"),
        ("mixtral", {"weights": "fp8", "rules": {"re:.*q_proj": {"activations": "unquantized"}}}, "one rule"),
        ("mixtral", {"weights": "fp8", "activations": "unquantized"}, "only on FP8 activations"),
        *(
            (family, {"weights": "fp8", "rules": {f"re:.*1[.].*{left}": None}}, f"joins .* with .*{left}")
            for family, left in [
                ("mixtral", "k_proj"),
                ("mixtral", "experts.down_proj"),
                ("qwen2_moe", "shared_expert.up_proj"),
                ("deepseek_v3", "q_a_proj"),
            ]
        ),
        ("mixtral", {"weights": "fp8", "rules": {"lm_head": {}}}, "would not read lm_head"),
        ("gpt_oss", {"weights": "fp8"}, "give the experts a null rule"),
        ("llama4_text", {"weights": "fp8", "rules": {"re:.*experts": None}}, "like Llama 4's"),
    ],
)
def test_what_cannot_be_exported_is_refused_before_anything_is_written(family, block, reason, tmp_path):
    model = tiny_model(family)
    narrowcast.inject(model, {"narrowcast": block})
    with pytest.raises(ValueError, match=reason):
        model.save_pretrained(tmp_path, format="compressed-tensors")
    assert not list(tmp_path.iterdir())
