import copy
import importlib

import pytest
import torch

import narrowcast
from narrowcast.footprint import Generation, Lora, Training, estimate
from narrowcast.integrations.transformers.models import meta_model
from narrowcast.module_inject.planning import Placement, make_plan
from narrowcast.module_inject.settings import Settings
from narrowcast.ops.attention import PAGE_TOKENS
from narrowcast.ops.runtime import absent_gpu
from support import ROOT, tiny_model

FP8 = {"weights": "fp8", "activations": "unquantized"}
HOPPER = absent_gpu(hopper=True)


def planned(model, job, block=FP8, ranks=1, **config):
    settings = Settings.parse({"narrowcast": block, "bf16": {"enabled": True}, **config})
    plan = make_plan(meta_model(copy.deepcopy(model.config), torch.bfloat16), settings)
    return estimate(plan, job)(Placement.of(settings, ranks, ranks))


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "llama4_text", "gpt2"])
@torch.no_grad()
def test_the_kv_cache_is_the_one_that_the_model_fills_in_whole_pages(family):
    model = tiny_model(family)
    layers = model(torch.ones(3, 20, dtype=torch.int64)).past_key_values.layers
    expected = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers) * PAGE_TOKENS / 20
    assert planned(model, Generation(3, 20, 4)).gpu["kv_cache"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_quantized_cache_grows_by_its_codes_and_scales(ranks):
    model, block, split = tiny_model(head_dim=128), FP8 | {"kv_cache": "int4"}, {"autotp_size": ranks}
    footprints = (
        planned(model, Generation(1, n, 1), block, ranks, tensor_parallel=split) for n in (640, 1280)
    )
    short, long = (footprint.gpu["kv_cache"] * ranks for footprint in footprints)
    # Layers, heads, and a key and a value of 128 nibbles, with a scale and a shift in bf16 for each 64.
    assert (long - short) / 640 == pytest.approx(2 * 2 * 2 * (64 + 2 * 4), rel=0.01)


def test_prompts_count_a_chunk_at_a_time_unless_transformers_loop_may_run_them():
    def activations(batch, **config):
        return planned(tiny_model(), Generation(batch, 1024, 1024), **config).gpu["activations"]

    assert activations(4) < activations(8) == activations(16)
    assert activations(16, zero_optimization={"stage": 3}) == pytest.approx(2 * activations(8), rel=0.01)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_activations_are_those_that_a_pass_allocates(monkeypatch, checkpointing):
    """The model's last matmul has no proxy, and makes the peak, so the reference's buffers do not count."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    model, tokens = tiny_model(vocab_size=1024, num_hidden_layers=3), torch.ones(1, 128, dtype=torch.int64)
    job, block = Training(1, 128, None, checkpointing), FP8 | {"training": "frozen"}
    activations = planned(model, job, block).gpu["activations"]
    narrowcast.inject(model.train(), {"narrowcast": block})
    if checkpointing:
        model.gradient_checkpointing_enable()
    measured = importlib.import_module("planned_memory").measured_bytes(
        lambda: model(tokens, labels=tokens, use_cache=False).loss.backward()
    )
    assert activations == pytest.approx(measured, rel=0.03)


def test_on_a_gpu_checkpointing_holds_a_pool_of_one_layers_size_unless_the_weights_move():
    def pool(layers=2, length=64, device=HOPPER, **config):
        settings = Settings.parse({"narrowcast": FP8, **config})
        model = meta_model(tiny_model(num_hidden_layers=layers).config, torch.bfloat16)
        return estimate(
            make_plan(model, settings, device=device), Training(1, length, Lora(8), True)
        ).graph_pool

    assert 1.5 * pool() < pool(length=128) < 2 * pool(layers=4) == 2 * pool()
    assert pool(device=torch.device("cpu")) == pool(zero_optimization={"stage": 3}) == 0


def test_adapters_are_as_many_as_peft_makes():
    import peft

    model, targets = tiny_model(), ["experts.gate_up_proj", "experts.down_proj"]
    adapters = planned(model, Training(1, 4, Lora(4, ("q_proj", "experts")))).gpu["adapters"]
    lora = peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=targets)
    assert adapters == 2 * peft.get_peft_model(model, lora).get_nb_trainable_parameters()[0]


@pytest.mark.parametrize(
    ("zero", "gradients", "state", "host"),  # bytes a parameter on each of 4 ranks, by the ZeRO paper's sums
    [
        ({"stage": 0}, 2, 12, 0),
        ({"stage": 1}, 2, 3, 0),
        ({"stage": 2}, 0.5, 3, 0),
        ({"stage": 3}, 0.5, 3, 0),
        ({"stage": 2, "offload_optimizer": {"device": "cpu"}}, 0, 0, (12 + 4 + 2) / 4),
    ],
)
def test_zero_shares_gradients_and_state_by_its_stage(zero, gradients, state, host):
    model = tiny_model(num_hidden_layers=1)
    footprint = planned(model, Training(1, 4), {"training": "fp8"}, ranks=4, zero_optimization=zero)
    found = footprint.gpu["gradients"], footprint.gpu["optimizer_state"], footprint.host
    assert [size / model.num_parameters() for size in found] == [gradients, state, host]


def test_under_expert_parallelism_a_rank_has_its_own_experts_adapters_and_all_their_state():
    job, zero = Training(1, 4, Lora(4, ("experts",))), {"zero_optimization": {"stage": 2}}
    alone = planned(tiny_model(), job, **zero).gpu
    split = planned(
        tiny_model(), job, ranks=2, expert_parallel={"enabled": True, "autoep_size": 2}, **zero
    ).gpu
    for part in ("adapters", "gradients", "optimizer_state"):
        assert 2 * split[part] == alone[part]


def test_a_job_that_the_model_cannot_run_is_an_error_with_its_cause(monkeypatch):
    model = tiny_model()
    monkeypatch.setattr(type(model), "supports_gradient_checkpointing", False)
    with pytest.raises(ValueError, match=r"does not support gradient checkpointing.*--weights-only"):
        planned(model, Training(1, 4, Lora(4), gradient_checkpointing=True))
