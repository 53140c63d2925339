"""The private names of transformers that loading and saving use."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Qwen3MoeForCausalLM

from narrowcast.integrations.transformers import conversions, hub, models
from narrowcast.integrations.transformers.quantizer import NarrowcastQuantizer
from support import tiny_model


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_conversions_go_both_ways_between_a_model_and_what_transformers_saves(family, tmp_path):
    (model := tiny_model(family)).save_pretrained(tmp_path)
    saved, state = load_file(tmp_path / "model.safetensors"), model.state_dict()
    transforms, inputs, made = conversions.Transforms.of(model), {}, {}
    for name, taken in transforms.match(saved, state):
        inputs.setdefault(name, []).append(taken)
    for name in inputs:
        made |= transforms.run(name, inputs[name], saved.__getitem__)
    torch.testing.assert_close(made, dict(state), rtol=0, atol=0)

    model._weight_conversions = []  # as after loading a checkpoint that needed none
    assert conversions.under_checkpoint_names(model, state).keys() == state.keys()
    reverted = conversions.under_checkpoint_names(conversions.with_own_conversions(model), state)
    torch.testing.assert_close(reverted, saved, rtol=0, atol=0)


def test_a_converter_says_whether_it_stacks_or_transposes():
    model = tiny_model()
    stacking = list(conversions.Transforms.of(model).by_pattern.values())
    assert len(stacking) == 3 and all(map(conversions.only_stacks, stacking))
    assert not any(map(conversions.only_transposes, stacking))
    transpose = conversions.Transpose(1, 2, check_dims=True)
    assert conversions.only_transposes(conversions.WeightConverter("a", "b", operations=[transpose]))


def test_a_meta_model_has_its_buffers_its_fp32_modules_and_the_chosen_attention(tmp_path, monkeypatch):
    monkeypatch.setattr(Qwen3MoeForCausalLM, "_keep_in_fp32_modules_strict", ["q_norm"])
    tiny_model(tie_word_embeddings=True).save_pretrained(tmp_path)
    options = {"attn_implementation": "eager"}
    model = models.meta_model(models.read_config(hub.Repository(tmp_path), **options))
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    given, expected = ({k: (t.dtype, t.shape) for k, t in m.state_dict().items()} for m in (model, loaded))
    assert given == expected and all(parameter.is_meta for parameter in model.parameters())
    torch.testing.assert_close(dict(model.named_buffers()), dict(loaded.named_buffers()), rtol=0, atol=0)
    assert model.config._attn_implementation == "eager"
    assert model.all_tied_weights_keys == {"lm_head.weight": "model.embed_tokens.weight"}


def test_a_class_names_the_keys_that_it_ignores(monkeypatch):
    monkeypatch.setattr(Qwen3MoeForCausalLM, "_keys_to_ignore_on_load_unexpected", ["mtp"])
    assert models.without_ignored(tiny_model(), {"mtp.weight", "other.weight"}) == {"other.weight"}


def test_the_config_and_its_files_are_those_that_transformers_saves(tmp_path):
    model = tiny_model()
    config, files = models.saved_config(model)
    model.save_pretrained(tmp_path)
    assert type(model.config).from_dict(config) == type(model.config).from_json_file(tmp_path / "config.json")
    assert files == {"generation_config.json": (tmp_path / "generation_config.json").read_bytes()}


def test_files_are_found_and_say_which_commit_they_are_from(tmp_path):
    (tmp_path / "there").touch()
    repository, config = hub.Repository(tmp_path), tiny_model().config
    assert repository.find("there") == str(tmp_path / "there") and repository.find("absent") is None
    first, second = (f"cache/snapshots/{digit * 40}/model.safetensors" for digit in "12")
    hub.check_one_commit(config, [first, first])
    with pytest.raises(OSError, match="changed during the download"):
        hub.check_one_commit(config, [first, second])
    assert [hub.size_in_bytes(size) for size in (7, "30kB", "1.5GB")] == [7, 30_000, 1_500_000_000]


def test_the_quantizers_hooks_are_called_in_order_around_the_loading(tmp_path, monkeypatch):
    hooks = ("validate_environment", "_process_model_before_weight_loading", "update_weight_conversions")
    calls = []

    def watch(name, stock):
        def watched(self, *args, **kwargs):
            model = getattr(self, "model", None)
            calls.append((name, model and model.model.norm.weight.is_meta))
            return stock(self, *args, **kwargs)

        monkeypatch.setattr(NarrowcastQuantizer, name, watched)

    for name in (*hooks, "postprocess_model"):
        watch(name, getattr(NarrowcastQuantizer, name))
    tiny_model().save_pretrained(tmp_path)
    block = {"quant_method": "narrowcast", "weights": "fp8"}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=block)
    assert calls == [(hooks[0], None), (hooks[1], None), (hooks[2], True), ("postprocess_model", False)]
    assert not hasattr(model, "hf_quantizer") and not hasattr(model.config, "quantization_config")


def test_our_own_converters_stack_experts_that_are_stored_one_by_one():
    model, path = tiny_model("llama4_text"), "model.layers.0.feed_forward.experts"
    gate, up = torch.randn(2, 4, 48, 64)
    stored = {
        f"{path}.{e}.{name}_proj.weight": both[e]
        for name, both in [("gate", gate), ("up", up)]
        for e in range(4)
    }
    transforms = conversions.Transforms.of(model).with_expert_stacking(transposed=True)
    names, inputs = zip(*transforms.match(stored, model.state_dict()), strict=True)
    assert set(names) == {f"{path}.gate_up_proj"}
    assert transforms.run(names[0], inputs, stored.get)[names[0]].equal(torch.cat([gate, up], 1).mT)
