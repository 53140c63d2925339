"""What our decode loop and KV caches take from transformers. An unexpected fallback is an error."""

import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from deepspeed.runtime.rollout.base import RolloutRequest, SamplingConfig
from transformers import GenerationConfig, TextStreamer
from transformers.models.mllama import modeling_mllama

import narrowcast
from decoding import dense_model, prompts
from layer_kinds import KINDS, assert_as_alone, random_prompts
from narrowcast.generation import Generator, compiler
from narrowcast.integrations.transformers import generation as hf
from narrowcast.integrations.transformers import has_transformers_generate
from support import FAMILIES, tiny_model
from tests.generation import test_generate_batch as batches
from tests.generation import test_paged as paged
from tests.generation import test_quantized_generation as quantized
from tests.generation.test_generation import assert_as_stock, model_of

pytestmark = pytest.mark.filterwarnings("error:narrowcast", "ignore:`past_key_values` is deprecated")


@pytest.mark.parametrize("family", [*FAMILIES, "llama"])
@pytest.mark.parametrize("batch", [1, 3], ids=["unpadded", "padded"])
def test_every_family_decodes_as_in_transformers(family, batch):
    model = model_of(family, "cpu")
    assert_as_stock(Generator(model), model, prompts("cpu", batch), max_new_tokens=4)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "eos_token_id": list(range(2, 60))},
        {"prefill_chunk_size": 3},
        {"max_new_tokens": 1},
    ],
    ids=["pads finished rows", "prefills in chunks", "runs the stock loop"],
)
def test_a_custom_loop_gets_what_transformers_own_does(options):
    model = dense_model()
    assert_as_stock(Generator(model), model, prompts("cpu"), **options)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_layer_runs_over_the_pool(kind):
    model, options = KINDS[kind](), {"max_new_tokens": 3, "prefill_chunk_size": 8, "eos_token_id": -1}
    falls_back = kind == "skipped cross-attention" and hasattr(
        modeling_mllama, "_has_cached_cross_attention_states"
    )
    with pytest.warns(UserWarning, match="reads the cache itself") if falls_back else nullcontext():
        outputs = Generator(model).generate_batch(random_prompts(3, 10), **options)
    assert_as_alone(model, outputs)


def test_states_images_and_processors_pass_between_transformers_and_the_pool():
    paged.test_generate_decodes_a_padded_batch_and_returns_a_cache_that_goes_on("DeltaNet", "cpu")
    paged.test_images_are_read_by_the_models_own_prefill("qwen3_5", "cpu")
    batches.test_logits_processors_treat_a_request_as_transformers_does({"bad_words_ids": [[5]]}, "cpu")


def test_a_rollout_samples_from_the_model_whatever_its_generation_config():
    model, tokens = dense_model(), torch.tensor([[5, 6]])
    limits = {
        "repetition_penalty": 2.0,
        "min_p": 0.5,
        "top_h": 0.3,
        "do_sample": True,
        "bad_words_ids": [[3]],
    }
    model.generation_config.update(**limits, stop_strings=["."], forced_eos_token_id=2, max_new_tokens=9)
    generator = Generator(model)
    engine = SimpleNamespace(module=model, generator=generator, generate_batch=generator.generate_batch)
    rollout = narrowcast.Rollout(engine)
    batch = rollout.generate(
        RolloutRequest(tokens, torch.ones_like(tokens)), SamplingConfig(max_new_tokens=1)
    )
    expected = model(tokens).logits[0, -1].log_softmax(0)[batch.input_ids[0, 2]]
    torch.testing.assert_close(rollout.logprobs[0, 0], expected)


def test_arguments_may_come_by_position_and_reach_a_streamer(capsys):
    class Numbers:
        def decode(self, tokens):
            return "".join(f"{token} " for token in tokens)

    model, config = dense_model(), GenerationConfig(max_new_tokens=3, pad_token_id=0)
    tokens = Generator(model)(torch.tensor([[5, 6]]), config, streamer=TextStreamer(Numbers()))
    assert capsys.readouterr().out.split() == list(map(str, tokens[0].tolist())) and tokens.shape == (1, 5)


def test_a_quantized_layer_traces_whole(monkeypatch):
    graphs = []
    torch.compiler.reset()
    monkeypatch.setattr(compiler, "is_enabled_on", lambda device: True)
    monkeypatch.setattr(compiler, "_lower", lambda graph, inputs: graphs.append(graph) or graph)
    model = tiny_model()
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8"}})
    Generator(model)(**prompts("cpu", 1), max_new_tokens=2, min_new_tokens=2)
    assert len(graphs) == 1


def test_the_hooks_that_capture_outputs_are_known_to_be_idle():
    model = dense_model()
    model(**prompts("cpu"), output_hidden_states=True)
    hooks = [hook for module in model.modules() for hook in module._forward_hooks.values()]
    assert hooks and {hook.__module__ for hook in hooks} <= set(hf.IDLE_HOOKS)


def test_a_config_takes_our_choice_of_attention_and_experts():
    model = tiny_model()
    model.set_experts_implementation("grouped_mm")
    hf.set_attention(model.config, "ours")
    hf.avoid_grouped_mm(model.config)
    assert (model.config._attn_implementation, model.config._experts_implementation) == ("ours", "batched_mm")


def test_models_with_their_own_loop_or_state_are_told_from_the_others():
    model = dense_model()
    assert has_transformers_generate(model) and not has_transformers_generate(model.model)
    assert hf.kv_layers(model).keys() == {0, 1} and not list(hf.overridden_methods(model))
    model.prepare_inputs_for_generation = dict
    assert list(hf.overridden_methods(model)) == ["prepare_inputs_for_generation"]
    assert hf.kv_layers(dense_model("lfm2", layer_types=["conv", "full_attention"])).keys() == {1}


def test_a_model_with_state_in_its_modules_stays_out_of_the_pool():
    model = dense_model("recurrent_gemma", num_hidden_layers=3)
    assert not hf.kv_layers(model) if hf.is_stateful(model) else hf.kv_layers(model).keys() == {2}
    with pytest.warns(UserWarning, match="without continuous batching"):
        Generator(model).generate_batch([[5, 6, 7], [8, 9]], max_new_tokens=2)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text", "qwen2"])
def test_a_step_reads_the_packed_cache(family):
    model = quantized.model_of(family)
    quantized.assert_as_rounded(Generator(model, "int4"), model, prompts("cpu", 2, 61))


@pytest.mark.parametrize(("family", "beams"), [("gpt_oss", 3), ("gemma2", 1), ("deepseek_v3", 1)])
def test_transformers_loop_takes_the_quantized_cache_and_continues_from_it(family, beams):
    warnings.filterwarnings("ignore", "narrowcast.*without CUDA graphs")
    model = quantized.model_of(family)
    generate = Generator(model, "int4")
    outputs = quantized.assert_as_rounded(generate, model, prompts("cpu", 1, 61), num_beams=beams)
    if beams == 1:
        caches = [output[hf.CACHE_KEY] for output in outputs]
        quantized.assert_as_rounded(generate, model, {"input_ids": outputs[0].sequences}, caches=caches)
