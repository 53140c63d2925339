import copy
import cProfile
import functools
import json
import os
import random
import re
import resource
import subprocess
import sys

import peft
import pytest
import torch
import xxhash
from safetensors.torch import load, load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    Trainer,
    TrainingArguments,
)
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

import narrowcast
from narrowcast.checkpoint import digests
from support import BITS, FAMILIES, ROOT, assert_unchanged, quantized_names, snapshot, tiny_model

VERSION_1 = ROOT / "tests/data/version_1"
FP6 = {"narrowcast": {"weights": "fp6"}}
TOKENS = torch.arange(3, 12)[None]
QUERY = "model.layers.0.self_attn.q_proj.weight"


def injected(family="qwen3_moe", block=FP6["narrowcast"], **settings):
    model = tiny_model(family, **settings)
    # As in a model that was loaded, whose buffers are not cast, nor what its class keeps in fp32.
    in_fp32 = tuple(model._keep_in_fp32_modules_strict or ())
    for tensor in (*model.buffers(), *(p for name, p in model.named_parameters() if name.endswith(in_fp32))):
        tensor.data = tensor.data.float()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    narrowcast.inject(model, {"narrowcast": block})
    return model


def through_transformers(folder, **options):
    model, problems = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(problems.values())
    return model


LOADERS = [narrowcast.from_pretrained, through_transformers]


def assert_same(given, expected, device="cpu"):
    torch.testing.assert_close(given.cpu().state_dict(), expected.cpu().state_dict(), rtol=0, atol=0)
    assert [type(module) for module in given.modules()] == [type(module) for module in expected.modules()]
    tokens = TOKENS.to(device)
    assert torch.equal(given.to(device)(tokens).logits, expected.to(device)(tokens).logits)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def saved(tmp_path):
    injected().save_pretrained(tmp_path, max_shard_size="30kB")
    return tmp_path


@pytest.mark.filterwarnings("error:the model has no use")
@pytest.mark.parametrize(
    ("family", "block"),
    [
        *(("qwen2_moe", {"weights": format}) for format in BITS if format != "fp12_e4m7"),
        *((family, {"weights": "fp4"}) for family in FAMILIES),
        ("mixtral", {"weights": "fp8", "group_size": [128, 128], "activations": "unquantized"}),
        ("gpt_oss", {"weights": "fp8", "group_size": "tensor"}),
        ("qwen3_moe", {"rules": {"lm_head": {"weights": "int4"}, "re:.*down_proj": {"weights": "fp6"}}}),
    ],
)
def test_a_saved_model_reloads_with_the_same_logits(family, block, device, tmp_path):
    model = injected(family, block).to(device)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path, max_shard_size="40kB")
    for loader in LOADERS:
        assert_same(loaded := loader(tmp_path), model, device)
        assert loaded.generation_config.max_new_tokens == 7


@pytest.mark.parametrize("loader", LOADERS)
def test_a_tied_head_is_saved_once_and_stays_tied(loader, tmp_path):
    model = injected(tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    (shard,) = tmp_path.glob("*.safetensors")
    assert "lm_head.weight" not in load_file(shard)
    assert_same(loaded := loader(tmp_path), model)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_experts_in_host_memory_are_saved_and_can_be_loaded_to_either_place(device, tmp_path):
    offload = {"offload_experts": {"gpu_cache_gb": 0}}
    injected(block={"weights": "fp6"} | offload).save_pretrained(tmp_path)
    assert_same(narrowcast.from_pretrained(tmp_path), injected(), device)
    model = narrowcast.from_pretrained(tmp_path, {"narrowcast": offload})
    assert not any(".experts." in name for name, _ in model.named_parameters())
    assert_same(model, injected(), device)


def test_a_copy_and_a_base_model_save_their_own_weights(tmp_path):
    model = injected()
    clone = copy.deepcopy(model)
    clone.model.norm.weight.data.fill_(2)
    clone.save_pretrained(tmp_path / "clone")
    assert_same(narrowcast.from_pretrained(tmp_path / "clone"), clone)
    model.model.save_pretrained(tmp_path / "base")
    assert torch.equal(AutoModel.from_pretrained(tmp_path / "base")(TOKENS)[0], model.model(TOKENS)[0])


def test_a_model_with_adapters_is_saved_only_without_them(tmp_path):
    adapted = narrowcast.get_peft_model(injected(), peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="has adapters in it"):
        adapted.get_base_model().save_pretrained(tmp_path)
    adapted.unload().save_pretrained(tmp_path)
    assert_same(narrowcast.from_pretrained(tmp_path), injected())


def test_the_trainer_saves_and_resumes(tmp_path):
    def trainer_of(model):
        settings = {"max_steps": 2, "save_steps": 1, "use_cpu": True, "disable_tqdm": True}
        rows = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 2
        return Trainer(model, TrainingArguments(tmp_path, learning_rate=0.01, **settings), train_dataset=rows)

    model, resumed = (injected(block={"weights": "fp6", "training": "frozen"}) for _ in range(2))
    trainer_of(model).train()
    assert_same(narrowcast.from_pretrained(tmp_path / "checkpoint-2"), model.eval())
    trainer_of(resumed).train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_same(resumed.eval(), model)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"variant": "small"}, "does not take variant"),
        ({"safe_serialization": False}, "does not take safe_serialization"),
        ({"save_original_format": True}, "leave out save_original_format"),
        ({"format": "gguf"}, "must be 'narrowcast' or 'compressed-tensors'"),
        ({"state_dict": {"lm_head.weight": torch.empty(0)}}, "lacks the whole of"),
    ],
)
def test_a_save_that_is_refused_changes_nothing(options, complaint, saved):
    before = contents(saved)
    with pytest.raises((TypeError, ValueError), match=complaint):
        injected().save_pretrained(saved, **options)
    assert contents(saved) == before


