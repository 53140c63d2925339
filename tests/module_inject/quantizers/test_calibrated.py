import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import narrowcast
from narrowcast.module_inject.quantizers import StreamedModel, calibrated
from support import assert_unchanged, load_rounded_weights, snapshot, tiny_model

INT4 = {"narrowcast": {"weights": "int4", "activations": "unquantized"}}


def text(rows=8, length=48, seed=0):
    """Of few words, so that there is something to learn about the inputs."""
    return torch.randint(3, 11, (rows, length), generator=torch.Generator().manual_seed(seed))


def quantized(model, config=INT4, calibration=None):
    model = copy.deepcopy(model)
    return model, narrowcast.inject(model, config, calibration=calibration)


def assert_same_weights(given, expected):
    torch.testing.assert_close(given.state_dict(), expected.state_dict(), rtol=0, atol=0)


OTHERS = {
    "jetmoe": {"num_local_experts": 4, "kv_channels": 16},
    "gemma4_text": {
        **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "head_dim": 16, "global_head_dim": 16},
        **{"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8},
        **{"vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 16},
    },
    "dbrx": {
        **{"d_model": 64, "n_heads": 4, "n_layers": 2},
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
}


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text", "gpt2", *OTHERS])
@torch.no_grad()
def test_every_weight_gets_closer_on_other_tokens_of_the_kind(family, device):
    original = tiny_model(family, torch.float32, **OTHERS.get(family, {})).to(device)
    (plain, _), (model, report) = quantized(original), quantized(original, calibration=text(16).split(8))
    assert report.calibration.tokens == 16 * 48
    tokens = text(seed=1).to(device)
    expected = original(tokens).logits

    def error_of(source, ending):
        """With only the weights of one name quantized. The median leaves out tokens that change experts."""
        rounded = load_rounded_weights(copy.deepcopy(original), source).state_dict()
        chosen = {name: value for name, value in rounded.items() if name.split(".")[-2:] == ending}
        return (
            (torch.func.functional_call(original, chosen, (tokens,)).logits - expected).norm(dim=-1).median()
        )

    for ending in {tuple(row.name.split(".")[-2:]) for row in report.layers if row.scheme}:
        assert error_of(model, list(ending)) < 0.9 * error_of(plain, list(ending)), ending


def test_each_layer_sees_the_outputs_of_the_quantized_layers_before_it(device, monkeypatch):
    original, tokens, seen = tiny_model("gpt_oss", torch.float32, sliding_window=4).to(device), text(), []
    solve = calibrated._quantize_weight
    monkeypatch.setattr(
        calibrated, "_quantize_weight", lambda w, h, s: seen.append(h.sums.clone()) or solve(w, h, s)
    )
    config = {"narrowcast": INT4["narrowcast"] | {"rules": {"lm_head": {"weights": "int4"}}}}
    model, _ = quantized(original, config, tokens.split(3))
    rounded = load_rounded_weights(original, model)
    x = rounded.model(tokens.to(device)).last_hidden_state.flatten(0, 1)
    torch.testing.assert_close(seen[-1][0], x.T @ x, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_an_expert_with_few_tokens_is_rounded_to_nearest_and_counted(format, device):
    original, config = tiny_model("gpt_oss", torch.float32).to(device), {"narrowcast": {"weights": format}}
    original.model.layers[0].mlp.router.bias.data[:] = torch.tensor([100, 100, 0, 0])
    (plain, _), (model, report) = quantized(original, config), quantized(original, config, [text()])
    for name in ("gate_up_proj", "down_proj"):
        given, expected = (m.model.layers[0].mlp.experts.quantized(name) for m in (model, plain))
        assert given.codes[2:].equal(expected.codes[2:]) and given.scales[2:].equal(expected.scales[2:])
        assert not given.codes[:2].equal(expected.codes[:2])
        assert report.calibration.uncalibrated[f"model.layers.0.mlp.experts.{name}"] == 2
    assert f"384 tokens; {sum(report.calibration.uncalibrated.values())} of 24 matrices" in str(report)
    assert_same_weights(quantized(original, config, [text(1, 31)])[0], plain)


@pytest.mark.parametrize("block", [{"weights": "int4", "group_size": 32}, {"weights": "fp8"}])
@torch.no_grad()
def test_experts_with_just_enough_tokens_are_closer_on_new_ones(block, device):
    """Each has half as many tokens as inputs, so its Hessians are singular before damping."""
    sizes = {"num_hidden_layers": 1, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
    original = tiny_model(dtype=torch.float32, **sizes).to(device)
    config = {"narrowcast": INT4["narrowcast"] | block}
    model, report = quantized(original, config, [text(1, calibrated.MIN_TOKENS)])
    assert not report.calibration.uncalibrated
    exact, given, plain = (
        m.model.layers[0].mlp.experts for m in (original, model, quantized(original, config)[0])
    )
    seen = []
    exact.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    original(text(seed=1).to(device))
    x, ids, weights = seen[0]
    for expert in range(4):
        inputs = x, ids, weights * (ids == expert)
        assert (given(*inputs) - exact(*inputs)).norm() < (plain(*inputs) - exact(*inputs)).norm()


def test_one_input_over_and_over_does_no_harm_on_others(device):
    original, x = nn.Sequential(nn.Linear(128, 256)).to(device), torch.randn(500, 128, device=device)
    repeated = torch.randn(128).expand(40, -1)
    plain, (model, report) = quantized(original)[0], quantized(original, calibration=[repeated])
    assert not report.calibration.uncalibrated
    assert (model(x) - original(x)).norm() < 1.05 * (plain(x) - original(x)).norm()


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_few_tokens_of_sparse_inputs_do_no_harm_on_others(format, device):
    """As with an expert's `down_proj`, each token has a few large inputs, and the next has others."""
    original, x = nn.Sequential(nn.Linear(512, 64)).to(device), torch.randn(540, 512).pow(5)
    config = {"narrowcast": INT4["narrowcast"] | {"weights": format}}
    plain, (model, report) = quantized(original, config)[0], quantized(original, config, [x[:40]])
    assert not report.calibration.uncalibrated
    x = x[40:].to(device)
    assert (model(x) - original(x)).norm() < 1.03 * (plain(x) - original(x)).norm()


def test_a_terminal_shows_progress(monkeypatch, capsys):
    for name, value in (("TTY_COMPATIBLE", "1"), ("RANK", "0"), ("TERM", "xterm")):
        monkeypatch.setenv(name, value)
    quantized(tiny_model(), calibration=[text(1)])
    written = capsys.readouterr().err
    assert "calibrating" in written and "100%" in written


def test_padding_is_left_out(device):
    original, mask = tiny_model(dtype=torch.float32).to(device), (torch.arange(48) < 30).expand(8, -1).long()
    results = [
        quantized(original, calibration=[{"input_ids": text().where(mask == 1, pad), "attention_mask": mask}])
        for pad in (0, 100)
    ]
    assert_same_weights(results[0][0], results[1][0])
    assert results[0][1].calibration.tokens == 8 * 30


def test_loading_gives_what_injecting_does_and_holds_one_layer_at_a_time(device, tmp_path, monkeypatch):
    original, read, alive = tiny_model(num_hidden_layers=3, tie_word_embeddings=True), [], []
    original.save_pretrained(tmp_path)

    def watched(self, blank, value_of=StreamedModel._value_of):
        value = value_of(self, blank)
        read.append((self._names.get(id(blank), [""])[0], weakref.ref(value.untyped_storage())))
        alive.append({name.split(".")[2] for name, storage in read if storage() and ".layers." in name})
        return value

    monkeypatch.setattr(StreamedModel, "_value_of", watched)
    loaded = narrowcast.from_pretrained(tmp_path, INT4, calibration=iter(text().split(4)))
    assert max(map(len, alive)) == 1
    stock = type(original).from_pretrained(tmp_path).train()
    assert_same_weights(loaded, quantized(stock, calibration=text().split(4))[0])
    assert loaded.config.use_cache


def test_a_quantized_checkpoint_is_calibrated_into_another_format(tmp_path):
    original = tiny_model("gpt_oss")
    fp8, _ = quantized(original, {"narrowcast": {"weights": "fp8"}})
    fp8.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no weight to calibrate"):
        narrowcast.from_pretrained(tmp_path, calibration=[text()])
    config = {"narrowcast": INT4["narrowcast"] | {"requantize": True}}
    original.save_pretrained(tmp_path / "plain")
    rounded = load_rounded_weights(type(original).from_pretrained(tmp_path / "plain"), fp8)
    given = narrowcast.from_pretrained(tmp_path, config, calibration=[text()])
    assert_same_weights(given, quantized(rounded, calibration=[text()])[0])


def test_the_original_weights_are_freed_without_the_garbage_collector():
    model = tiny_model()
    original = weakref.ref(model.model.layers[0].mlp.experts.down_proj.untyped_storage())
    gc.disable()
    try:
        narrowcast.inject(model, INT4, calibration=[text()])
        assert original() is None
    finally:
        gc.enable()


class ReadsEveryOutput(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(32, 32)) for _ in range(3))

    def forward(self, x):
        outputs = [x]
        for layer in self.layers:
            outputs.append(layer(sum(outputs)))
        return outputs[-1]


def test_what_cannot_be_calibrated_is_refused_and_the_model_is_unchanged():
    model, other = tiny_model(), ReadsEveryOutput()
    for target, config, batches, complaint in [
        (model, INT4, [], "no batches"),
        (model, INT4, "some text", "list of batches"),
        (model, INT4, {"input_ids": text()}, "list of batches"),
        (model, INT4, ["some text"], "tokenize"),
        (model, INT4, [{"input_ids": [[1, 2]]}], "tokenize"),
        (model, INT4, [text(), text() + 120], "integers from 0 to 127"),
        (model, {"narrowcast": {"training": "fp8"}}, [text()], "leave out calibration"),
        (quantized(model)[0], INT4, [text()], "already quantized"),
        (other, INT4, [torch.randn(64, 32)], "reads the outputs of several layers"),
    ]:
        before = snapshot(target)
        with pytest.raises((TypeError, ValueError), match=complaint):
            narrowcast.inject(target, config, calibration=batches)
        assert_unchanged(target, before)


def test_offloaded_experts_get_the_same_codes(device):
    original, offloaded = (
        tiny_model(),
        {"narrowcast": INT4["narrowcast"] | {"offload_experts": {"gpu_cache_gb": 0}}},
    )
    assert_same_weights(*(quantized(original, config, [text()])[0] for config in (offloaded, INT4)))
