import argparse
import json
import math
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import narrowcast
from narrowcast.checkpoint import saving, writer
from narrowcast.cli import main, quantize
from support import ROOT, tiny_model

CONFIG = {"narrowcast": {"weights": "fp8"}}


def command(*arguments):
    return main(["quantize", *map(str, arguments)])


def run(*arguments):
    """Without the handler that turns an error into an exit."""
    parser = argparse.ArgumentParser()
    quantize.add_arguments(parser)
    return quantize.run(parser.parse_args(list(map(str, arguments))))


def arguments_for(model, folder, config=CONFIG):
    model.save_pretrained(folder / "in")
    (folder / "ds.json").write_text(json.dumps(config))
    return folder / "in", folder / "out", "--config", folder / "ds.json"


def tensors_in(folder):
    return {
        key: value for path in folder.glob("model*.safetensors") for key, value in load_file(path).items()
    }


@pytest.mark.parametrize(
    ("family", "format"),
    [("llama4_text", "narrowcast"), ("deepseek_v3", "narrowcast"), ("mixtral", "compressed-tensors")],
)
def test_the_command_writes_what_loading_and_saving_would(family, format, device, tmp_path, capsys):
    elsewhere = {"zero_optimization": {"stage": 3}, "narrowcast": {"weights": "fp8", "offload_experts": {}}}
    arguments = arguments_for(tiny_model(family, tie_word_embeddings=True), tmp_path, elsewhere)
    (tmp_path / "in/tokenizer.json").write_text('{"a": 1}')
    narrowcast.from_pretrained(tmp_path / "in", CONFIG).save_pretrained(tmp_path / "expected", format=format)

    assert command(*arguments, "--format", format, "--json") == 0

    given, expected = tensors_in(tmp_path / "out"), tensors_in(tmp_path / "expected")
    torch.testing.assert_close(given, expected, rtol=0, atol=0)
    for file in ("config.json", "generation_config.json"):
        assert (tmp_path / "out" / file).read_text() == (tmp_path / "expected" / file).read_text()
    assert (tmp_path / "out/tokenizer.json").read_text() == '{"a": 1}'
    printed = json.loads(capsys.readouterr().out)
    assert printed["bytes_written"] == sum(tensor.nbytes for tensor in expected.values())
    assert all(0 < row["relative_error"] < 0.05 for row in printed["layers"] if row["scheme"])


def test_the_report_counts_a_tied_head_once(tmp_path, capsys):
    model = tiny_model(tie_word_embeddings=True)
    command(*arguments_for(model, tmp_path))
    title = str(narrowcast.inject(model, CONFIG)).splitlines()[0]
    assert capsys.readouterr().out.splitlines()[0] == title


def test_ctrl_c_ends_quietly_and_leaves_no_output(tmp_path, monkeypatch):
    arguments = arguments_for(tiny_model(), tmp_path)
    monkeypatch.setattr(writer, "save_file", mock.Mock(side_effect=KeyboardInterrupt))
    assert main(["quantize", *map(str, arguments)]) == 130
    assert not (tmp_path / "out").exists()


def test_a_quantized_checkpoint_is_converted_without_a_config(tmp_path, capsys):
    assert command(ROOT / "tests/data/awq", tmp_path) == 0
    assert "int4/32" in capsys.readouterr().out
    given, expected = (
        narrowcast.from_pretrained(f).state_dict() for f in (tmp_path, ROOT / "tests/data/awq")
    )
    torch.testing.assert_close(given, expected, rtol=0, atol=0)


def test_templates_processors_and_sloppy_generation_settings_come_along(tmp_path):
    source, output, *config = arguments_for(tiny_model(), tmp_path)
    files = ("additional_chat_templates/tools.jinja", "preprocessor_config.json")
    (source / "additional_chat_templates").mkdir()
    for file in files:
        (source / file).write_text(file)
    (source / "generation_config.json").write_text('{"temperature": 0.6}')
    assert main(["quantize", *map(str, (source, output, *config))]) == 0
    assert all((output / file).read_text() == file for file in files)
    assert narrowcast.from_pretrained(output).generation_config.temperature == 0.6


def test_a_tokenizer_that_cannot_be_copied_leaves_no_output(tmp_path, monkeypatch):
    def on_a_full_disk(*_):
        raise OSError("No space left on device")

    source, output, *config = arguments_for(tiny_model(), tmp_path)
    (source / "tokenizer.json").write_text("{}")
    monkeypatch.setattr(Path, "write_bytes", on_a_full_disk)
    with pytest.raises(OSError, match="No space"):
        run(source, output, *config)
    assert not output.exists()


def test_a_layer_is_freed_once_it_is_written(tmp_path, monkeypatch):
    arguments, written, alive = arguments_for(tiny_model(num_hidden_layers=4), tmp_path), [], []

    def watched(tensors, *others):
        written.extend((key, weakref.ref(tensor.untyped_storage())) for key, tensor in tensors.items())
        alive.append({key.split(".")[2] for key, storage in written if storage() and ".layers." in key})
        save_file(tensors, *others)

    monkeypatch.setattr(saving, "SHARD_BYTES", 1)
    monkeypatch.setattr(writer, "save_file", watched)
    run(*arguments)
    assert max(map(len, alive)) == 1 and len(set().union(*alive)) == 4


def test_bad_input_leaves_no_output(tmp_path):
    model = tiny_model()
    model.model.layers[1].self_attn.o_proj.weight.data[0, 0] = math.inf
    source, output, *config = arguments_for(model, tmp_path)
    (tmp_path / "cache.json").write_text('{"narrowcast": {"kv_cache": "fp8"}}')
    for arguments, complaint in [
        ((source, output, *config), "o_proj.weight holds a NaN or an infinity"),
        ((source, output), "give a config"),
        ((source, output, *config, "--format", "awq"), "must be 'narrowcast' or"),
        ((source, source, *config), "is not empty"),
        ((source, tmp_path, *config), "is not empty"),
        ((source / "config.json", output, *config), "there is no directory"),
        ((source, output, "--config", tmp_path / "cache.json"), "quantizes no weights"),
    ]:
        with pytest.raises((ValueError, OSError), match=complaint):
            run(*arguments)
        assert not output.exists()
