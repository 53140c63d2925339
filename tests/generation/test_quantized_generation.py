"""The expected values are those of transformers' own generate in fp32, over a cache that rounds its past."""

import copy
import warnings
from collections import Counter

import peft
import pytest
import torch
from transformers import DynamicCache

from decoding import RoundingCache, dense_model, our_random_stream, prompts
from narrowcast import ops
from narrowcast.generation import Generator, plan_kv_cache
from narrowcast.integrations.transformers.generation import CACHE_KEY
from narrowcast.ops.runtime import register
from support import FAMILIES, relative_error, tiny_model

pytestmark = pytest.mark.filterwarnings("error:narrowcast")
falls_back = pytest.mark.usefixtures("without_graphs")

OPTIONS = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
SETTINGS = {
    "mixtral": {"sliding_window": 64},
    "gpt_oss": {"sliding_window": 40},
    "llama4_text": {"attention_chunk_size": 42, "no_rope_layers": [1, 0], "floor_scale": 3},
    "gemma2": {"sliding_window": 40, "attn_logit_softcapping": 1.0},
    "qwen2": {"head_dim": 48},
    "deepseek_v3": {"kv_lora_rank": 64, "head_dim": 8},
    "bloom": {"hidden_size": 256},
}


def model_of(family, **settings):
    settings = {"head_dim": 64, "eos_token_id": None} | SETTINGS.get(family, {}) | settings
    return (
        tiny_model(family, torch.float32, **settings)
        if family in FAMILIES
        else dense_model(family, **settings)
    )


def assert_as_rounded(generate, model, inputs, format="int4", caches=None, **options):
    ours, oracle = caches or (None, RoundingCache(model, format))
    outputs = []
    for run, cache in ((generate, ours), (model.generate, oracle)):
        torch.manual_seed(1)
        with our_random_stream():
            outputs.append(run(**OPTIONS | inputs | options, past_key_values=cache))
    assert torch.equal(outputs[0].sequences, outputs[1].sequences)
    assert relative_error(*(torch.stack(output.logits) for output in outputs)) < 0.001
    return outputs


@pytest.fixture
def without_graphs():
    warnings.filterwarnings("ignore", "narrowcast.*without CUDA graphs")


@pytest.fixture
def calls(monkeypatch):
    """How often each of the ops that read the cache has run. The oracle's and the plan's do not count."""
    counts = Counter()

    class Counting:
        def __getattr__(self, name):
            counts[name] += name in ("decode_attention", "dequantize_kv")
            return getattr(ops, name)

    def plan(*arguments):
        result = plan_kv_cache(*arguments)
        counts.clear()
        return result

    monkeypatch.setattr("narrowcast.generation.pages.ops", Counting())
    monkeypatch.setattr("narrowcast.generation.generate.plan_kv_cache", plan)
    return counts


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text", "qwen2"])
def test_a_replayed_step_reads_nothing_on_the_host_and_never_dequantizes(
    family, replaying, calls, monkeypatch
):
    monkeypatch.setattr(register, "is_traced", lambda tensor: True)  # each op is then one call, as on a GPU
    model = model_of(family)
    generate = Generator(model, "int4")
    for length in (125, 61):
        assert_as_rounded(generate, model, prompts("cpu", 2, length))
    assert calls["decode_attention"] and not calls["dequantize_kv"]


def test_the_cache_grows_past_a_page_and_past_its_window():
    model = model_of("gpt_oss")
    assert_as_rounded(Generator(model, "fp8"), model, prompts("cpu", 2, 42), "fp8", max_new_tokens=28)


def test_the_oracle_tells_a_quantized_cache_from_a_whole_one():
    model = model_of("llama")
    with pytest.raises(AssertionError):
        assert_as_rounded(model.generate, model, prompts("cpu", 2, 61), "fp8")


