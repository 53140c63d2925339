"""The decode step over the pool of pages: how it is traced, replayed and kept between calls."""

from functools import partial

import peft
import pytest
import torch

from benchmarks.tiny_models import tiny_model as whole_model
from decoding import dense_model, prompts
from layer_kinds import GREEDY, KINDS, assert_as_alone, quantized_jetmoe, random_prompts
from narrowcast.generation import Generator
from narrowcast.generation.paged import layout, runner
from support import tiny_model

pytestmark = pytest.mark.filterwarnings("error:narrowcast", "ignore:`past_key_values` is deprecated")


def test_a_vision_model_keeps_its_step_for_the_next_call(monkeypatch):
    generate = partial(Generator(whole_model("qwen3_vl")), **prompts("cpu"), max_new_tokens=3)
    expected = generate()
    monkeypatch.delattr(runner.Runner, "prepare")
    assert torch.equal(generate(), expected)


def test_a_training_engine_probes_its_layers_in_one_pass_for_all_calls(monkeypatch):
    model, passes, watch = KINDS["convolution"](), [], layout._watch
    monkeypatch.setattr(layout, "_watch", lambda *args: passes.append(args) or watch(*args))
    generator = Generator(model, keeps_memory=False)
    for _ in range(2):
        model.lm_head.weight.data = -model.lm_head.weight.data
        assert_as_alone(model, generator.generate_batch(random_prompts(4), max_new_tokens=3, **GREEDY))
    assert len(passes) == 1


@pytest.mark.parametrize("kind", ["plain", "latent"])
def test_a_kept_runner_follows_an_adapter_that_is_being_trained(kind, device):
    lora = peft.LoraConfig(
        target_modules=["o_proj", "kv_b_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(KINDS[kind]().to(device), lora).eval()
    generate = partial(Generator(model).generate_batch, random_prompts(4, 6), max_new_tokens=3, **GREEDY)
    assert_as_alone(model, generate())
    for parameter in model.parameters():
        parameter.data *= 1 + parameter.requires_grad
    assert_as_alone(model, generate())
    with model.disable_adapter():
        assert_as_alone(model, generate())


def test_an_adapter_on_the_router_traces_whole(device, traces):
    lora = peft.LoraConfig(target_modules=[], target_parameters=["gate.weight"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(dtype=torch.float32, num_hidden_layers=1).to(device), lora).eval()
    assert_as_alone(
        model, Generator(model).generate_batch(random_prompts(4), max_new_tokens=3, eos_token_id=-1)
    )
    assert len(traces) == 1


@pytest.mark.parametrize("kind", [*KINDS, "gpt2"])  # which looks for pad tokens
def test_a_step_reads_nothing_on_the_host_and_can_be_replayed(kind, replaying):
    model = KINDS.get(kind, partial(dense_model, kind, pad_token_id=0))()
    outputs = Generator(model).generate_batch(random_prompts(9, 2, 5), max_new_tokens=[5, 2, 3], **GREEDY)
    assert_as_alone(model, outputs)


def test_each_kind_of_layer_compiles_for_one_row_and_for_all_other_counts(device, traces):
    model = dense_model("lfm2", num_hidden_layers=4, layer_types=["conv", "full_attention"] * 2).to(device)
    options = {"max_new_tokens": [2, 3, 4, 5], "eos_token_id": -1}
    assert_as_alone(model, Generator(model).generate_batch(random_prompts(3, 4, 5, 6), **options))
    assert len(traces) == 2 * 2


def test_a_router_that_lists_its_counts_traces_whole(traces):
    model, options = quantized_jetmoe(), {"max_new_tokens": [2, 3], "eos_token_id": -1}
    assert_as_alone(model, Generator(model).generate_batch(random_prompts(3, 4), **options))
    assert len(traces) == 2
    assert not any(node.target in ("tolist", "item") for trace in traces for node in trace.graph.nodes)


def test_experts_that_are_left_in_16_bits_still_get_their_counts_as_a_list():
    model = quantized_jetmoe(rules={"re:.*[.]output_linear": None})
    assert_as_alone(model, Generator(model).generate_batch(random_prompts(3, 4), max_new_tokens=3, **GREEDY))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_inductors_layers_give_each_request_its_own_answer(kind, compiling):
    model, options = KINDS[kind]().cuda(), {"max_new_tokens": [2, 3, 4, 5], "eos_token_id": -1}
    assert_as_alone(model, Generator(model).generate_batch(random_prompts(3, 4, 5, 6), **options))
