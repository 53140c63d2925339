import math

import pytest
import torch
from torch import nn

import narrowcast
from support import assert_unchanged, quantized_names, snapshot, tiny_model


def stack(layers=11):
    """A dense model, whose `gate` is no router."""
    blocks = (
        nn.ModuleDict({"gate": nn.Linear(16, 16), "gate_proj": nn.Linear(16, 16)}) for _ in range(layers)
    )
    return nn.ModuleDict({"layers": nn.ModuleList(blocks), "norm": nn.LayerNorm(16)})


def schemes(model, **block):
    return {
        row.name: row.scheme for row in narrowcast.inject(model, {"narrowcast": block}).layers if row.scheme
    }


@pytest.mark.parametrize(
    ("rule", "names"),
    [
        ("layers.1.gate", {"layers.1.gate.weight"}),
        ("layers.1.gate.weight", {"layers.1.gate.weight"}),
        (r"re:.*\.gate", {f"layers.{i}.gate.weight" for i in range(11)}),
        ("layers.1", {"layers.1.gate.weight", "layers.1.gate_proj.weight"}),
        (r"re:layers\.1", {"layers.1.gate.weight", "layers.1.gate_proj.weight"}),
    ],
)
def test_a_rule_matches_whole_names_only(rule, names):
    model = stack()
    assert schemes(model, rules={rule: {"weights": "fp8"}}).keys() == names == quantized_names(model)


@pytest.mark.parametrize("winner", range(7))
def test_precedence_is_parameter_then_module_then_regex_then_default(winner):
    strongest_first = [
        "layers.0.gate.weight",
        "layers.0.gate",
        "layers.0",
        r"re:.*\.weight",
        r"re:.*gate",
        r"re:layers\.\d",
    ]
    rules = {
        rule: {"group_size": rank + 1} for rank, rule in reversed(list(enumerate(strongest_first))[winner:])
    }
    assert (
        schemes(stack(1), weights="fp8", group_size=7, rules=rules)["layers.0.gate.weight"]
        == f"fp8_e4m3/{winner + 1}"
    )


def test_the_first_regex_in_the_file_wins():
    rules = {"re:.*gate": {"weights": "fp4"}, "re:.*gate.*?(?<!weight)": {"weights": "fp6"}}
    assert list(schemes(stack(1), rules=rules).values()) == ["fp4_e2m1/32", "fp6_e3m2/row"]


def test_a_null_rule_beats_the_default():
    model = stack(1)
    weight = model.layers[0].gate.weight
    assert schemes(model, weights="fp8", rules={"layers.0.gate": None}) == {
        "layers.0.gate_proj.weight": "fp8_e4m3/row"
    }
    assert model.layers[0].gate.weight is weight


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"model.layers.0.self_atn": None}, "matches nothing; did you mean 'model.layers.0.self_attn'"),
        ({"re:q_proj": None}, "must match a whole name"),
        ({"q_proj": None}, r"write 're:\.\*\[\.\]q_proj'"),
        ({"*.q_proj": None}, "starts with 're:'"),
        ({"model.norm": {"weights": "fp6"}}, "matches no Linear or expert weight"),
        ({"lm_head": {"weights": "fp6"}}, "tied to model.embed_tokens.weight"),
    ],
)
def test_a_rule_that_cannot_take_effect_is_an_error(rules, message):
    model = tiny_model(tie_word_embeddings=True)
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        schemes(model, weights="fp8", rules=rules)
    assert_unchanged(model, before)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_a_weight_that_is_not_finite_is_named_and_nothing_changes(device, family, bad):
    model = tiny_model(family).to(device)
    name = [name for name, _ in model.named_parameters() if name.endswith("experts.down_proj")][-1]
    model.get_parameter(name).data[-1, 3, 5] = bad
    before = snapshot(model)
    with pytest.raises(ValueError, match=f"{name} holds a NaN or an infinity"):
        schemes(model, weights="fp8")
    assert_unchanged(model, before)


def test_weights_that_were_never_loaded_are_an_error():
    with pytest.raises(ValueError, match="meta device"):
        schemes(nn.Linear(16, 16, device="meta"), weights="fp8")


def test_routers_and_the_head_are_quantized_only_by_a_rule_that_names_them():
    skipped = {"model.layers.0.mlp.shared_expert_gate.weight", "lm_head.weight"}
    assert (
        not skipped
        & schemes(tiny_model("qwen2_moe"), weights="fp8", rules={"model": {"weights": "fp6"}}).keys()
    )
    assert (
        schemes(tiny_model("qwen2_moe"), rules={name: {"weights": "fp8"} for name in skipped}).keys()
        == skipped
    )


def test_a_head_tied_to_the_embedding_stays_tied():
    model = tiny_model(tie_word_embeddings=True)
    schemes(model, rules={"re:.*": {"weights": "fp8"}})
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_tied_layers_share_their_codes_and_count_once(device):
    model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False))
    model[1].weight = model[0].weight
    model.append(model[0])
    report = narrowcast.inject(model, {"narrowcast": {"rules": {"1": {"weights": "fp8"}}}})
    model.to(device)
    assert model[0].weight_codes is model[1].weight_codes and model[0].weight_scales is model[1].weight_scales
    assert (report.bytes_before, report.bytes_after) == (16 * 16 * 4, 16 * 16 + 16 * 4)


def test_rules_may_not_disagree_about_a_tied_weight():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match="'0' and '1' disagree"):
        schemes(model, rules={"0": {"weights": "fp8"}, "1": {"weights": "fp6"}})


def test_another_scheme_for_a_quantized_weight_warns_and_changes_nothing():
    model = stack(1)
    first = schemes(model, weights="fp8")
    before = snapshot(model)
    with pytest.warns(UserWarning, match="already quantized"):
        assert schemes(model, weights="fp4") == first
    assert_unchanged(model, before)


def test_a_linear_with_behaviour_of_its_own_is_left_alone():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    wrapped = nn.Linear(16, 16)
    wrapped.forward = torch.relu
    model = nn.Sequential(nn.Linear(16, 16), Doubled(16, 16), wrapped, nn.MultiheadAttention(16, 2))
    with pytest.warns(UserWarning, match="MultiheadAttention"):
        assert schemes(model, weights="fp8").keys() == {"0.weight"}


def test_a_model_made_mostly_of_unknown_layers_says_so():
    with pytest.warns(UserWarning, match="stays unquantized: Conv1d is an unknown kind"):
        schemes(nn.Sequential(nn.Conv1d(64, 64, 1), nn.Linear(16, 16)), weights="fp8")
    with pytest.raises(ValueError, match=r"quantizes nothing.*Conv1d"):
        schemes(nn.Conv1d(64, 64, 1), weights="fp8")