@pytest.mark.parametrize("wrapper", [functools.partial(torch.compile, backend="eager"), checkpoint_wrapper])
def test_a_layer_that_a_wrapper_has_renamed_is_not_saved(wrapper, saved):
    model, before = injected(), contents(saved)
    model.model.layers[0] = wrapper(model.model.layers[0])
    with pytest.raises(ValueError, match=r"a wrapper has renamed a layer to model\.layers\.0\._"):
        model.save_pretrained(saved)
    assert contents(saved) == before


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("model.norm.weight", "holds a NaN"), (QUERY + "_scales", r"cast to torch\.float32")],
)
def test_tensors_that_could_not_be_loaded_do_not_replace_a_checkpoint(name, complaint, saved):
    model, before = injected(), contents(saved)
    model.get_parameter(name).data = model.get_parameter(name).data * torch.nan
    with pytest.raises(ValueError, match=f"{name} {complaint}"):
        model.save_pretrained(saved, max_shard_size="20KB")
    assert contents(saved) == before


@pytest.mark.parametrize("format", ["narrowcast", "compressed-tensors"])
def test_a_config_that_is_saved_alone_leaves_the_checkpoint_readable(format, tmp_path):
    model = injected(block={"weights": "fp8"})
    model.save_pretrained(tmp_path, format=format)
    model.config.use_cache = False
    model.config.save_pretrained(tmp_path)
    loaded = narrowcast.from_pretrained(tmp_path)
    assert_same(loaded, model)
    assert not loaded.config.use_cache and not hasattr(model.config, "quantization_config")


def test_a_stock_model_that_is_saved_over_ours_is_not_described_as_quantized(saved):
    tiny_model().save_pretrained(saved)
    assert "quantization_config" not in json.loads((saved / "config.json").read_text())


def test_layers_that_a_checkpoint_leaves_unquantized_stay_so_unless_a_rule_covers_them(tmp_path):
    model = injected(block={"weights": "fp6", "rules": {"re:.*self_attn": None}})
    model.save_pretrained(tmp_path)
    for loaded in (narrowcast.from_pretrained(tmp_path, FP6), through_transformers(tmp_path)):
        notes = {row.name: row.note for row in narrowcast.inject(loaded, FP6).layers}  # as an engine does
        assert_same(loaded, model)
        assert notes[QUERY] == "unquantized in the checkpoint"
    ruled = {"narrowcast": {"weights": "fp6", "rules": {"model.layers.0": {}}}}
    added = quantized_names(narrowcast.from_pretrained(tmp_path, ruled)) - quantized_names(model)
    assert added == {QUERY.replace("q_proj", f"{x}_proj") for x in "qkvo"}


