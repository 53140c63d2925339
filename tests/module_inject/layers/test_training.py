import copy
import json
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

import narrowcast
from narrowcast.cli import main
from narrowcast.module_inject.layers import fp8_weight_cache
from narrowcast.ops.gemm import fp8_train
from support import FAMILIES, assert_unchanged, quantized_names, relative_error, snapshot, tiny_model

FP8 = {"narrowcast": {"training": "fp8"}}
AUTO_EP = {"enabled": True, "preset_model": "qwen3_moe"}


def block(**keys):
    return {"narrowcast": {"training": "fp8", **keys}}


def trained(report):
    return {row.name for row in report.layers if row.scheme}


def gradients(model, device):
    tokens = torch.arange(3, 67, device=device).view(2, -1)
    model.zero_grad()
    model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def gemm_calls():
    return mock.patch.object(fp8_train, "_gemm", wraps=fp8_train._gemm)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_layers_that_inference_packs_get_the_stock_models_gradients(hopper_or_cpu, family):
    # With every expert chosen, rounding cannot change the routing.
    stock = tiny_model(family, num_experts_per_tok=4, initializer_range=0.02).to(hopper_or_cpu)
    model, packed = copy.deepcopy(stock), copy.deepcopy(stock)
    report = narrowcast.inject(model, FP8)
    narrowcast.inject(packed, {"narrowcast": {"weights": "fp8"}})
    odd = {
        name for name in quantized_names(packed) if any(n % 16 for n in stock.get_parameter(name).shape[-2:])
    }
    assert trained(report) == quantized_names(packed) - odd
    assert all("multiples of 16" in row.note for row in report.layers if row.name in odd)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)

    with gemm_calls() as gemm:
        given = gradients(model, hopper_or_cpu)
    assert gemm.call_count == 2 * len(trained(report))  # forward, and the input's gradient
    expected = gradients(stock, hopper_or_cpu)
    assert given.keys() == expected.keys()
    # Two E4M3 operands cost a GEMM 4%, and a gradient has passed through up to twenty.
    assert all(relative_error(given[name], expected[name]) < 0.04 * 20**0.5 for name in trained(report))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(hopper_or_cpu, reentrant):
    model = tiny_model().to(hopper_or_cpu)
    narrowcast.inject(model, FP8)
    expected = gradients(model, hopper_or_cpu)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(gradients(model, hopper_or_cpu), expected, rtol=0, atol=0)


def test_fp32_weights_under_autocast_get_the_gradients_of_bf16_ones(hopper_or_cpu):
    narrow = nn.Sequential(
        nn.Linear(32, 48), nn.ReLU(inplace=True), nn.Linear(48, 16, bias=False), nn.ReLU(True)
    )
    wide = copy.deepcopy(narrow.to(hopper_or_cpu, torch.bfloat16)).float()
    narrowcast.inject(narrow, FP8)
    narrowcast.inject(wide, FP8 | {"torch_autocast": {"enabled": True}})
    x = torch.randn(3, 5, 32, device=hopper_or_cpu)
    with torch.autocast(hopper_or_cpu, torch.bfloat16):
        total = narrow(x).sum() + wide(x).sum()
    total.backward()
    for given, expected in zip(wide.parameters(), narrow.parameters(), strict=True):
        assert given.grad.dtype == torch.float32 and torch.equal(given.grad, expected.grad.float())


def test_a_linear_layer_without_rows_gets_a_gradient_of_zeros(hopper_or_cpu):
    layer = nn.Linear(32, 16).to(hopper_or_cpu, torch.bfloat16)
    narrowcast.inject(layer, FP8)
    y = layer(torch.empty(0, 32).to(layer.weight).requires_grad_())
    y.sum().backward()
    assert y.shape == (0, 16) and not layer.weight.grad.any()


