"""transformers' keyword arguments are honoured, or refused before a weight is read."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, dynamic_module_utils

import narrowcast
from narrowcast.cli import main
from support import tiny_model

FP8 = {"narrowcast": {"weights": "fp8"}}
BLOCK = {"quant_method": "narrowcast", "weights": "fp8"}
OLD, NEW = "a" * 40, "b" * 40
CODE = """
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

class OwnConfig(Qwen3MoeConfig):
    model_type = "own"

class OwnModel(Qwen3MoeForCausalLM):
    config_class = OwnConfig
"""


def expected_of(folder, **options):
    model = AutoModelForCausalLM.from_pretrained(folder, **options)
    narrowcast.inject(model, FP8)
    return model


def assert_same(given, expected):
    torch.testing.assert_close(given.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.fixture
def folder(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the downloads. `main` moves to another commit after the first. Gives their arguments."""
    calls = []
    for commit, spread in ((OLD, 0.1), (NEW, 0.2)):
        model = tiny_model(initializer_range=spread)
        model.generation_config.max_new_tokens = 5 if commit == OLD else 6
        model.save_pretrained(tmp_path / commit, max_shard_size="60kB")
        (tmp_path / commit / "tokenizer.json").write_text(commit)

    def download(name, file, *, revision, cache_dir, **options):
        calls.append(options | {"cache_dir": cache_dir})
        commit = revision if revision in (OLD, NEW) else OLD if len(calls) == 1 else NEW
        repository = Path(cache_dir, "models--" + name.replace("/", "--"))
        for each in ("refs", f"snapshots/{commit}"):
            (repository / each).mkdir(parents=True, exist_ok=True)
        if revision != commit:
            (repository / "refs/main").write_text(commit)
        if not (tmp_path / commit / file).exists():
            raise EntryNotFoundError(file)
        return str(shutil.copy(tmp_path / commit / file, repository / "snapshots" / commit))

    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", download)
    monkeypatch.setattr("transformers.utils.hub.list_repo_templates", lambda *_, **__: [])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "default"))
    return calls


@pytest.mark.parametrize(("revision", "commit"), [(None, OLD), (NEW, NEW)])
def test_every_file_comes_from_one_commit_and_by_the_given_options(revision, commit, hub, tmp_path):
    options = {"token": "secret", "cache_dir": str(tmp_path / "cache"), "local_files_only": True}
    model = narrowcast.from_pretrained("someone/model", FP8, revision=revision, **options)
    assert_same(model, expected := expected_of(tmp_path / commit))
    assert model.generation_config.max_new_tokens == expected.generation_config.max_new_tokens
    assert len(hub) > 4 and all(options.items() <= call.items() for call in hub)


def test_the_command_takes_the_tokenizer_from_the_commit_of_the_weights(hub, tmp_path):
    (config := tmp_path / "ds.json").write_text(json.dumps(FP8))
    assert main(["quantize", "someone/model", str(tmp_path / "out"), "--config", str(config)]) == 0
    assert_same(narrowcast.from_pretrained(tmp_path / "out"), expected_of(tmp_path / OLD))
    assert (tmp_path / "out/tokenizer.json").read_text() == OLD


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float32},
        {"dtype": "float16", "attn_implementation": "eager", "experts_implementation": "eager"},
        {"torch_dtype": "auto", "device_map": None, "use_safetensors": True, "low_cpu_mem_usage": True},
        {"num_experts_per_tok": 1, "use_cache": False, "pad_token_id": 7},
    ],
)
def test_arguments_mean_what_they_do_to_transformers(options, tmp_path):
    tiny_model().save_pretrained(tmp_path / "inner")
    model = narrowcast.from_pretrained(tmp_path, FP8, subfolder="inner", **options)
    assert_same(model, expected := expected_of(tmp_path, subfolder="inner", **options))
    for facts in (
        lambda m: (m.config.to_dict(), m.generation_config),
        lambda m: (m.config._attn_implementation, m.config._experts_implementation),
    ):
        assert facts(model) == facts(expected)


def test_a_quantized_checkpoint_takes_another_dtype(tmp_path):
    (model := tiny_model()).config.dtype = torch.bfloat16
    narrowcast.inject(model, FP8)
    model.save_pretrained(tmp_path)
    for load in (narrowcast.from_pretrained, AutoModelForCausalLM.from_pretrained):
        assert_same(load(tmp_path, dtype=torch.float32), model.float())


def test_keys_are_renamed_as_key_mapping_says(folder):
    expected, file = expected_of(folder), folder / "model.safetensors"
    save_file({key.replace("self_attn", "attn"): t.clone() for key, t in load_file(file).items()}, file)
    mapping = {"key_mapping": {r"\.attn\.": ".self_attn."}}
    assert_same(narrowcast.from_pretrained(folder, FP8, **mapping), expected)
    assert_same(AutoModelForCausalLM.from_pretrained(folder, quantization_config=BLOCK, **mapping), expected)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"num_hiden_layers": 1}, "does not take num_hiden_layers"),
        ({"variant": "fp16"}, "does not take variant"),
        ({"ignore_mismatched_sizes": True}, "does not take ignore_mismatched_sizes"),
        ({"device_map": "auto"}, "does not take device_map; call model.to"),
        ({"distributed_config": {"tp_size": 2}}, "does not take distributed_config"),
        ({"quantization_config": BLOCK}, "as the second argument"),
        ({"use_safetensors": False}, "pickled checkpoints are not read"),
        ({"dtype": torch.int8}, "must be bfloat16"),
        ({"attn_implementation": "fastest"}, "fastest"),
        ({"revision": "v2"}, "has no revisions"),
        ({"subfolder": "absent"}, "there is no directory .*absent"),
    ],
)
def test_any_other_argument_is_refused_before_the_weights_are_looked_for(options, complaint, folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=complaint):
        narrowcast.from_pretrained(folder, FP8, **options)


def test_transformers_is_not_let_split_a_model_that_it_quantizes(folder):
    config = AutoConfig.from_pretrained(folder)
    config.distributed_config = {"tp_size": 2}  # where transformers puts that argument
    with pytest.raises(ValueError, match="cannot spread a model by distributed_config"):
        AutoModelForCausalLM.from_pretrained(folder, config=config, quantization_config=BLOCK)


def test_a_checkpoints_code_runs_only_if_it_is_trusted_and_is_saved_with_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (model := tiny_model()).save_pretrained(folder := tmp_path / "own", save_original_format=False)
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own"}
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["OwnModel"]}))
    (folder / "own.py").write_text(CODE)
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        narrowcast.from_pretrained(folder, FP8)
    assert not list(tmp_path.glob("modules/**/own.py"))

    narrowcast.from_pretrained(folder, FP8, trust_remote_code=True).save_pretrained(tmp_path / "saved")
    shutil.rmtree(folder)
    loaded = narrowcast.from_pretrained(tmp_path / "saved", trust_remote_code=True)
    narrowcast.inject(model, FP8)
    assert_same(loaded, model)
    assert type(loaded).__name__ == "OwnModel"
