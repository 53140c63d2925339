import copy
import json
import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import narrowcast
from narrowcast.module_inject.parallel import split_layer
from narrowcast.module_inject.planning import plan_split
from narrowcast.module_inject.planning.gpus import GPUS
from narrowcast.module_inject.planning.memory import (
    DoesNotFitError,
    Memory,
    Placement,
    _host_memory,
    check_fits,
    find_remedies,
    make_budget,
)
from narrowcast.module_inject.planning.plan import make_plan
from narrowcast.module_inject.settings import PRECISIONS, Settings
from support import BITS, FAMILIES, tiny_model

PLENTY = 10**12
STAGE_3 = {"zero_optimization": {"stage": 3}}
TO_HOST = {"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}}


def case(model, block, zero=None, ranks=1, gpu=PLENTY, host=PLENTY, dtype=None):
    precision = {key: {"enabled": True} for key in PRECISIONS if PRECISIONS[key] == dtype}
    settings = Settings.parse({"narrowcast": block, **precision, **(zero or {})})
    return make_plan(model, settings), Placement.of(settings, ranks, ranks), Memory(gpu, host)


def budget(*args, **kwargs):
    return make_budget(*case(*args, **kwargs))


def size(model):
    return sum(p.nbytes for p in model.parameters())


def injected(model, block):
    narrowcast.inject(model := copy.deepcopy(model), {"narrowcast": block})
    return model


def assert_forecast_is_exact(model, block):
    forecast = budget(copy.deepcopy(model).to("meta"), block)
    report = narrowcast.inject(model, {"narrowcast": block})
    assert (forecast.gpu, forecast.host) == (size(model), 0)
    assert forecast.report.bytes_before == report.bytes_before
    assert {(r.name, r.scheme, r.bytes_before, r.bytes_after) for r in forecast.report.layers} == {
        (r.name, r.scheme, r.bytes_before, r.bytes_after) for r in report.layers
    }


@pytest.mark.parametrize("group_size", [None, 16, 20, "tensor", [128, 128]])
@pytest.mark.parametrize("format", sorted(BITS.keys() - {"fp12_e4m7"}))
def test_the_predicted_bytes_are_those_of_the_injected_model(format, group_size):
    model = tiny_model("mixtral", intermediate_size=45, num_hidden_layers=1)
    assert_forecast_is_exact(model, {"weights": format, "group_size": group_size})


@pytest.mark.parametrize("family", FAMILIES)
def test_so_they_are_in_every_family_with_rules(family):
    rules = {"re:.*down_proj": {"weights": "fp4"}, "re:.*o_proj": None}
    assert_forecast_is_exact(tiny_model(family), {"weights": "fp8", "rules": rules})


def test_a_tied_weight_is_held_once_and_read_whole():
    model, block = tiny_model(tie_word_embeddings=True, num_experts_per_tok=4), {"weights": "fp8"}
    result = budget(model, block)
    assert result.gpu == result.gpu_traffic == size(injected(model, block))


def test_what_stays_unquantized_is_counted_in_the_engines_dtype():
    model, block = tiny_model(dtype=torch.float32), {"weights": "fp8"}
    assert budget(model, block, dtype=torch.bfloat16).gpu == size(injected(model, block).bfloat16())


def test_a_token_reads_its_routed_experts_and_one_row_of_the_embedding():
    model, block = tiny_model(num_experts_per_tok=1), {"weights": "int4"}
    real = injected(model, block)
    experts = sum(size(layer.mlp.experts) for layer in real.model.layers)
    expected = size(real) - experts * 3 // 4 - 127 * 64 * 2
    assert budget(model, block).tokens_per_second(GPUS["h100"]) == pytest.approx(3.1e12 / expected)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_rank_holds_its_padded_shards_and_one_whole_module(ranks):
    model = nn.Sequential(nn.Linear(10, 10), nn.Linear(10, 5, bias=False))
    shards = {2: 50 + 20 + 20 + 25 + 12, 3: 34 + 16 + 16 + 17 + 8}[ranks]
    assert budget(model, {"weights": "fp8"}, STAGE_3, ranks).gpu == shards + 180
    offloaded = budget(model, {"weights": "fp8"}, TO_HOST, ranks)
    assert (offloaded.gpu, offloaded.host, offloaded.link_traffic) == (180, shards, shards)
    nvme = {"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": "drive"}}}
    assert budget(model, {"weights": "fp8"}, nvme, ranks).host == shards - {2: 50 + 25, 3: 34 + 17}[ranks]


