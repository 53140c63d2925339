"""What `inject` makes of `kv_cache`. The bytes are counted by hand."""

import pytest
import torch
from transformers import T5Config, T5ForConditionalGeneration

import narrowcast
from decoding import dense_model
from narrowcast.cli import main
from narrowcast.module_inject.config import ConfigError
from support import ROOT, assert_unchanged, snapshot, tiny_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def report_of(model, format="int4", **others):
    return narrowcast.inject(model, {"narrowcast": {"kv_cache": format, **others}})


def test_the_key_alone_leaves_the_weights_and_reports_each_kind_of_layer():
    model = tiny_model("gpt_oss", head_dim=64, sliding_window=128, num_hidden_layers=3)
    before = snapshot(model)
    assert str(report_of(model, "FP8")).splitlines()[-2:] == [
        "KV cache of 2 layers with a window of 128: fp8, 272 B a token in each (512 B in 16 bits)",
        "KV cache of 1 layer with full attention: fp8, 272 B a token in each (512 B in 16 bits)",
    ]
    assert_unchanged(model, before)


@pytest.mark.parametrize(
    ("build", "ending"),
    [
        (
            lambda: dense_model(head_dim=96),
            "288 B a token in each (768 B in 16 bits), with heads of 96 padded to 128",
        ),
        (dense_model, "16 bits, 128 B a token in each, since heads of 16 would be no smaller once padded"),
        (
            lambda: tiny_model("deepseek_v3", kv_lora_rank=512),
            "1040 B a token in each, since heads of 512 and 8 are too wide for the kernels",
        ),
        (
            lambda: dense_model("gemma2", head_dim=64),
            "dequantized for each token, because Gemma2Attention takes softcap",
        ),
        (
            lambda: dense_model("gemma2", head_dim=64, attn_logit_softcapping=None),
            "144 B a token in each (512 B in 16 bits)",
        ),
        (lambda: dense_model("bloom", hidden_size=256), "does not use transformers' attention interface"),
    ],
)
def test_the_report_says_what_is_padded_left_whole_or_dequantized(build, ending):
    assert report_of(build()).kv_cache[-1].endswith(ending)


@pytest.mark.parametrize(
    ("build", "format", "message"),
    [
        (dense_model, "int8", "kv_cache: Input should be 'fp8' or 'int4'"),
        (lambda: torch.nn.Sequential(torch.nn.Linear(8, 8)), "fp8", "no generate from transformers"),
        (lambda: dense_model("lfm2", layer_types=["conv", "conv"]), "fp8", "only keys and values"),
        (lambda: dense_model("recurrent_gemma", num_hidden_layers=3), "fp8", "only keys and values"),
        (
            lambda: T5ForConditionalGeneration(T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1)),
            "fp8",
            "encoder-decoder",
        ),
    ],
)
def test_what_cannot_have_the_cache_is_refused_before_a_weight_changes(build, format, message):
    model = build()
    before = snapshot(model)
    with pytest.raises(ConfigError, match=message):
        report_of(model, format, weights="fp8")
    assert_unchanged(model, before)


def test_plan_and_from_pretrained_know_the_key(tmp_path, capsys):
    model = tiny_model(head_dim=128)
    model.save_pretrained(tmp_path)
    main(["plan", str(tmp_path), "--config", str(ROOT / "examples/long_context.json")])
    assert "int4, 288 B a token in each (1024 B in 16 bits)" in capsys.readouterr().out
    loaded = narrowcast.from_pretrained(tmp_path, {"narrowcast": {"kv_cache": "fp8"}})
    assert_unchanged(loaded, snapshot(model))
