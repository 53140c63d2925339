import json
import math
import os
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Qwen3MoeForCausalLM

import narrowcast
from narrowcast.checkpoint.reader import Checkpoint
from narrowcast.integrations.transformers.hub import Repository
from narrowcast.module_inject.planning import memory
from narrowcast.module_inject.quantizers import round_to_nearest
from support import FAMILIES, tiny_model

FP6 = {"narrowcast": {"weights": "fp6"}}
EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"
QUERY = "model.layers.1.self_attn.q_proj.weight"


@pytest.fixture
def folder(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    return tmp_path


def edit_tensors(folder, change):
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_loads_as_transformers_does(folder, config=FP6, device="cpu"):
    expected = AutoModelForCausalLM.from_pretrained(folder)
    report = narrowcast.inject(expected, config)
    model = narrowcast.from_pretrained(folder, config)

    for tensors in (torch.nn.Module.state_dict, lambda m: dict(m.named_buffers())):
        torch.testing.assert_close(tensors(model), tensors(expected), rtol=0, atol=0)
    for facts in (
        lambda m: [(name, p.requires_grad) for name, p in m.named_parameters()],  # tied ones appear once
        lambda m: [(type(module), module.training) for module in m.modules()],
        lambda m: (m.generation_config, m.config.to_dict()),
    ):
        assert facts(model) == facts(expected)
    assert narrowcast.inject(model, config) == report
    tokens = torch.arange(3, 12, device=device)[None]
    assert torch.equal(model.to(device)(tokens).logits, expected.to(device)(tokens).logits)
    return model


@pytest.mark.parametrize("shard_size", ["1GB", "20kB"])
@pytest.mark.parametrize("family", FAMILIES)
def test_loading_equals_transformers_followed_by_inject(family, shard_size, device, tmp_path):
    tiny_model(family).save_pretrained(tmp_path, max_shard_size=shard_size)
    assert_loads_as_transformers_does(tmp_path, device=device)


@pytest.mark.parametrize(
    ("terminal", "rank", "shown"), [("1", "0", True), ("1", "1", False), ("0", "0", False)]
)
def test_the_first_rank_shows_progress_on_a_terminal(folder, terminal, rank, shown, monkeypatch, capsys):
    for name, value in (("TTY_COMPATIBLE", terminal), ("RANK", rank), ("TERM", "xterm")):
        monkeypatch.setenv(name, value)
    narrowcast.from_pretrained(folder, FP6)
    written = capsys.readouterr().err
    assert ("loading" in written and "100%" in written) == shown


@pytest.mark.parametrize("original_format", [True, False])
def test_more_than_ten_experts_keep_their_order(original_format, tmp_path):
    tiny_model(num_experts=12).save_pretrained(tmp_path, save_original_format=original_format)
    rules = {"re:.*0.mlp.experts.down_proj": None, "lm_head": {"weights": "int4"}}
    assert_loads_as_transformers_does(tmp_path, {"narrowcast": {"weights": "fp8", "rules": rules}})


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_experts_can_be_loaded_straight_into_host_memory(family, device, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    config = {"narrowcast": {"weights": "fp6", "offload_experts": {"gpu_cache_gb": 0}}}
    model = assert_loads_as_transformers_does(tmp_path, config, device)
    assert not any(".experts." in name for name, _ in model.named_parameters())


@pytest.mark.parametrize("head", ["absent", "alone", "equal", "different"])
def test_tied_weights_stay_tied_unless_the_checkpoint_has_two_values(head, folder):
    def change(tensors):
        if head == "equal":
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors.pop({"absent": "lm_head.weight", "alone": "model.embed_tokens.weight"}.get(head), None)

    edit_config(folder, tie_word_embeddings=True)
    edit_tensors(folder, change)
    model = assert_loads_as_transformers_does(folder)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (head != "different")


@pytest.mark.parametrize(("named", "loaded"), [(None, torch.bfloat16), ("float32", torch.float32)])
def test_the_dtype_is_that_of_config_json_or_else_of_the_tensors(named, loaded, folder):
    edit_config(folder, dtype=named)
    assert assert_loads_as_transformers_does(folder).dtype == loaded


def test_modules_that_transformers_keeps_in_fp32_are_not_rounded(tmp_path, monkeypatch):
    monkeypatch.setattr(Qwen3MoeForCausalLM, "_keep_in_fp32_modules_strict", ["q_norm"])
    original = tiny_model(dtype=torch.float32)
    weight = original.model.layers[0].self_attn.q_norm.weight.data.normal_()
    original.save_pretrained(tmp_path)
    edit_config(tmp_path, dtype="bfloat16")
    model = narrowcast.from_pretrained(tmp_path, FP6)
    assert model.dtype == torch.bfloat16 and torch.equal(
        model.model.layers[0].self_attn.q_norm.weight, weight
    )


def test_the_generation_config_is_loaded_if_there_is_one(folder):
    (folder / "generation_config.json").write_text('{"max_new_tokens": 7}')
    assert assert_loads_as_transformers_does(folder).generation_config.max_new_tokens == 7
    (folder / "generation_config.json").unlink()
    assert assert_loads_as_transformers_does(folder).generation_config.eos_token_id == 2


def test_each_original_weight_is_freed_before_the_next_is_quantized(folder, monkeypatch):
    originals, alive, quantize = [], [], round_to_nearest.quantize_weight

    def watched(weight, scheme):
        alive.append(sum(storage() is not None for storage in originals))
        originals.append(weakref.ref(weight.untyped_storage()))
        return quantize(weight, scheme)

    monkeypatch.setattr(round_to_nearest, "quantize_weight", watched)
    narrowcast.from_pretrained(folder, FP6)
    assert alive == [0] * 12


def test_a_model_that_cannot_fit_is_refused_before_the_weights_are_looked_for(folder, monkeypatch):
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr(memory.Memory, "detect", lambda device: memory.Memory(None, 100_000))
    with pytest.raises(MemoryError, match=r"(?s)do not fit.*fp6"):
        narrowcast.from_pretrained(folder, {"narrowcast": {"weights": "fp8"}})


def test_an_error_in_the_config_comes_before_the_weights_are_looked_for(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="did you mean"):
        narrowcast.from_pretrained(folder, {"narrowcast": {"weights": "fp8", "rules": {"lm_haed": None}}})


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda t: t.pop(QUERY), f"lacks 1 of the model's tensors, such as {QUERY}"),
        (lambda t: t.pop(EXPERT), "cannot make model.layers.1.mlp.experts.gate_up_proj.*missing"),
        (lambda t: t.pop(EXPERT.replace("up", "down")), r"shape is \[3, 64, 32\], not \[4, 64, 32\]"),
        (lambda t: t.update({QUERY: t[QUERY].to(torch.float8_e4m3fn)}), "already quantized.*F8_E4M3"),
        (lambda t: t.update({QUERY + "_codes": t.pop(QUERY).byte()}), "already quantized.*U8"),
    ],
)
def test_tensors_that_do_not_fit_the_model_are_an_error_before_any_is_read(
    change, complaint, folder, monkeypatch
):
    edit_tensors(folder, change)
    read = Checkpoint.read
    monkeypatch.setattr(
        Checkpoint, "read", lambda *a, meta, **k: read(*a, meta=meta or pytest.fail("read"), **k)
    )
    with pytest.raises(ValueError, match=complaint):
        narrowcast.from_pretrained(folder, FP6)