@pytest.mark.parametrize(
    ("zero", "ranks"),
    [(STAGE_3, 1), (None, 4), ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, 4)],
)
def test_with_nothing_to_gather_a_rank_holds_just_the_model(zero, ranks):
    model, block = tiny_model(), {"weights": "fp8"}
    result = budget(model, block, zero, ranks)
    assert (result.gpu, result.host, result.peer_traffic) == (size(injected(model, block)), 0, 0)


def test_without_a_gpu_every_rank_needs_host_memory():
    model, block = tiny_model(), {"weights": "fp8"}
    needed = size(injected(model, block))
    assert budget(model, block, ranks=2, gpu=None, host=2 * needed).fits
    with pytest.raises(
        DoesNotFitError,
        match=r'host memory for 2 ranks.*\n  "tensor_parallel.*\n  "weights": "fp6_e2m3"\n  "zero_opt',
    ):
        check_fits(*case(model, block, ranks=2, gpu=None, host=2 * needed - 1))


@pytest.mark.parametrize("slots", [0, 1, 4])
def test_offloaded_experts_leave_room_for_two_layers_and_whole_slots(slots):
    model = tiny_model(num_hidden_layers=3)
    layer = size(injected(model, {"weights": "fp8"}).model.layers[0].mlp.experts)
    cache = 3 * layer * slots // 4
    block = {"weights": "fp8", "offload_experts": {"gpu_cache_gb": (cache + 100) / 1e9}}
    real, result = injected(model, block), budget(model, block)
    assert real.model.layers[0].mlp.experts.on_host.slots == slots
    assert (result.gpu, result.host) == (size(real) + 2 * layer + cache, 3 * layer)
    assert result.link_traffic == (3 * layer - cache) // 2
    assert budget(model, block, STAGE_3, 2).host == 3 * layer


def follow(remedy, block):
    """The arguments of `budget` after doing what the text says."""
    ranks = re.match(r"(\d+) ranks(?: with | and )?", remedy)
    settings = json.loads("{" + remedy[ranks.end() if ranks else 0 :].replace(" and ", ", ") + "}")
    zero = {key: settings.pop(key, None) for key in ("zero_optimization", "tensor_parallel")}
    return block | settings, zero, int(ranks[1]) if ranks else 1


@pytest.mark.parametrize(
    ("gpu", "host", "expected"),
    [
        (
            0.99,
            9,
            ["tensor_parallel", '"weights": "fp6_e2m3"', "offload_experts", "2 ranks", "offload_param"],
        ),
        (0.5, 9, ["tensor_parallel", "offload_experts", "3 ranks", "offload_param"]),
        (0.5, 0.6, ['"auto"} and "weights": "nvfp4"', "3 ranks", '"cpu"}} and "weights": "nvfp4"']),
        (0.5, 0.01, ["3 ranks"]),
        (0.01, 9, []),
    ],
)
def test_every_remedy_makes_the_model_fit(gpu, host, expected):
    model, block = (
        tiny_model(num_hidden_layers=8, num_experts=16, moe_intermediate_size=64),
        {"weights": "fp8"},
    )
    needed = budget(model, block).gpu
    memory = {"gpu": int(gpu * needed), "host": int(host * needed)}
    with pytest.raises(DoesNotFitError, match="of GPU memory") as error:
        check_fits(*case(model, block, **memory))
    remedies = [line.strip() for line in str(error.value).splitlines()[1:]]
    assert len(remedies) == len(expected), remedies
    for remedy, part in zip(remedies, expected, strict=True):
        assert part in remedy
        assert budget(model, *follow(remedy, block), **memory).fits


