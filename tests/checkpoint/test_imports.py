"""Imports of GPTQ, AutoRound, ModelOpt and compressed-tensors, and requantizing."""

import json
import shutil

import peft
import pytest
import torch
from imported import DATA, assert_has_the_values_of, edited, values_at
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import narrowcast
from narrowcast import ops
from narrowcast.checkpoint.formats import nibbles
from narrowcast.module_inject.planning import Memory
from narrowcast.module_inject.planning.memory import packed_bytes
from support import load_rounded_weights, quantized_names, relative_error

NAMES = sorted(path.parent.name for path in DATA.glob("*/digests.json"))
TOKENS = torch.arange(3, 12)[None]
QUERY, UP = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts.1.up_proj"

pytestmark = pytest.mark.filterwarnings(
    "error:the model has no use", "ignore:the model has no use.*input_scale"
)


def stock_copy(model):
    stock = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**model.config.to_dict()), dtype=model.dtype
    )
    stock.load_state_dict(model.state_dict(), strict=False)
    return load_rounded_weights(stock, model).eval()


@pytest.mark.parametrize("name", NAMES)
def test_an_import_has_the_values_that_its_library_gives_and_keeps_them_when_saved(name, device, tmp_path):
    model = narrowcast.from_pretrained(DATA / name, dtype=torch.float32)
    expected = stock_copy(model)(TOKENS).logits
    assert_has_the_values_of(model.to(device), name)
    assert relative_error(model(TOKENS.to(device)).logits.cpu(), expected) < 1e-4
    model.save_pretrained(tmp_path)
    assert_has_the_values_of(narrowcast.from_pretrained(tmp_path), name)


@pytest.mark.parametrize("name", ["gptq_act_order", "modelopt_nvfp4", "compressed_act_order"])
def test_an_import_takes_adapters_offloading_and_transformers_loader(name, tmp_path):
    model = narrowcast.from_pretrained(DATA / name, dtype=torch.float32)
    stock, expected = stock_copy(model), model(TOKENS).logits
    block = {"weights": "int4", "group_size": 32} if "act_order" in name else {}
    config = {"narrowcast": block | {"offload_experts": {"gpu_cache_gb": 0}}}
    offloaded = narrowcast.from_pretrained(DATA / name, config, dtype=torch.float32)
    assert torch.equal(offloaded(TOKENS).logits, expected)
    offloaded.save_pretrained(tmp_path)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS).logits, expected)

    targets = {
        "target_modules": ["q_proj"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    }
    ours = narrowcast.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **targets))
    theirs = peft.get_peft_model(stock, peft.LoraConfig(**targets))
    peft.set_peft_model_state_dict(theirs, peft.get_peft_model_state_dict(ours))
    for each in (ours, theirs):
        each(TOKENS, labels=TOKENS).loss.backward()
    given, wanted = ([p.grad for p in each.parameters() if p.requires_grad] for each in (ours, theirs))
    assert len(given) == 6 and max(map(relative_error, given, wanted)) < 1e-4
    merged = ours.merge_and_unload()
    assert relative_error(merged(TOKENS).logits, theirs(TOKENS).logits) < 1e-4
    assert merged.state_dict().keys() == theirs.unload().state_dict().keys()


@pytest.mark.parametrize("name", ["modelopt_fp8_llama4", "compressed_act_order", "modelopt_nvfp4"])
def test_an_import_takes_no_more_memory_than_its_file_but_for_a_word_in_each_row(name):
    model = narrowcast.from_pretrained(DATA / name)
    rows = sum(p.shape[:-1].numel() for key, p in model.named_parameters() if key.endswith("_codes"))
    on_disk = sum(tensor.nbytes for tensor in load_file(DATA / name / "model.safetensors").values())
    assert sum(p.nbytes for p in model.parameters()) <= on_disk + 4 * rows * ("modelopt" in name)


@pytest.mark.parametrize("bits_of_zero", [0, 4])
@pytest.mark.parametrize("scales_type", ["F16", "BF16"])
@pytest.mark.parametrize("size", [16, 32, 64, 128])
def test_int4_of_any_shape_takes_at_most_5_percent_more_than_its_file(size, scales_type, bits_of_zero):
    for inputs in range(128, 2**13, max(size, 64)):
        shape, groups = torch.Size((8, inputs)), inputs // size
        scheme = nibbles.int4_scheme(shape, groups, [size], scales_type, has_zeros=bits_of_zero > 0)
        assert sum(packed_bytes(shape, scheme)) <= 1.05 * (4 * inputs + groups * (16 + bits_of_zero)), inputs