@pytest.mark.parametrize(
    ("key", "value"), [(EXPERT, math.nan), ("model.norm.weight", math.nan), (QUERY, math.inf)]
)
def test_a_value_that_is_not_finite_is_an_error_that_names_its_tensor(key, value, folder):
    edit_tensors(folder, lambda tensors: tensors[key].view(-1)[5].fill_(value))
    with pytest.raises(ValueError, match=f"{key} .*holds a NaN"):
        narrowcast.from_pretrained(folder, FP6)


def test_a_tensor_that_the_model_does_not_use_is_a_warning(folder):
    edit_tensors(folder, lambda tensors: tensors.update(extra=torch.ones(1)))
    with pytest.warns(UserWarning, match="no use for 1 .* extra"):
        narrowcast.from_pretrained(folder, FP6)


def test_a_damaged_or_missing_file_is_an_error_that_names_it(tmp_path):
    tiny_model().save_pretrained(tmp_path, max_shard_size="50kB")
    shard, index = sorted(tmp_path.glob("*.safetensors"))[1], tmp_path / "model.safetensors.index.json"
    for damage, complaint in [
        (lambda: shard.write_bytes(shard.read_bytes()[:-1]), f"{shard.name} is truncated"),
        (lambda: save_file({}, shard), f"{shard.name} lacks"),
        (shard.unlink, f"lacks the shard {shard.name}"),
        (lambda: index.write_text("{"), f"{index.name} is truncated"),
        (lambda: index.rename(tmp_path / "pytorch_model.bin"), "pickled checkpoints are not read"),
    ]:
        damage()
        with pytest.raises((ValueError, FileNotFoundError), match=complaint):
            narrowcast.from_pretrained(tmp_path, FP6)


def test_a_file_that_is_replaced_while_it_is_read_is_an_error(folder):
    checkpoint = Checkpoint(Repository(folder))
    os.utime(folder / "model.safetensors", (0, 0))
    with pytest.raises(OSError, match="changed while it was being read"):
        checkpoint.as_stored(QUERY)


def test_a_missing_directory_is_not_taken_for_a_name_on_the_hub(tmp_path):
    with pytest.raises(FileNotFoundError, match="no directory"):
        narrowcast.from_pretrained(tmp_path / "absent", FP6)


def test_an_adapters_directory_is_sent_to_load_adapter(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="load_adapter"):
        narrowcast.from_pretrained(tmp_path, FP6)


def test_an_adapter_beside_the_model_is_pointed_out(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match=r"also holds an adapter; call narrowcast\.load_adapter"):
        narrowcast.from_pretrained(tmp_path, FP6)


def test_an_unquantized_checkpoint_needs_a_config(folder):
    with pytest.raises(ValueError, match="not quantized; give a config"):
        narrowcast.from_pretrained(folder)


def test_a_quantization_config_over_unquantized_weights_is_refused(folder):
    edit_config(folder, quantization_config={"quant_method": "fp8"})
    with pytest.raises(ValueError, match="already quantized"):
        narrowcast.from_pretrained(folder, FP6)
