import copy

import pytest
from torch import nn

import narrowcast
from narrowcast import ops
from support import exact, load_rounded_weights, relative_error, tiny_model

FP8 = {"narrowcast": {"weights": "fp8"}}


def test_the_figures_are_those_of_the_model(device):
    model = tiny_model("gpt_oss").to(device)
    stock = copy.deepcopy(model).float()
    size = sum(p.nbytes for p in model.parameters())

    report = narrowcast.inject(model, FP8)

    assert (report.bytes_before, report.bytes_after) == (size, sum(p.nbytes for p in model.parameters()))
    name = "model.layers.1.mlp.experts.gate_up_proj"
    [row] = [row for row in report.layers if row.name == name]
    assert (row.bytes_before, row.bytes_after) == (4 * 128 * 64 * 2, 4 * 128 * (64 + 4))
    rounded = load_rounded_weights(copy.deepcopy(stock), model)
    assert row.relative_error == pytest.approx(
        relative_error(rounded.get_parameter(name), stock.get_parameter(name)), 1e-4
    )


def test_fp8_weights_have_less_error_than_their_largest_values_would_give(device):
    layer = nn.Linear(256, 64, device=device)
    weight = nn.init.normal_(layer.weight)
    plain = relative_error(exact(ops.quantize(weight, "fp8")), weight)
    [row] = narrowcast.inject(layer, FP8).layers
    assert row.relative_error < 0.96 * plain


def test_the_table_says_why_a_weight_was_left_alone_or_has_a_slower_kernel():
    config = {"narrowcast": {"weights": "fp6", "rules": {"re:.*o_proj": None}}}
    lines = str(narrowcast.inject(tiny_model("llama4_text"), config)).splitlines()
    notes = {"embed_tokens": "embedding", "lm_head": "output head", "0.feed_forward.router": "router"}
    notes |= {"0.self_attn.o_proj": "rule 're:.*o_proj'", "0.self_attn.q_proj": "(1)"}
    for name, note in notes.items():
        [line] = [line for line in lines if name in line]
        assert note in line.split("|")[-2]
    [footnote] = [line for line in lines if line.startswith("(1) ")]
    assert "fp8_wgmma needs" in footnote


def test_a_deep_models_layers_are_folded_into_one_row():
    model = nn.Sequential(*(nn.Linear(500, 10, bias=False) for _ in range(50)))
    report = narrowcast.inject(model, FP8)
    assert len(report.layers) == 50
    [line] = [line for line in str(report).splitlines() if ".weight" in line]
    assert [cell.strip() for cell in line.split("|")][1::4][:2] == ["*.weight (50)", "1.00 MB"]


def test_a_name_is_printed_as_text():
    assert "[bold]:smile:[/x].weight" in str(
        narrowcast.inject(nn.ModuleDict({"[bold]:smile:[/x]": nn.Linear(16, 8)}), FP8)
    )