def test_experts_whose_scales_differ_in_type_are_stacked_as_words(tmp_path):
    def widen(tensors):
        tensors[UP + ".weight_scale"] = tensors[UP + ".weight_scale"].float()

    assert_has_the_values_of(
        narrowcast.from_pretrained(edited("compressed_mixed", tmp_path, widen)), "compressed_mixed"
    )


def test_awq_keeps_the_words_that_its_state_dicts_have():
    state = narrowcast.from_pretrained(DATA.parent / "awq").state_dict()
    assert bytes(state[QUERY + ".weight_layout"].tolist()) == b"int4/32, layout 3"


def test_gptq_v2_stores_its_zero_points_as_they_are(tmp_path):
    def to_v2(tensors):  # as GPTQModel converts them
        for key in [key for key in tensors if key.endswith("qzeros")]:
            tensors[key] += 0x11111111

    model = narrowcast.from_pretrained(edited("gptq_act_order", tmp_path, to_v2, checkpoint_format="gptq_v2"))
    assert_has_the_values_of(model, "gptq_act_order")


def test_only_weights_whose_groups_are_shuffled_are_permuted(tmp_path):
    def in_order(tensors):
        for key in (QUERY, UP, UP.replace("up_", "gate_")):
            tensors[key + ".g_idx"] = torch.arange(64).int() // 32

    model = narrowcast.from_pretrained(edited("gptq_act_order", tmp_path, in_order))
    schemes = {row.name: row.scheme for row in narrowcast.inject(model, {"narrowcast": {}}).layers}
    assert (schemes[QUERY + ".weight"], schemes[QUERY.replace("q_", "k_") + ".weight"]) == (
        "int4/32",
        "int4/32/act_order",
    )
    shuffled, plain = model.model.layers[0].mlp.experts.gate_up_proj_perm
    assert plain.equal(torch.arange(64)) and not shuffled.equal(plain)


def test_modelopt_is_known_by_its_own_file_alone(tmp_path):
    shutil.copytree(DATA / "modelopt_nvfp4", tmp_path, dirs_exist_ok=True)
    config, own = json.loads((tmp_path / "config.json").read_text()), tmp_path / "hf_quant_config.json"
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    own.write_text(own.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_has_the_values_of(narrowcast.from_pretrained(tmp_path), "modelopt_nvfp4")


def test_unquantized_experts_that_are_stored_one_by_one_are_stacked_too(tmp_path):
    name, path = "compressed_nvfp4_llama4", "model.layers.0.feed_forward.experts"
    model = narrowcast.from_pretrained(DATA / name)

    def dequantize(tensors):
        for key in [key for key in tensors if key.startswith(path)]:
            del tensors[key]
            tensors[key.rpartition(".")[0] + ".weight"] = values_at(model, key.rpartition(".")[0])

    experts = narrowcast.from_pretrained(edited(name, tmp_path, dequantize)).get_submodule(path)
    for weight in ("gate_up_proj", "down_proj"):
        assert torch.equal(experts.get_parameter(weight), values_at(model, f"{path}.{weight}").mT.bfloat16())


def cut(key, index):
    return lambda tensors: tensors.update({key: tensors[key][index]})


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("gptq_act_order", lambda t: t[UP + ".g_idx"][5].fill_(2), f"{UP}.g_idx .* names the group 2"),
        ("gptq_act_order", lambda t: t[UP + ".g_idx"][5].fill_(-1), f"{UP}.g_idx .* names the group -1"),
        ("gptq_act_order", lambda t: t[UP + ".g_idx"].fill_(1), f"{UP}.g_idx .* 32 inputs in each group"),
        ("gptq_act_order", lambda t: t.pop(UP + ".g_idx"), f"{UP}.qweight .* differ in activation order"),
        ("gptq_act_order", cut(UP + ".scales", slice(1)), rf"{UP}.scales .* \[1, 64\], not \[2, 64\]"),
        ("gptq_act_order", cut(UP + ".qweight", slice(4)), f"{UP}.qweight is damaged"),
        ("gptq_act_order", cut(UP + ".qweight", 0), f"{UP}.qweight .* is no matrix"),
        ("gptq_act_order", lambda t: t.pop(UP + ".qzeros"), f"lacks {UP}.qzeros"),
        ("auto_round_symmetric", cut(QUERY + ".qweight", slice(7)), rf"\[64, 56\], .* by {QUERY}.qweight"),
        ("compressed_mixed", cut(UP + ".weight_packed", slice(63)), rf"{UP}.weight_packed .* \[63, 8\]"),
        ("compressed_mixed", lambda t: t.pop(UP + ".weight_scale"), f"lacks {UP}.weight_scale"),
        ("compressed_mixed", lambda t: t.pop(UP + ".weight_zero_point"), "lacks .*weight_zero_point"),
        ("compressed_mixed", lambda t: t.update({UP + ".weight_scale": torch.rand(64, 2)}), "all of fp32"),
        ("modelopt_nvfp4", cut(QUERY + ".weight_scale", slice(9)), rf"{QUERY}.weight_scale .* \[9, 4\]"),
        ("modelopt_nvfp4", lambda t: t[QUERY + ".weight_scale_2"].neg_(), "weight_scale_2 .* not a positive"),
        ("modelopt_nvfp4", lambda t: t[QUERY + ".weight_scale"].view(torch.uint8).fill_(127), "holds a NaN"),
        ("modelopt_nvfp4", lambda t: t.update({QUERY + ".pre_quant_scale": torch.ones(64)}), "an activation"),
    ],
)
def test_a_damaged_tensor_is_an_error_that_names_it(name, change, complaint, tmp_path):
    with pytest.raises(ValueError, match=complaint):
        narrowcast.from_pretrained(edited(name, tmp_path, change))