@falls_back
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"num_beams": 2, "do_sample": True},
        {"do_sample": True, "num_return_sequences": 2},
        {"output_hidden_states": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_beams_and_samples_are_the_stock_ones_and_each_token_reads_the_packed_cache(options, calls):
    model = model_of("gpt_oss")
    assert_as_rounded(Generator(model, "int4"), model, prompts("cpu", 2, 62), **options)
    assert calls["decode_attention"] >= 2 * 5 and not calls["dequantize_kv"]


def test_a_prompt_in_chunks_sees_its_dequantized_past_through_a_window():
    model = model_of("gpt_oss")
    options = {"caches": (None, RoundingCache(model, "int4", appends_first=False)), "prefill_chunk_size": 70}
    assert_as_rounded(Generator(model, "int4"), model, prompts("cpu", 1, 150), **options)


@falls_back
@pytest.mark.parametrize("more", [0, 5])
def test_a_text_continues_from_the_returned_cache_after_a_discarded_step(more):
    model, inputs = model_of("gpt_oss"), prompts("cpu", 2, 61)
    generate = Generator(model, "int4")
    stop = [lambda tokens, _: torch.full((2,), tokens.shape[1] == 64)]
    outputs = assert_as_rounded(generate, model, inputs, stopping_criteria=stop)
    generate(**prompts("cpu", 2, 50), max_new_tokens=3)  # which reuses the step's own cache

    tokens = torch.cat([outputs[0].sequences, torch.full((2, more), 7)], 1)
    caches = [copy.deepcopy(output[CACHE_KEY]) for output in outputs]
    assert_as_rounded(
        generate,
        model,
        {
            "input_ids": tokens,
            "attention_mask": torch.cat([inputs["attention_mask"], torch.ones(2, 3 + more)], 1),
        },
        caches=caches,
    )
    assert caches[0].get_seq_length() == 64 + more + 5
    with pytest.raises(NotImplementedError, match="cannot be cropped"):
        caches[0].crop(-1)


def test_a_sliding_layer_holds_only_its_window():
    output = Generator(model_of("gpt_oss"), "fp8")(**prompts("cpu", 1, 300) | OPTIONS)
    page = 64 * 2 * 2 * (64 + 4)  # tokens, heads, sides, and a byte a value with a scale and a shift
    assert [layer.pages.cache.pool.nbytes for layer in output[CACHE_KEY].layers] == [page, 5 * page]


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("gemma2", "Gemma2Attention takes softcap"),
        ("deepseek_v3", "DeepseekV3Attention computes with what it has cached"),
        ("bloom", "does not use transformers' attention interface"),
    ],
)
def test_attention_beyond_the_kernel_dequantizes_and_says_why(family, reason, calls):
    model = model_of(family)
    with pytest.warns(UserWarning, match=f"without CUDA graphs.*({reason}|standard attention)"):
        assert_as_rounded(Generator(model, "int4"), model, prompts("cpu", 2, 61))
    assert calls["dequantize_kv"] == 2 * 5 and not calls["decode_attention"]


@falls_back
@pytest.mark.parametrize("beams", [1, 2])
def test_an_adapter_decodes_over_the_quantized_cache(beams, calls):
    lora = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(model_of("llama"), lora).eval()
    assert_as_rounded(Generator(model, "int4"), model, prompts("cpu", 2, 61), num_beams=beams)
    assert calls["decode_attention"] and not calls["dequantize_kv"]


@falls_back
def test_a_module_with_a_forward_of_its_own_gets_dequantized_keys_and_a_warning(calls):
    model = model_of("llama")
    model.model.layers[1].forward = model.model.layers[1].forward  # as accelerate's hooks bind one
    with pytest.warns(UserWarning, match="dequantized for each token, because model.layers.1 has its own"):
        assert_as_rounded(Generator(model, "int4"), model, prompts("cpu", 2, 61))
    assert calls["dequantize_kv"] and not calls["decode_attention"]


def with_a_prefix():
    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    return peft.get_peft_model(model_of("llama"), prefix).eval()


@falls_back
@pytest.mark.filterwarnings("ignore:Position ids")
@pytest.mark.parametrize(
    ("build", "options", "reason"),
    [
        (None, lambda: {"prompt_lookup_num_tokens": 2}, "assisted generation, which crops"),
        (None, lambda: {"past_key_values": DynamicCache()}, f"{CACHE_KEY} is a DynamicCache"),
        (None, lambda: {"cache_implementation": "static"}, "cache_implementation is set"),
        (None, lambda: {"use_cache": False}, "use_cache is off"),
        (lambda: model_of("llama").train(), dict, "training mode"),
        (with_a_prefix, dict, "prefix tuning"),
        (dense_model, dict, "heads are too small"),
    ],
)
def test_a_call_that_cannot_quantize_its_cache_warns_and_is_the_stock_one(build, options, reason):
    model, inputs = build() if build else model_of("llama"), prompts("cpu", 1, 40) | {"max_new_tokens": 3}
    with pytest.warns(UserWarning, match=f"without the quantized KV cache.*{reason}"):
        given = Generator(model, "int4")(**inputs, **options())
    assert torch.equal(given, model.generate(**inputs, **options()))


@falls_back
def test_the_model_is_unchanged_after_a_step_that_was_interrupted():
    model, inputs = model_of("llama"), prompts("cpu", 2, 40)
    config, expected = copy.deepcopy(vars(model.config)), model.generate(**inputs | OPTIONS).logits

    def interrupt(module, args):
        if args[0].shape[1] == 1:
            raise KeyboardInterrupt

    with model.model.norm.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        Generator(model, "int4")(**inputs | OPTIONS)
    assert vars(model.config) == config and not model._forward_pre_hooks and not model._forward_hooks
    torch.testing.assert_close(model.generate(**inputs | OPTIONS).logits, expected, rtol=0, atol=0)


def test_a_layer_compiles_once_for_all_capacities(traces, preparations):
    model = model_of("gpt_oss", num_hidden_layers=4, sliding_window=100)
    generate = Generator(model, "fp8")
    for length in (7, 520):
        assert_as_rounded(generate, model, prompts("cpu", 1, length), "fp8", max_new_tokens=3)
    assert preparations == [1, 1] and len(traces) == 1