def test_a_block_whose_group_size_rules_out_nvfp4_is_offered_fp4():
    model, block = tiny_model(num_hidden_layers=8), {"weights": "fp6", "group_size": 32}
    with pytest.raises(DoesNotFitError, match='"weights": "fp4"'):
        check_fits(*case(model, block, gpu=budget(model, block).gpu - 1))


@pytest.mark.parametrize(
    ("make", "block", "useless"),
    [
        (lambda: nn.Sequential(*(nn.Linear(64, 64) for _ in range(8))), {}, "offload_experts"),
        (lambda: tiny_model(num_hidden_layers=8), {"training": "frozen"}, "offload_experts"),
        (lambda: tiny_model(num_hidden_layers=8), {"rules": {"re:.*_proj": {"weights": "fp8"}}}, "weights"),
    ],
)
def test_a_setting_that_would_not_help_or_be_refused_is_not_suggested(make, block, useless):
    model, block = make(), {"weights": "fp8", **block}
    remedies = find_remedies(*case(model, block, gpu=budget(model, block).gpu - 1))
    assert remedies and useless not in "".join(remedies)


def test_nvme_is_the_last_resort():
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(100)))
    [remedy] = find_remedies(*case(model, {"weights": "fp8"}, gpu=67_000, host=200_000))
    assert '"nvme"' in remedy


def test_a_model_passes_through_the_host_unless_zero_3_takes_each_layer():
    model, block = tiny_model(), {"weights": "int4"}
    needed = size(injected(model, block))
    assert budget(model, block, host=needed).fits and not budget(model, block, host=needed - 1).fits
    assert find_remedies(*case(model, block, host=needed - 1)) == ['"zero_optimization": {"stage": 3}']


def test_a_small_host_and_a_large_gpu_need_no_offloading():
    block = {"weights": "fp8", "offload_experts": {}}
    assert find_remedies(*case(tiny_model(), block, STAGE_3, host=1)) == ["no offloading"]


@pytest.mark.parametrize(("fraction", "expected"), [(1.0, 51), (0.25, 19)])
def test_gpu_memory_is_what_is_free_up_to_the_fraction_allowed(monkeypatch, fraction, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (50, 80))
    stats = {"reserved_bytes": {"all": {"current": 2}}, "allocated_bytes": {"all": {"current": 1}}}
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda device: stats)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: fraction)
    assert Memory.detect(torch.device("cuda", 0)).gpu == expected


@pytest.mark.parametrize(("limit", "expected"), [(None, 9216), ("max\n", 9216), ("2000\n", 3024)])
def test_host_memory_is_within_the_containers_limit(tmp_path, limit, expected):
    for folder in ("proc", "sys/fs/cgroup"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "proc/meminfo").write_text("MemTotal:   8 kB\nMemFree:    1 kB\nSwapTotal:  1 kB\n")
    if limit:
        (tmp_path / "sys/fs/cgroup/memory.max").write_text(limit)
    assert _host_memory(tmp_path) == expected


@pytest.mark.parametrize(
    "key", [{"tensor_parallel": {"autotp_size": 2}}, {"expert_parallel": {"enabled": True, "autoep_size": 2}}]
)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_split_model_needs_only_what_one_rank_keeps(family, key):
    model, block = tiny_model(family), {"weights": "fp8"}
    plan, placement, _ = case(model, block, key, ranks=2)
    needed, cuts = budget(model, block, key, ranks=2).gpu, plan_split(plan).cuts
    check_fits(plan, placement, Memory(needed, PLENTY))
    narrowcast.inject(model, {"narrowcast": block})
    whole = size(model)
    split_layer(cuts, SimpleNamespace(rank=0, size=2, name="pair"), False, model)
    assert needed == size(model) < whole