def test_a_config_may_say_how_to_run_and_quantize_more_but_not_contradict(saved):
    block = {"weights": "fp6", "activations": "unquantized", "rules": {"lm_head": {"weights": "fp8"}}}
    assert_same(narrowcast.from_pretrained(saved, {"narrowcast": block}), injected(block=block))
    model = narrowcast.from_pretrained(saved, {"narrowcast": {"kernel": "reference"}})
    assert model.model.layers[0].self_attn.q_proj.storage["weight"].scheme.kernel == "reference"
    for block, complaint in [
        ({"weights": "fp8"}, f"{QUERY} is stored as fp6_e3m2/row, but it asks for fp8_e4m3/row"),
        ({"weights": "fp6", "group_size": 32}, "asks for fp6_e3m2/32"),
        ({"weights": "fp6", "rules": {QUERY: None}}, "leaves it alone"),
        ({"training": "fp8"}, "cannot train it"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            narrowcast.from_pretrained(saved, {"narrowcast": block})


def edit_description(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))


def first_shard(folder):
    return next(path for path in folder.glob("*.safetensors") if QUERY in load_file(path))


def edit_shard(folder, changes):
    shard = first_shard(folder)
    tensors = {key: value.clone() for key, value in load_file(shard).items()} | changes
    save_file(tensors, shard, digests.as_metadata(tensors))


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda f: os.truncate(first_shard(f), 5000), r"safetensors is truncated"),
        (lambda f: save_file(load((s := first_shard(f)).read_bytes()), s), "has no digest for"),
        (lambda f: first_shard(f).unlink(), "lacks the shard model-"),
        (
            lambda f: edit_description(f, lambda d: d.update(format_version=3)),
            "version 3.*upgrade narrowcast",
        ),
        (lambda f: edit_description(f, lambda d: d.pop("groups")), "damaged .groups"),
        (
            lambda f: edit_description(f, lambda d: d["groups"][0]["scheme"].update(weights="fp6_e2m3")),
            "is fp6_e3m2/row, layout 3, but config.json says fp6_e2m3/row",
        ),
        (lambda f: edit_shard(f, {QUERY + "_codes": torch.zeros(64, 47).byte()}), r"not \[64, 48\]"),
        (lambda f: edit_shard(f, {QUERY + "_scales": torch.full((64, 1), -1).int()}), "holds a NaN"),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_an_error_that_says_so(damage, complaint, saved):
    damage(saved)
    for loader in LOADERS:
        with pytest.raises((ValueError, FileNotFoundError), match=complaint):
            loader(saved)


def test_a_nan_code_is_refused_even_under_a_digest_that_fits(tmp_path):
    injected(block={"weights": "fp8"}).save_pretrained(tmp_path)
    edit_shard(tmp_path, {QUERY + "_codes": torch.eye(64).byte() * 0xFF})
    for loader in LOADERS:
        with pytest.raises(ValueError, match=f"{QUERY}_codes .* holds a NaN"):
            loader(tmp_path)


def flip(shard, position, bit):
    data = bytearray(shard.read_bytes())
    data[position] ^= 1 << bit
    shard.write_bytes(data)


def header_of(shard):
    """Each tensor's entry, and where the data start."""
    data = shard.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:start]), start


@pytest.mark.parametrize("format", ["narrowcast", "compressed-tensors"])
def test_a_flipped_bit_in_any_tensor_is_an_error_that_names_it(format, tmp_path, monkeypatch):
    monkeypatch.setattr("narrowcast.checkpoint.reader.CHUNK_BYTES", 1000)
    injected(block={"weights": "fp8"}, num_hidden_layers=1, num_experts=2).save_pretrained(
        tmp_path, format=format
    )
    (shard,) = tmp_path.glob("*.safetensors")
    (header, start), chance = header_of(shard), random.Random(0)
    spans = {key: range(*entry["data_offsets"]) for key, entry in header.items() if key != "__metadata__"}
    for key in filter(spans.get, spans):
        where = start + chance.choice(spans[key]), chance.randrange(8)
        flip(shard, *where)
        for loader in LOADERS if format == "narrowcast" else LOADERS[:1]:
            with pytest.raises(ValueError, match=f"{key} in .* does not match its digest"):
                loader(tmp_path)
        flip(shard, *where)


def test_a_flipped_bit_in_a_header_is_an_error_or_changes_nothing(tmp_path):
    (model := injected(num_hidden_layers=1)).save_pretrained(tmp_path)
    (shard,) = tmp_path.glob("*.safetensors")
    chance, refused = random.Random(0), 0
    for position in chance.sample(range(header_of(shard)[1]), 40):
        flip(shard, position, bit := chance.randrange(8))
        try:
            loaded = narrowcast.from_pretrained(tmp_path)
        except ValueError:
            refused += 1
        else:
            assert_same(loaded, model)
        flip(shard, position, bit)
    assert refused > 30


@pytest.mark.parametrize("block", [{}, {"offload_experts": {"gpu_cache_gb": 0}}])
@pytest.mark.parametrize("cast", ["", "experts.down_proj_scales", "o_proj.weight_codes"])
def test_a_state_dict_whose_packed_tensors_were_cast_is_refused_before_any_is_loaded(block, cast):
    model, other = (injected(block={"weights": "fp8"} | block, initializer_range=r) for r in (0.1, 0.2))
    state = {key: t.bfloat16() if key.endswith(cast) else t for key, t in other.state_dict().items()}
    before = snapshot(model)
    for options in ({}, {"strict": False, "assign": True}):
        with pytest.raises(ValueError, match=f"{cast} cast to torch.bfloat16"):
            model.load_state_dict(state, **options)
    assert_unchanged(model, before)


