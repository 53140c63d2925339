"""`eval`, `doctor` and `build`. Building itself is in tests/op_builder."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F

import narrowcast
from decoding import RoundingCache
from narrowcast.cli import main
from narrowcast.cli.divergence import divergence_by_layer
from narrowcast.op_builder.all_ops import ALL_OPS
from support import save_word_tokenizer, tiny_model

TOKENS = torch.randint(3, 128, (3, 32), generator=torch.Generator().manual_seed(0))
EVAL = ["eval", "model", "--config", "config.json", "--text", "text", "--window-tokens", "32"]
WORST = "model.layers.0.self_attn.v_proj"


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model(dtype=torch.float32).save_pretrained("model")
    save_word_tokenizer("model")
    (tmp_path / "text").write_text("\ufeff" + " ".join(f"w{token}" for token in TOKENS.flatten()) + " w5 w6")
    config = {"narrowcast": {"weights": "fp8", "rules": {WORST: {"weights": "fp4"}}}}
    (tmp_path / "config.json").write_text(json.dumps(config | {"zero_optimization": {"stage": 3}}))
    return config


def true_divergence(original, quantized, tokens):
    expected, given = (model(tokens).logits.log_softmax(-1) for model in (original, quantized))
    return F.kl_div(given, expected, reduction="none", log_target=True).sum(-1)


@torch.no_grad()
def test_eval_gives_transformers_own_loss_and_blames_the_coarsest_layer(files, device, capsys):
    original, quantized = (tiny_model(dtype=torch.float32).to(device) for _ in range(2))
    narrowcast.inject(quantized, files)
    assert main([*EVAL, "--json"]) == 0
    printed, tokens = json.loads(capsys.readouterr().out), TOKENS.to(device)
    losses = {
        "original": original(tokens, labels=tokens).loss,
        "quantized": quantized(tokens, labels=tokens).loss,
    }
    assert printed["perplexity"] == pytest.approx(
        {k: loss.exp().item() for k, loss in losses.items()}, rel=1e-4
    )
    expected = true_divergence(original, quantized, tokens)[:, :-1].mean().item()
    assert printed["tokens"] == 96 and printed["kl_divergence"] == pytest.approx(expected, rel=1e-2)
    assert len(printed["kl_divergence_by_layer"]) == 10

    assert main([*EVAL, "--layers", "1"]) == 0
    assert capsys.readouterr().out.endswith(f"%  {WORST}\n")


@pytest.mark.parametrize("weights", [None, "fp8"])
@torch.no_grad()
def test_eval_measures_the_kv_cache(files, weights, device, tmp_path, capsys):
    config = {"narrowcast": {"kv_cache": "int4"} | ({"weights": weights} if weights else {})}
    (tmp_path / "config.json").write_text(json.dumps(config))
    original, quantized = (
        tiny_model(dtype=torch.float32, head_dim=64, num_experts_per_tok=4) for _ in range(2)
    )
    original.save_pretrained("model")
    assert main([*EVAL[:-1], "96", "--json"]) == 0
    printed, tokens = json.loads(capsys.readouterr().out), TOKENS.view(1, 96).to(device)

    narrowcast.inject(quantized.to(device), config)
    cache = RoundingCache(quantized, "int4")
    given = torch.cat([quantized(part, past_key_values=cache).logits for part in tokens.split(16, 1)], 1)
    given, expected = (each[0, :-1].log_softmax(-1) for each in (given, original.to(device)(tokens).logits))
    divergence = F.kl_div(given, expected, reduction="batchmean", log_target=True).item()
    assert printed["kv_cache"] == "int4" and printed["kl_divergence"] == pytest.approx(divergence, rel=0.05)
    assert divergence > 1.1 * true_divergence(original, quantized, tokens)[:, :-1].mean()


@pytest.mark.parametrize("layer", ["model.layers.1.self_attn.o_proj", "model.layers.1.mlp.experts"])
@torch.no_grad()
def test_a_layers_estimate_is_near_the_divergence_with_it_alone_quantized(layer):
    original, window = tiny_model(dtype=torch.float32, num_experts_per_tok=4), torch.randint(3, 128, (1000,))
    alone, whole = copy.deepcopy(original), copy.deepcopy(original)
    narrowcast.inject(alone, {"narrowcast": {"rules": {layer: {"weights": "fp6"}}}})
    narrowcast.inject(whole, {"narrowcast": {"weights": "fp6"}})
    expected = true_divergence(original, alone, window[None]).mean().item()
    assert divergence_by_layer(original, whole, window)[layer] == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("text", b"w3", "at least 2 tokens"),
        ("text", b"\xff\x80", "UTF-8"),
        ("config.json", b'{"narrowcast": {"training": "fp8"}}', "packs no weights"),
    ],
)
def test_eval_refuses_bad_input(files, tmp_path, capsys, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        main(EVAL)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "quantized", "message"),
    [
        ("other", "other", "is quantized"),
        ("model", "other", "another vocab_size"),
        ("bare", "other", "no tokenizer"),
        ("./none", "other", "no directory"),
    ],
)
def test_eval_refuses_models_that_cannot_be_compared(files, capsys, model, quantized, message):
    other = tiny_model(vocab_size=64)
    other.save_pretrained("bare")
    narrowcast.inject(other, files)
    other.save_pretrained("other")
    with pytest.raises(SystemExit, match="2"):
        main(["eval", model, "--quantized", quantized, "--text", "text"])
    assert message in capsys.readouterr().err


def test_doctor_says_why_an_op_cannot_be_built(tmp_path, monkeypatch, capsys):
    for name in ("CUDA_HOME", "NARROWCAST_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    assert main(["doctor", "--json"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert list(printed["ops"]) == [op.NAME for op in ALL_OPS] and printed["cache"] == str(tmp_path)
    assert all("Install the CUDA toolkit" in state for state in printed["ops"].values())
    assert main(["doctor"]) == 1 and "cannot run here" in capsys.readouterr().out


@pytest.mark.gpu
def test_doctor_finds_the_gpu(capsys):
    assert main(["doctor"]) == 0 and torch.cuda.get_device_name() in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"), [(["--arch", "hopper"], "such as 9.0"), ([], "--arch 8.0 9.0")]
)
def test_build_needs_an_architecture(monkeypatch, capsys, options, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    with pytest.raises(SystemExit, match="2"):
        main(["build", *options])
    assert message in capsys.readouterr().err
