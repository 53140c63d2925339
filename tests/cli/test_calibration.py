import json
import os
import re
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from tokenizers import processors
from transformers import AutoConfig, AutoTokenizer

import narrowcast
from narrowcast.checkpoint import Pretrained
from narrowcast.cli import fitting, main
from narrowcast.cli.text import make_batches, read_documents
from narrowcast.module_inject.planning import make_plan
from narrowcast.module_inject.settings import Settings
from support import save_word_tokenizer, tiny_model

TOKENS = torch.randint(3, 19, (512,), generator=torch.Generator().manual_seed(0))
INT4 = {"narrowcast": {"weights": "int4"}}


def words(tokens):
    return " ".join(f"w{token}" for token in tokens)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibration")
    tiny_model(hidden_size=128, moe_intermediate_size=64).save_pretrained(folder / "model")
    save_word_tokenizer(folder / "model")
    (folder / "text.txt").write_text(words(TOKENS.tolist()))
    (folder / "int4.json").write_text(json.dumps(INT4))
    return folder


@pytest.fixture
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder / "model")


def quantize(folder, output, *options, file="text.txt"):
    options = "--calibration", folder / file, "--window-tokens", 64, "--json", *options
    return main(["quantize", *map(str, (folder / "model", output, *options))])


def test_the_command_writes_what_calibrating_in_python_gives(folder, device, tmp_path, capsys):
    assert quantize(folder, tmp_path, "--config", folder / "int4.json") == 0
    assert json.loads(capsys.readouterr().out)["calibration"]["tokens"] == 512
    expected = narrowcast.from_pretrained(folder / "model", INT4, calibration=[TOKENS.view(8, 64)])
    given = narrowcast.from_pretrained(tmp_path)
    torch.testing.assert_close(given.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "data", "complaint"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n", "is empty"),
        ("a.jsonl", b'{"text": " "}\n', "is empty"),
        ("a.txt", b"\x1f\x8b\x08", "not text in UTF-8"),
        ("a.txt", b"PAR1\0\0", "is binary"),
        ("a.jsonl", b"w3 w4", "line 1 of .* is not JSON"),
        ("a.txt", b'{"text": "w3"}\n\n{"text": "w4', "line 3 of .* is not JSON"),
        ("a.json", b'[\n {"text": "w3"}\n]', "line 1 of .* give JSON Lines"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1 of .* is not JSON"),
        ("a.jsonl", b'{"prompt": "w3"}', "line 1 of .* neither text nor messages"),
        ("a.jsonl", b'{"messages": ["w3"]}', "neither text nor messages"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "w3"}]}', "cannot lay out a chat"),
    ],
)
def test_a_bad_file_is_refused_before_the_model_is_read(name, data, complaint, folder, tmp_path, capsys):
    (tmp_path / name).write_bytes(data)
    with mock.patch.object(Pretrained, "loader", None), pytest.raises(SystemExit, match="2"):
        quantize(folder, tmp_path / "out", "--config", folder / "int4.json", file=tmp_path / name)
    assert re.search(complaint, capsys.readouterr().err) and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("family", "name", "complaint"),
    [
        ("t5", "T5ForConditionalGeneration", "inputs for its encoder and its decoder"),
        ("bert", "BertModel", "no head that predicts tokens"),
        ("gpt2", "GPT2LMHeadModel", "has 63 positions"),
    ],
)
def test_a_model_that_cannot_take_the_text_is_refused_before_it_is_read(
    family, name, complaint, folder, tmp_path, capsys
):
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 63}
    AutoConfig.for_model(family, architectures=[name], dtype="float32", **sizes).save_pretrained(
        tmp_path / "model"
    )
    save_word_tokenizer(tmp_path / "model")
    text = str(folder / "text.txt")
    with pytest.raises(SystemExit, match="2"):
        quantize(tmp_path, tmp_path / "out", "--fit-gb", 1, file=text)
    with pytest.raises(SystemExit, match="2"):
        main(["eval", str(tmp_path / "model"), "--config", str(folder / "int4.json"), "--text", text])
    assert capsys.readouterr().err.count(complaint) == 2


def test_eval_reads_json_lines_as_calibration_does(folder, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"text": words(row)}) + "\n" for row in TOKENS.view(16, -1))
    )
    options = (
        "eval",
        folder / "model",
        "--config",
        folder / "int4.json",
        "--window-tokens",
        64,
        "--windows",
        2,
    )
    outputs = []
    for path in (folder / "text.txt", tmp_path / "a.jsonl"):
        assert main([*map(str, options), "--text", str(path)]) == 0
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_text_and_chats_are_read_however_they_were_saved(encoding, newline, tokenizer, tmp_path):
    chat = [{"role": "user", "content": "w5"}, {"role": "assistant", "content": "w6"}]
    lines = [{"text": "w3\u2028w4"}, {"messages": chat}, chat[:1], "w7"]
    text = "".join(json.dumps(line, ensure_ascii=False) + "\n\n" for line in lines)
    (tmp_path / "lines").write_text(text, encoding, newline=newline)
    (tmp_path / "plain").write_text("w3\nw4\n", encoding, newline=newline)
    assert read_documents(tmp_path / "plain") == ["w3\nw4\n"]
    tokenizer.chat_template = "{% for m in messages %}w9 {{ m.content }} {% endfor %}"
    (batch,) = make_batches(read_documents(tmp_path / "lines"), tokenizer, 100, 50)
    assert batch.tolist() == [[3, 4, 9, 5, 9, 6, 9, 5, 7]]


