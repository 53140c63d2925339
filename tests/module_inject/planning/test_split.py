"""What needs no second rank. tests/distributed/parallel_on_each_rank.py runs split models."""

import pytest
import torch
from torch import nn

import narrowcast
from narrowcast.module_inject.parallel import Style
from narrowcast.module_inject.planning import make_plan, plan_split
from narrowcast.module_inject.settings import Settings
from support import assert_unchanged, snapshot, tiny_model

FP8 = {"narrowcast": {"weights": "fp8"}}


def tensor_parallel(size, **block):
    return {"narrowcast": {"weights": "fp8"} | block, "tensor_parallel": {"autotp_size": size}}


def expert_parallel(size, **keys):
    return FP8 | {"expert_parallel": {"enabled": True, "autoep_size": size} | keys}


def split_of(model, config):
    return plan_split(make_plan(model, Settings.parse(config)))


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (tensor_parallel(8), "the 4 heads and 2 KV heads of .*self_attn. The model divides by 2, 4$"),
        (tensor_parallel(3), "4 does not divide by 3.* The model divides by 2, 4$"),
        (tensor_parallel(4, weights="int4", group_size=24), "no multiple of the 24 in a group"),
        (expert_parallel(8), "4 does not divide by 8. The model divides by 2, 4$"),
        (tensor_parallel(2), "needs a multiple of 2 ranks, but the job has 1"),
        (tensor_parallel("two"), "autotp_size is 'two'"),
        (tensor_parallel(-2), "must be a number of ranks"),
        (tensor_parallel(2) | expert_parallel(2), "not both"),
        (tensor_parallel(2, training="frozen"), "for inference"),
        (tensor_parallel(2, offload_experts={}), "offload_experts cannot be combined"),
        (tensor_parallel(2, weights=None, kv_cache="fp8"), "needs packed weights"),
        (expert_parallel(2) | {"zero_optimization": {"stage": 3}}, "split over the ranks already"),
        (expert_parallel(2, route_scale=2.0), "would ignore expert_parallel.route_scale"),
    ],
)
def test_a_split_that_cannot_work_is_refused_before_any_change(config, complaint):
    before = snapshot(model := tiny_model())
    with pytest.raises(ValueError, match=complaint):
        narrowcast.inject(model, config)
    assert_unchanged(model, before)


@pytest.mark.parametrize("config", [tensor_parallel(2), expert_parallel(2)], ids=["tensor", "expert"])
def test_a_model_with_nothing_to_split_is_refused(config):
    with pytest.raises(ValueError, match="splits nothing"):
        narrowcast.inject(nn.Linear(16, 16), config)


@pytest.mark.parametrize("config", [tensor_parallel(1), expert_parallel(1)], ids=["tensor", "expert"])
def test_a_size_of_one_splits_nothing(config):
    assert split_of(tiny_model(), config) is None


@pytest.mark.parametrize(
    ("block", "style"),
    [({}, Style.EXPERTS_BY_INTERMEDIATE), ({"group_size": [128, 128]}, Style.EXPERTS_BY_INDEX)],
)
def test_experts_are_split_by_index_where_a_shard_would_cut_a_block_of_scales(block, style):
    with torch.device("meta"):
        model = tiny_model(moe_intermediate_size=384, hidden_size=256)
    assert split_of(model, tensor_parallel(2, **block)).cuts[model.model.layers[0].mlp.experts].style is style


def test_the_report_names_what_stays_whole():
    rules = {"model.layers.1.mlp.experts": None}
    lines = split_of(tiny_model(vocab_size=129), tensor_parallel(2, rules=rules)).report_lines()
    assert lines[1:] == (
        "Whole on every rank is model.layers.1.mlp.experts.gate_up_proj, and 1 more: "
        "experts are split only if both their weights are packed",
        "Whole on every rank is lm_head.weight: 129 does not divide by 2",
    )