@pytest.mark.parametrize(
    ("keys", "ending", "count"),
    [
        ({"weights": "fp8", "group_size": "row"}, ("proj", "proj.weight"), 12),
        ({"rules": {"re:.*self_attn": None}}, "proj", 4),
        ({"rules": {"re:.*down_proj": {"weights": "fp8"}}}, "down_proj", 2),
        ({"rules": {"lm_head": {}}}, ("proj", "proj.weight", "lm_head.weight"), 13),
    ],
)
def test_rules_choose_the_layers_whatever_was_injected_before(hopper_or_cpu, keys, ending, count):
    model = tiny_model().to(hopper_or_cpu)
    narrowcast.inject(model, FP8)
    names = trained(narrowcast.inject(model, block(**keys)))
    assert len(names) == count and all(name.endswith(ending) for name in names)
    with gemm_calls() as gemm:
        gradients(model, hopper_or_cpu)
    assert gemm.call_count == 2 * count


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (block(weights="fp6"), "the block has 'fp6_e3m2'"),
        (block(group_size=128), '"group_size": "row"'),
        (block(activations="unquantized"), '"activations": "fp8"'),
        (block(rules={"lm_head": {"kernel": "reference"}}), "the rule 'lm_head' has 'reference'"),
        (block(offload_experts={}), "remove offload_experts"),
        (FP8 | {"zero_optimization": {"stage": 2, "zenflow": {}}}, "between optimizer steps"),
        (FP8 | {"expert_parallel": AUTO_EP | {"gate_up_impl": "fused"}}, "gate_up_impl"),
        (FP8 | {"expert_parallel": AUTO_EP | {"overlap_weight_grad": True}}, "overlap_weight_grad"),
        (FP8 | {"expert_parallel": AUTO_EP | {"deferred_dw_flush_period": 2}}, "deferred_dw"),
        (FP8 | {"expert_parallel": AUTO_EP | {"row_weighting_impl": "activation"}}, "row_weighting"),
        (block(rules={"re:.*down_proj": None}) | {"expert_parallel": AUTO_EP}, "in one way"),
        (FP8 | {"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel is for inference"),
    ],
)
def test_what_cannot_be_trained_in_fp8_is_refused_before_any_change(monkeypatch, config, message):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    model = tiny_model()
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        narrowcast.inject(model, config)
    assert_unchanged(model, before)


@pytest.mark.parametrize(("capability", "message"), [((8, 0), "a Hopper GPU"), ((9, 0), "enable bf16")])
def test_an_older_gpu_and_fp32_on_any_gpu_are_refused(capability, message):
    with (
        mock.patch(
            "narrowcast.module_inject.planning.plan.running_device", return_value=torch.device("cuda", 0)
        ),
        mock.patch("torch.cuda.get_device_capability", return_value=capability),
        pytest.raises(ValueError, match=message),
    ):
        narrowcast.inject(nn.Linear(16, 16), FP8)


def test_a_trained_model_can_be_packed_but_a_packed_one_cannot_be_trained(hopper_or_cpu):
    model, fresh = tiny_model().to(hopper_or_cpu), tiny_model().to(hopper_or_cpu)
    narrowcast.inject(model, FP8)
    for each in (model, fresh):
        narrowcast.inject(each, {"narrowcast": {"weights": "fp8"}})
    tokens = torch.arange(3, 9, device=hopper_or_cpu)[None]
    assert torch.equal(model(tokens).logits, fresh(tokens).logits)
    with pytest.raises(ValueError, match="already quantized"):
        narrowcast.inject(model, FP8)


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_the_model_saves_as_a_stock_one_and_loads_ready_to_train(hopper_or_cpu, family, tmp_path):
    model = tiny_model(family)
    narrowcast.inject(model, FP8)
    model.save_pretrained(tmp_path)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(stock.state_dict(), tiny_model(family).state_dict(), rtol=0, atol=0)

    narrowcast.inject(stock, FP8)
    others = narrowcast.from_pretrained(tmp_path, FP8), pickle.loads(pickle.dumps(stock))
    expected = gradients(stock.to(hopper_or_cpu), hopper_or_cpu)
    for other in others:
        torch.testing.assert_close(
            gradients(other.to(hopper_or_cpu), hopper_or_cpu), expected, rtol=0, atol=0
        )