def test_a_truncated_file_is_an_error_that_names_the_tensor_in_which_it_ends(tmp_path):
    file = (
        edited("gptq_act_order", tmp_path, lambda t: t.update(last=torch.ones(8).bool()))
        / "model.safetensors"
    )
    file.write_bytes(file.read_bytes()[:-3])  # the narrowest type comes last
    with pytest.raises(ValueError, match="it ends within last"):
        narrowcast.from_pretrained(tmp_path)


def test_gguf_is_refused_by_its_name(tmp_path):
    (file := tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for path in (file, tmp_path):
        with pytest.raises(ValueError, match="GGUF, which is not read"):
            narrowcast.from_pretrained(path)


def test_requantize_replaces_a_stored_scheme_and_reports_the_error_against_the_stored_values():
    folder, block = DATA / "modelopt_fp8_llama4", {"weights": "int4", "rules": {QUERY: None}}
    with pytest.raises(ValueError, match='"requantize": true'):
        narrowcast.from_pretrained(folder, {"narrowcast": block})
    config = {"narrowcast": block | {"requantize": True}}
    stored, model = narrowcast.from_pretrained(folder), narrowcast.from_pretrained(folder, config)
    rows = {row.name: row for row in narrowcast.inject(model, config).layers}
    assert (rows[QUERY + ".weight"].scheme, rows[QUERY + ".weight"].relative_error) == (
        "fp8_e4m3/tensor",
        None,
    )
    for name in quantized_names(model) - {QUERY + ".weight"}:
        before, after = (values_at(each, name.removesuffix(".weight")) for each in (stored, model))
        assert torch.equal(after, ops.dequantize(ops.quantize(before.bfloat16(), "int4"), torch.float32))
        assert rows[name].relative_error == pytest.approx(relative_error(after, before), rel=0.01)


def test_a_checkpoint_that_does_not_fit_is_told_to_requantize(monkeypatch):
    folder = DATA / "modelopt_fp8_llama4"
    needed = sum(parameter.nbytes for parameter in narrowcast.from_pretrained(folder).parameters())
    monkeypatch.setattr(Memory, "detect", lambda device: Memory(None, needed - 1))
    with pytest.raises(MemoryError, match='"weights": "fp6_e2m3", "requantize": true'):
        narrowcast.from_pretrained(folder)
