"""The few tests of `kv_cache` that also run on a GPU, where the step is a CUDA graph around the kernels."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import narrowcast
from decoding import RoundingCache, dense_model, prompts
from narrowcast.generation import Generator
from narrowcast.generation.fused import fusion
from support import relative_error, tiny_model

pytestmark = pytest.mark.filterwarnings("error:narrowcast")

# The prompt ends just before a page does. No new token gets old enough to be rounded, so that the kernel's
# bf16 matmuls cannot tip a code.
OPTIONS = {"max_new_tokens": 8, "min_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
PROMPT = 60


def sliding_model_with_sinks(device):
    """Every token takes every expert, or rounding could reroute it."""
    settings = {"head_dim": 64, "sliding_window": 50, "num_experts_per_tok": 4}
    return tiny_model("gpt_oss", torch.float32, **settings).to(device)


def assert_logits_are_the_rounding_caches(output, model, inputs, format):
    expected = model.generate(
        **inputs | OPTIONS,
        past_key_values=RoundingCache(model, format),
        prefix_allowed_tokens_fn=lambda row, tokens: [output.sequences[row, len(tokens)].item()],
    )
    assert relative_error(torch.stack(output.logits), torch.stack(expected.logits)) < 0.02


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_the_step_wraps_its_window_and_is_reused(format, device, preparations):
    model = sliding_model_with_sinks(device)
    generate = Generator(model, format)
    first = generate(**prompts(device, length=4) | OPTIONS, disable_compile=True)
    assert_logits_are_the_rounding_caches(first, model, prompts(device, length=4), format)
    for length in (PROMPT, PROMPT - 9):
        output = generate(**prompts(device, length=length) | OPTIONS, disable_compile=True)
        assert_logits_are_the_rounding_caches(output, model, prompts(device, length=length), format)
    assert preparations == [3]


def test_transformers_loop_reads_the_cache_after_a_prompt_in_chunks(device):
    model, inputs = sliding_model_with_sinks(device), prompts(device, length=PROMPT)
    model.model.norm.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="without CUDA graphs.*has a hook"):
        output = Generator(model, "int4")(**inputs | OPTIONS, prefill_chunk_size=30)
    assert_logits_are_the_rounding_caches(output, model, inputs, "int4")


def test_another_thread_may_call_the_model_in_the_middle_of_a_beam_search_step(device):
    model, inputs = dense_model(head_dim=64).to(device), prompts(device, length=PROMPT)
    generate, options = Generator(model, "int4"), inputs | OPTIONS | {"num_beams": 2}
    warnings.filterwarnings("ignore", "narrowcast.*without CUDA graphs")
    alone, expected = generate(**options), model(**inputs).logits
    config, layer, given = copy.deepcopy(vars(model.config)), model.model.layers[1], []

    def meanwhile(module, args):
        if args[0].shape[1] == 1:
            assert module is layer and vars(model.config) == config
            given.append(pool.submit(model, **inputs).result().logits)

    with ThreadPoolExecutor() as pool, layer.register_forward_pre_hook(meanwhile):
        torch.testing.assert_close(generate(**options).logits, alone.logits)
    torch.testing.assert_close(given, [expected] * 7)


def test_offloaded_experts_decode_as_resident_ones(hopper_or_cpu, monkeypatch):
    monkeypatch.setattr(fusion, "unsupported_reason", lambda device, dtype: "it has a GEMM of its own")
    outputs = []
    for offload in (None, {"gpu_cache_gb": 0}):
        model = tiny_model(head_dim=64, moe_intermediate_size=64).to(hopper_or_cpu)
        narrowcast.inject(model, {"narrowcast": {"weights": "fp8", "offload_experts": offload}})
        inputs = prompts(hopper_or_cpu, 1, PROMPT) | OPTIONS
        outputs.append(Generator(model, "fp8")(**inputs, disable_compile=True).logits)
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


@pytest.mark.gpu
def test_compiled_layers_replay_over_the_cache():
    model = tiny_model("mixtral", torch.float32, head_dim=64, num_experts_per_tok=4).cuda()
    inputs = prompts("cuda", length=PROMPT)
    output = Generator(model, "int4")(**inputs | OPTIONS)
    assert_logits_are_the_rounding_caches(output, model, inputs, "int4")