@pytest.mark.parametrize(("stage", "note"), [(2, "once for both passes"), (3, "for each pass")])
def test_the_plan_counts_whole_weights_and_says_how_often_they_are_quantized(
    hopper_or_cpu, tmp_path, capsys, stage, note
):
    model = tiny_model()
    model.config.save_pretrained(tmp_path)
    config = FP8 | {"bf16": {"enabled": True}, "zero_optimization": {"stage": stage}}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    assert main(["plan", str(tmp_path), "--config", str(tmp_path / "ds.json"), "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["bytes_after"] == 2 * model.num_parameters()
    assert sum(note in row["note"] for row in plan["layers"]) == 12


class Run:
    """A Linear layer that is past its first steps, and so keeps its rounding."""

    def __init__(self, device, steps=2):
        self.layer = nn.Linear(32, 48, bias=False).to(device, torch.bfloat16)
        self.x = torch.randn(4, 32).to(self.layer.weight).requires_grad_()
        self.optimizer = torch.optim.SGD(self.layer.parameters(), lr=0.1)
        narrowcast.inject(self.layer, FP8)
        for _ in range(steps):
            self.layer(self.x).sum().backward()
            self.optimizer.step()

    def casts_in_each_pass(self):
        with mock.patch.object(fp8_train, "cast_matrices", wraps=fp8_train.cast_matrices) as cast:
            y = self.layer(self.x)
            forward = cast.call_count
            y.sum().backward()
        return forward, cast.call_count - forward


@pytest.mark.parametrize(("steps", "casts"), [(0, (0, 1)), (2, (1, 0))])
def test_the_forward_pass_quantizes_for_both_after_an_optimizer_has_shown_itself(hopper_or_cpu, steps, casts):
    run = Run(hopper_or_cpu, steps)
    run.layer(run.x)  # whose copy goes with its result
    assert [run.casts_in_each_pass() for _ in range(2)] == [casts] * 2


def test_passes_that_wait_for_their_backward_keep_one_copy_between_them(hopper_or_cpu):
    run = Run(hopper_or_cpu)
    waiting = run.layer(run.x)
    assert run.casts_in_each_pass() == (0, 1)
    waiting.sum().backward()
    assert run.casts_in_each_pass() == (1, 0)


def test_without_room_every_pass_quantizes_and_a_warning_says_so(hopper_or_cpu):
    with (
        mock.patch.object(fp8_weight_cache, "_room", return_value=100),
        pytest.warns(match="no room to keep 1 of 1"),
    ):
        run = Run(hopper_or_cpu)
    assert run.casts_in_each_pass() == (0, 1)


CHANGES = {
    ".data": lambda run, alias: run.layer.weight.data.neg_(),
    "an older alias": lambda run, alias: alias.neg_(),
    "a step": lambda run, alias: run.optimizer.step(),
    "a state dict": lambda run, alias: run.layer.load_state_dict({"weight": -run.layer.weight}),
    "new data": lambda run, alias: setattr(run.layer.weight, "data", -run.layer.weight.data),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_both_passes_use_the_new_weight_after_any_write(hopper_or_cpu, change, reentrant):
    run = Run(hopper_or_cpu)
    layer = run.layer if reentrant is None else partial(checkpoint, run.layer, use_reentrant=reentrant)
    alias, unfinished = run.layer.weight.data, []
    for finishes in (True, False):
        unfinished.append(layer(run.x))
        if finishes:
            unfinished.pop().sum().backward()
        CHANGES[change](run, alias)
        run.x.grad, weight = None, run.layer.weight.detach()
        (y := layer(run.x)).sum().backward()
        assert relative_error(y, run.x @ weight.T) < 0.06
        assert relative_error(run.x.grad, weight.sum(0).expand_as(run.x)) < 0.06