def test_windows_are_spread_over_the_file_and_start_as_the_model_expects(tokenizer, monkeypatch):
    monkeypatch.setattr("narrowcast.cli.text.BATCH_TOKENS", 6)
    tokenizer.bos_token = "w1"
    start = processors.TemplateProcessing(single="w1 $A", special_tokens=[("w1", 1)])
    tokenizer.backend_tokenizer.post_processor = start
    batches = make_batches([words(range(10, 90))], tokenizer, 13, 3)
    assert [batch.tolist() for batch in batches] == [[[1, 10, 11], [1, 50, 51]], [[1, 30, 31], [1, 70, 71]]]


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def divergence(folder, checkpoint, capsys):
    capsys.readouterr()
    options = "--quantized", checkpoint, "--text", folder / "text.txt", "--json"
    main(["eval", *map(str, (folder / "model", *options))])
    return json.loads(capsys.readouterr().out)["kl_divergence"]


def test_a_fitted_model_fills_its_size_and_its_rules_make_it_again(folder, device, tmp_path, capsys):
    rules = {"model.layers.0.self_attn.q_proj": None, "re:.*v_proj": {"weights": "fp6"}}
    (tmp_path / "some.json").write_text(json.dumps({"narrowcast": {"rules": rules}}))
    least = weight_bytes(
        narrowcast.from_pretrained(folder / "model", {"narrowcast": {"weights": "int4", "rules": rules}})
    )
    fit = "--config", tmp_path / "some.json", "--fit-gb"

    with mock.patch.object(Pretrained, "loader", None), pytest.raises(SystemExit, match="2"):
        quantize(folder, tmp_path / "out", *fit, (least - 1) / 1e9)
    assert least <= float(capsys.readouterr().err.split()[-1]) * 1e9 < 1.001 * least

    assert quantize(folder, tmp_path / "out", *fit, 1.2 * least / 1e9) == 0
    schemes = {row["name"]: row["scheme"] for row in json.loads(capsys.readouterr().out)["layers"]}
    assert schemes["model.layers.0.self_attn.q_proj.weight"] is None
    assert schemes["model.layers.1.self_attn.v_proj.weight"] == "fp6_e3m2/row"
    given = narrowcast.from_pretrained(tmp_path / "out")
    assert 1.18 * least < weight_bytes(given) <= 1.2 * least
    again = narrowcast.from_pretrained(
        folder / "model", tmp_path / "out/narrowcast.json", calibration=[TOKENS.view(8, 64)]
    )
    torch.testing.assert_close(given.state_dict(), again.state_dict(), rtol=0, atol=0)

    quantize(folder, tmp_path / "int4", *fit, least / 1e9)
    fitted, narrowest = (divergence(folder, tmp_path / name, capsys) for name in ("out", "int4"))
    assert 0 < fitted < 0.7 * narrowest


def test_an_export_of_a_fitted_model_is_refused_before_the_model_is_read(folder, tmp_path, capsys):
    with mock.patch.object(Pretrained, "loader", None), pytest.raises(SystemExit, match="2"):
        quantize(folder, tmp_path / "out", "--fit-gb", 1, "--format", "compressed-tensors")
    assert "compressed-tensors cannot hold" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_quantized_checkpoint_is_fitted_only_with_requantize(folder, tmp_path, capsys):
    narrowcast.from_pretrained(folder / "model", {"narrowcast": {"weights": "fp8"}}).save_pretrained(
        tmp_path / "model"
    )
    save_word_tokenizer(tmp_path / "model")
    fit = partial(quantize, tmp_path, tmp_path / "out", "--fit-gb", 1, file=folder / "text.txt")
    with mock.patch.object(Pretrained, "loader", None), pytest.raises(SystemExit, match="2"):
        fit()
    assert "model is already quantized" in capsys.readouterr().err and not (tmp_path / "out").exists()
    (tmp_path / "again.json").write_text(json.dumps({"narrowcast": {"requantize": True}}))
    assert fit("--config", tmp_path / "again.json") == 0


def test_eval_takes_a_checkpoint_that_is_not_quantized(folder, capsys):
    assert divergence(folder, folder / "model", capsys) == 0


def test_a_weight_that_no_gradient_reaches_is_not_taken_for_harmless(monkeypatch):
    model = torch.nn.Sequential(torch.nn.Linear(128, 8), torch.nn.Linear(128, 512))
    measured = {"0.weight": [0.0] * 6, "1.weight": [6.0, 5, 4, 3, 2, 1]}
    monkeypatch.setattr(fitting, "measure_divergences", lambda *_: measured)
    config = fitting.Fit(make_plan(model, Settings.parse(INT4)), 40_000).config(None, None)
    assert config["narrowcast"]["rules"]["0.weight"] == {"weights": "fp8_e4m3", "group_size": "row"}


def test_text_is_read_from_a_pipe():
    reader, writer = os.pipe()
    with open(reader), open(writer, "wb") as pipe:
        pipe.write(b"one\r\ntwo")
        pipe.close()
        assert read_documents(Path(f"/dev/fd/{reader}")) == ["one\ntwo"]