def test_a_checkpoint_may_have_more_shards_than_a_process_has_open_files(tmp_path):
    (model := injected(num_hidden_layers=8)).save_pretrained(tmp_path, max_shard_size=1)
    assert len(list(tmp_path.glob("*.safetensors"))) > 80
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 30, before[1]))
    try:
        loaded = [loader(tmp_path) for loader in LOADERS]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    for each in loaded:
        assert_same(each, model)


@pytest.mark.parametrize("format", ["narrowcast", "compressed-tensors"])
def test_the_work_of_saving_and_loading_grows_linearly_with_the_layers(format, tmp_path):
    def calls(layers):
        model = injected(block={"weights": "fp8"}, num_hidden_layers=layers, num_experts=2)
        re.purge()  # transformers compiles patterns for each layer, which earlier tests may have cached
        with cProfile.Profile() as profile:
            model.save_pretrained(tmp_path / str(layers), format=format)
            narrowcast.from_pretrained(tmp_path / str(layers))
        return sum(entry.callcount for entry in profile.getstats())

    _, few, more, most = map(calls, (1, 2, 12, 22))  # the first warms the caches
    assert most - more < 1.01 * (more - few)


def test_transformers_without_narrowcast_refuses_the_checkpoint(saved, monkeypatch):
    monkeypatch.delitem(AUTO_QUANTIZATION_CONFIG_MAPPING, "narrowcast")
    with pytest.raises(RuntimeError, match="mismatched"):
        AutoModelForCausalLM.from_pretrained(saved)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
def test_transformers_quantizes_while_loading_as_inject_would_afterwards(family, device, tmp_path):
    tiny_model(family, tie_word_embeddings=True).save_pretrained(tmp_path)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path)
    narrowcast.inject(expected, FP6)
    for config in (FP6, FP6["narrowcast"]):
        config = {"quant_method": "narrowcast", **config}
        model = through_transformers(tmp_path, quantization_config=config, device_map=device)
        assert {parameter.device.type for parameter in model.parameters()} == {device}
        assert_same(model, expected, device)


def test_a_device_map_over_several_devices_is_refused(saved):
    with pytest.raises(ValueError, match="name one device"):
        AutoModelForCausalLM.from_pretrained(saved, device_map={"model": "cpu", "lm_head": "disk"})


def test_the_quantizer_is_registered_if_transformers_is_imported_first():
    """In the other tests, narrowcast is."""
    script = "import transformers.quantizers.auto as a, narrowcast; a.AUTO_QUANTIZER_MAPPING['narrowcast']"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_narrowcast_works_where_transformers_cannot_be_imported():
    script = (
        "import sys; sys.modules['transformers'] = None; import narrowcast, torch; "
        "narrowcast.inject(torch.nn.Linear(8, 8), {'narrowcast': {'weights': 'fp8'}})"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize("loader", LOADERS)
def test_the_version_1_checkpoint_gives_the_logits_of_its_weights(loader, device):
    """Those came from the stock model, with the weights that tests/support.py decodes from the files."""
    model = loader(VERSION_1).to(device)
    expected = load_file(VERSION_1 / "expected.safetensors", device=device)
    assert len(quantized_names(model)) == 13
    torch.testing.assert_close(model(expected["tokens"]).logits, expected["logits"], rtol=1e-4, atol=1e-4)


def test_saving_writes_version_2_which_is_version_1_with_digests(tmp_path):
    narrowcast.from_pretrained(VERSION_1).save_pretrained(tmp_path)
    given, expected = (
        (json.loads((f / "config.json").read_text())["quantization_config"], load_file(*f.glob("model-*")))
        for f in (tmp_path, VERSION_1)
    )
    assert given[0] == expected[0] | {"format_version": 2}
    torch.testing.assert_close(given[1], expected[1], rtol=0, atol=0)
    (shard,) = tmp_path.glob("model-*")
    header, start = header_of(shard)
    stored, data = json.loads(header.pop("__metadata__")["xxh3_64"]), shard.read_bytes()[start:]
    assert stored == {k: xxhash.xxh3_64_hexdigest(data[slice(*v["data_offsets"])]) for k, v in header.items()}


@pytest.mark.parametrize("outside", ["../elsewhere.safetensors", "/elsewhere.safetensors"])
def test_an_index_cannot_name_a_file_outside_the_checkpoint(saved, outside):
    (saved / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": outside}}))
    with pytest.raises(ValueError, match="no file inside it"):
        narrowcast.from_pretrained(saved)


def test_transformers_adds_a_new_head_to_a_quantized_checkpoint(saved):
    model = AutoModelForSequenceClassification.from_pretrained(saved, num_labels=3)
    tokens = torch.arange(3, 9)[None]
    expected = narrowcast.from_pretrained(saved).model(tokens).last_hidden_state[:, -1] @ model.score.weight.T
    torch.testing.assert_close(model(tokens).logits, expected)
