"""Generation over the pool of pages. The expected values are those of an uncached forward pass in fp32."""

import copy
import random
import warnings
from functools import partial
from types import SimpleNamespace

import peft
import pytest
import torch
from transformers import GenerationConfig, MllamaForConditionalGeneration

import narrowcast
from benchmarks.tiny_models import tiny_model as whole_model
from decoding import RoundingCache, dense_model, prompts
from narrowcast.generation import Generator, memory
from narrowcast.generation.paged import runner, scheduler
from narrowcast.integrations.transformers.generation import CACHE_KEY
from support import assert_unchanged, relative_error, snapshot, tiny_model
from tests.generation.test_quantized_generation import assert_as_rounded

pytestmark = pytest.mark.filterwarnings("error:narrowcast", "ignore:`past_key_values` is deprecated")

GREEDY = {"eos_token_id": -1, "disable_compile": True}
EVERYTHING = {"return_dict_in_generate": True, "output_logits": True}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
DELTANET = HYBRID | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 16}
DELTANET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 4.0}
CAPPED = {"head_dim": 16, "sliding_window": 6, "attn_logit_softcapping": 0.1}


def quantized_jetmoe(**options):
    if torch.cuda.is_available():  # where experts in fp32 read their sizes on the host
        warnings.filterwarnings("ignore", "narrowcast.*without CUDA graphs")
    model = dense_model("jetmoe", kv_channels=16, num_local_experts=4)
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8", "activations": "unquantized"} | options})
    return model


# Windows, chunks and the switch to long RoPE fall within a prompt, and again among new tokens.
KINDS = {
    "plain": partial(dense_model),
    "sinks": partial(tiny_model, "gpt_oss", torch.float32, sliding_window=4),
    "chunked": partial(
        tiny_model, "llama4_text", torch.float32, attention_chunk_size=4, no_rope_layers=[1, 0], floor_scale=3
    ),
    "soft cap": partial(dense_model, "gemma2", **CAPPED, attn_implementation="eager"),
    "soft cap that SDPA drops": partial(dense_model, "gemma2", **CAPPED),
    "latent": partial(tiny_model, "deepseek_v3", torch.float32),
    "shared KV": partial(
        dense_model,
        "gemma4_text",
        **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 5, "head_dim": 16},
        **{"global_head_dim": 16, "vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 8},
        layer_types=["sliding_attention", "full_attention"] * 2,
    ),
    "long RoPE": partial(dense_model, "phi3", original_max_position_embeddings=11, rope_parameters=LONG_ROPE),
    "dynamic RoPE": partial(dense_model, rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
    "DeltaNet": partial(dense_model, "qwen3_5_text", **DELTANET),
    "Mamba-2": partial(
        dense_model,
        "granitemoehybrid",
        **HYBRID | {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 8, "num_local_experts": 0},
    ),
    "Mamba-1": partial(dense_model, "jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=1),
    "convolution": partial(dense_model, "lfm2", layer_types=["conv", "full_attention"]),
    "differential": partial(dense_model, "diffllama", num_attention_heads=8, num_key_value_heads=4),
    "repeated heads": quantized_jetmoe,
    "skipped cross-attention": partial(whole_model, "mllama"),
}


def random_prompts(*lengths):
    return [torch.randint(3, 128, (length,)).tolist() for length in lengths]


@torch.no_grad()
def uncached(model, tokens, count):
    """The logits of each of the last `count` tokens. Under long RoPE, a later token changes earlier ones."""
    tokens = torch.as_tensor(tokens, device=model.device)[None]
    if "longrope" not in str(model.config):
        return model(input_ids=tokens[:, :-1], use_cache=False).logits[0, -count:]
    return torch.stack([model(input_ids=tokens[:, :end]).logits[0, -1] for end in range(-count, 0)])


def assert_as_alone(model, outputs, is_greedy=True):
    for output in outputs.values():
        new = output.generated_tokens
        expected = uncached(model, output.prompt_ids + new, len(new)).log_softmax(-1).cpu()
        torch.testing.assert_close(
            torch.tensor(output.logprobs), expected[range(len(new)), new], rtol=0, atol=2e-4
        )
        assert not is_greedy or expected.argmax(-1).tolist() == new


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_layer_gives_each_request_its_own_answer(kind, device):
    """Later requests take the rows, and so the recurrent states, that earlier ones have left."""
    model = KINDS[kind]().to(device)
    before, config = snapshot(model), copy.deepcopy(vars(model.config))
    given, counts = random_prompts(9, 1, 70, 2, 13), [6, 2, 3, 4, 5]
    options = {"max_new_tokens": [*counts, 7], "prefill_chunk_size": 16, "max_batch_size": 3} | GREEDY
    outputs = Generator(model).generate_batch([*given, given[0]], **options)
    assert [(o.prompt_ids, len(o.logprobs)) for o in outputs.values()][:5] == list(
        zip(given, counts, strict=True)
    )
    assert_as_alone(model, outputs)
    assert_unchanged(model, before)
    assert vars(model.config) == config


@pytest.mark.parametrize("kind", ["soft cap", "shared KV", "long RoPE", "DeltaNet", "Mamba-2"])
def test_generate_decodes_a_padded_batch_and_returns_a_cache_that_goes_on(kind, device):
    model, inputs = KINDS[kind]().to(device), prompts(device)
    output = Generator(model)(**inputs, max_new_tokens=8, **EVERYTHING, **GREEDY)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 8), value=1)
    more = model.generate(
        output.sequences,
        attention_mask=mask,
        max_new_tokens=1,
        **{CACHE_KEY: output[CACHE_KEY]},
        **EVERYTHING,
    )
    for row, logits in enumerate(torch.stack(output.logits + more.logits, 1)):
        torch.testing.assert_close(logits, uncached(model, more.sequences[row, row:], 9), rtol=0, atol=2e-4)


def test_the_cache_of_a_text_that_ends_early_is_the_stock_one(device):
    model, options = (
        KINDS["soft cap"]().to(device),
        prompts(device, 1) | EVERYTHING | {"disable_compile": True},
    )
    options |= {
        "max_new_tokens": 9,
        "stopping_criteria": [lambda ids, _: ids.new_tensor([ids.shape[1] == 10]).bool()],
    }
    caches = (generate(**options)[CACHE_KEY] for generate in (Generator(model), model.generate))
    torch.testing.assert_close(
        *([layer.keys for layer in cache.layers] for cache in caches), rtol=0, atol=2e-4
    )


def test_a_row_that_outgrows_memory_says_so(monkeypatch):
    monkeypatch.setattr(memory, "pool_budget", lambda device: 20_000)
    with pytest.raises(torch.OutOfMemoryError, match="use a smaller batch"):
        Generator(KINDS["convolution"]())(**prompts("cpu", 1, 60), max_new_tokens=9, **GREEDY)


def test_rows_that_have_ended_leave_the_step_and_the_rest_sample_as_stock(device, monkeypatch):
    model, sizes, decode = KINDS["convolution"]().to(device), [], runner.Runner.decode
    monkeypatch.setattr(runner.Runner, "decode", lambda *args: sizes.append(len(args[1])) or decode(*args))
    options = {"do_sample": True, "num_return_sequences": 2, "eos_token_id": list(range(2, 30))}
    results = []
    for generate in (Generator(model), model.generate):
        torch.manual_seed(1)
        results.append(generate(**prompts(device), max_new_tokens=30, disable_compile=True, **options))
    assert torch.equal(*results) and sizes[0] == 6 > 2 >= sizes[-1]


@pytest.mark.parametrize("seed", range(2))
def test_requests_that_wait_share_and_are_recomputed_get_the_answer_that_they_get_alone(
    seed, device, monkeypatch
):
    random.seed(seed)
    monkeypatch.setattr(scheduler, "GROWTH_PAGES", 0)
    preempted, preempt = [], scheduler.Scheduler._preempt
    monkeypatch.setattr(
        scheduler.Scheduler, "_preempt", lambda *args: preempted.append(args[0]) or preempt(*args)
    )
    model = KINDS[["DeltaNet", "sinks"][seed]]().to(device)
    given = random_prompts(*(random.choice([0, 64]) + random.randint(56, 64) for _ in range(5)))
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": 2, "eos_token_id": [3, 4, 5, 6]}
    options |= {"max_new_tokens": [random.randint(9, 16) for _ in given], "disable_compile": True}
    generate, results = Generator(model).generate_batch, []
    for limits in ({"max_cache_tokens": 5 * 64, "prefill_chunk_size": 50}, {}):
        torch.manual_seed(0)
        results.append(generate(given, **options, **limits))
        assert_as_alone(model, results[-1], is_greedy=False)
    crowded, free = ([output.generated_tokens for output in result.values()] for result in results)
    assert crowded == free and len(set(map(tuple, free))) > 5
    assert preempted and sorted(preempted[0].free_pages) == [1, 2, 3, 4, 5]
    assert list(results[0])[:3] == ["req_0", "req_0__child#0", "req_1"]


def test_more_requests_take_no_more_memory(device):
    sizes = []
    for count in (4, 40):
        generator = Generator(dense_model().to(device))
        generator.generate_batch(random_prompts(*[5] * count), max_new_tokens=2, max_batch_size=4, **GREEDY)
        sizes.append(generator._engines[1]._kept[0].nbytes)
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5, "suppress_tokens": list(range(64))},
        {"no_repeat_ngram_size": 1, "begin_suppress_tokens": list(range(64)), "forced_eos_token_id": 9},
        {"eos_token_id": list(range(3, 120)), "min_new_tokens": 4},
        {"do_sample": True, "top_k": 5, "top_p": 1e-6, "temperature": 0.5},
    ],
    ids=lambda options: "-".join(options),
)
def test_logits_processors_treat_a_request_as_transformers_does(options, device):
    model, given = dense_model().to(device), random_prompts(3, 12)
    config = GenerationConfig(max_new_tokens=7, disable_compile=True, **options)
    for prompt, output in zip(given, Generator(model).generate_batch(given, config).values(), strict=True):
        assert (
            model.generate(torch.tensor([prompt], device=device), config)[0].tolist()
            == prompt + output.generated_tokens
        )


def test_sampled_tokens_follow_the_processed_distribution(device):
    model, options = (
        dense_model().to(device),
        {"temperature": 0.7, "top_k": 6, "top_p": 0.8, "do_sample": True},
    )
    outputs = Generator(model).generate_batch(
        [[5, 6]], max_new_tokens=1, num_return_sequences=2000, **options, **GREEDY
    )
    prompt, options = torch.tensor([[5, 6]], device=device), options | {"return_dict_in_generate": True}
    expected = (
        model.generate(prompt, max_new_tokens=1, output_scores=True, **options).scores[0][0].softmax(0).cpu()
    )
    tokens = torch.tensor([output.generated_tokens[0] for output in outputs.values()])
    assert (tokens.bincount(minlength=128) / 2000 - expected).abs().max() < 0.035  # three standard deviations
    torch.testing.assert_close(
        torch.tensor([o.logprobs[0] for o in outputs.values()]), expected[tokens].log()
    )


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_images_are_read_by_the_models_own_prefill(family, device):
    model, tokens = (
        whole_model(family),
        torch.tensor([[0, 5, 7, 7, 7, 7, 6, 9], [8, 5, 7, 7, 7, 7, 6, 9]] * 2),
    )
    model.config.image_token_id, vision = 7, model.config.vision_config
    inputs = {"input_ids": tokens, "attention_mask": (tokens != 0).long()}
    if family == "qwen3_5":
        patch = 3 * vision.temporal_patch_size * vision.patch_size**2
        inputs |= {"pixel_values": torch.randn(64, patch), "image_grid_thw": torch.tensor([[1, 4, 4]] * 4)}
        inputs["mm_token_type_ids"] = (tokens == 7).long()
    else:
        model.config.mm_tokens_per_image, vision.image_size, vision.patch_size = 4, 16, 4
        model = type(model)(model.config).eval()
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
        inputs |= {"pixel_values": torch.randn(4, 3, 16, 16), "token_type_ids": (tokens == 7).long()}
    options = (
        {name: value.to(device) for name, value in inputs.items()}
        | {"max_new_tokens": 4}
        | EVERYTHING
        | GREEDY
    )
    ours, stock = (
        torch.stack(run(**options).logits) for run in (Generator(model.to(device)), model.generate)
    )
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-5)
    assert relative_error(ours[-1, 0], ours[-1, 2]) > 1e-3


def test_cross_attention_to_images_runs_in_transformers_loop():
    config = whole_model("mllama").config
    vision = config.vision_config
    vision.image_size, vision.num_global_layers, vision.intermediate_layers_indices = (
        vision.patch_size,
        1,
        [0],
    )
    vision.vision_output_dim, tiles = 2 * vision.hidden_size, vision.max_num_tiles
    model = MllamaForConditionalGeneration(config).eval()
    model.model.language_model.layers[3].cross_attn_attn_gate.data.fill_(1)
    text = prompts("cpu", 1) | {"max_new_tokens": 3} | EVERYTHING | GREEDY
    image = {
        "pixel_values": torch.randn(1, 1, tiles, 3, vision.image_size, vision.image_size),
        "aspect_ratio_ids": torch.ones(1, 1, dtype=torch.int64),
        "aspect_ratio_mask": torch.ones(1, 1, tiles, dtype=torch.int64),
        "cross_attention_mask": torch.ones(1, 7, 1, tiles, dtype=torch.int64),
    }
    with pytest.warns(UserWarning, match="because the model has its own"):
        ours = Generator(model)(**text, **image).logits
    torch.testing.assert_close(ours, model.generate(**text, **image).logits)
    assert relative_error(ours[-1], model.generate(**text).logits[-1]) > 1e-3


def test_a_vision_model_keeps_its_step_for_the_next_call(monkeypatch):
    generate = partial(Generator(whole_model("qwen3_vl")), **prompts("cpu"), max_new_tokens=3)
    expected = generate()
    monkeypatch.delattr(runner.Runner, "prepare")
    assert torch.equal(generate(), expected)


@pytest.mark.parametrize("kind", ["DeltaNet", "sinks", "chunked", "differential"])
def test_attention_layers_take_the_quantized_cache(kind, device):
    windows = {"sinks": {"sliding_window": 40}, "chunked": {"attention_chunk_size": 42}}
    model, given = KINDS[kind](head_dim=64, **windows.get(kind, {})).to(device), random_prompts(61, 130)
    outputs = Generator(model, "int4").generate_batch(given, max_new_tokens=[2, 6], **GREEDY)
    for output in outputs.values():
        prompt, new = torch.tensor([output.prompt_ids], device=device), output.generated_tokens
        options = {"max_new_tokens": len(new), CACHE_KEY: RoundingCache(model, "int4")} | EVERYTHING | GREEDY
        rounded = (
            torch.cat(model.generate(prompt, **options).logits).log_softmax(-1)[range(len(new)), new].cpu()
        )
        whole = uncached(model, output.prompt_ids + new, len(new)).log_softmax(-1)[range(len(new)), new].cpu()
        assert (torch.tensor(output.logprobs) - rounded).norm() < 0.3 * (whole - rounded).norm()


@pytest.mark.parametrize("beams", [1, 2])
def test_generate_gives_a_hybrid_the_quantized_cache_in_either_loop(beams):
    warnings.filterwarnings("ignore", "narrowcast.*beam search")
    model = KINDS["DeltaNet"](head_dim=64)
    report = narrowcast.inject(model, {"narrowcast": {"kv_cache": "int4"}})
    assert len(report.kv_cache) == 1 and "1 layer with full attention: int4" in report.kv_cache[0]
    assert_as_rounded(Generator(model, "int4"), model, prompts("cpu", 1, 61), num_beams=beams)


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


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_reads_nothing_on_the_host_and_can_be_replayed(kind, replaying_pages):
    model = KINDS[kind]()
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


def test_quantized_experts_decode_close_to_their_forward_pass(device):
    model = tiny_model(num_experts_per_tok=4).to(device)  # every expert, or rounding could reroute
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8"}})
    for output in Generator(model).generate_batch(random_prompts(5, 9), max_new_tokens=4, **GREEDY).values():
        new = output.generated_tokens
        expected = uncached(model, output.prompt_ids + new, 4).float().log_softmax(-1)[range(4), new]
        assert relative_error(torch.tensor(output.logprobs), expected.cpu()) < 0.05


def test_an_interrupt_leaves_the_engine_usable(device, monkeypatch):
    model = KINDS["convolution"]().to(device)
    generate = partial(Generator(model).generate_batch, random_prompts(4, 6), max_new_tokens=5, **GREEDY)
    expected = generate()

    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner.Runner, "decode", interrupt)
        generate()
    assert [o.logprobs for o in generate().values()] == [o.logprobs for o in expected.values()]


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: dense_model("bloom"), "continuous batching"),
        (lambda: dense_model("xglm", ffn_dim=64), "continuous batching"),
        (lambda: dense_model("recurrent_gemma", num_hidden_layers=3), "continuous batching"),
        (lambda: KINDS["dynamic RoPE"](max_position_embeddings=16), "dynamic RoPE"),
    ],
)
def test_any_other_model_takes_its_requests_one_by_one(build, reason):
    model, given = build(), random_prompts(3, 20)
    with pytest.warns(UserWarning, match=reason):
        outputs = Generator(model).generate_batch(given, max_new_tokens=[3, 1], **GREEDY)
    assert_as_alone(model, outputs)


@pytest.mark.parametrize(
    "change", [lambda t: t.cumsum(2), lambda t: t.flip(2), lambda t: t - t.mean(2, True)]
)
def test_attention_that_mixes_cached_tokens_is_refused_even_while_they_are_zeros(change, monkeypatch):
    model = dense_model()
    attention = type(model.model.layers[0].self_attn)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.data.zero_()

    def forward(self, *args, forward=attention.forward, **kwargs):
        def update(*given):
            keys, values = kwargs[CACHE_KEY].update(*given)
            return keys, change(values)

        return forward(self, *args, **kwargs | {CACHE_KEY: SimpleNamespace(update=update)})

    monkeypatch.setattr(attention, "forward", forward)
    with pytest.raises(UserWarning, match="LlamaAttention computes with what it has cached"):
        Generator(model).generate_batch([[5, 6]], max_new_tokens=2)


def test_generate_keeps_repeated_heads_off_the_pool_whose_cache_it_could_not_return():
    model = KINDS["differential"](rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    options = prompts("cpu") | {"max_new_tokens": 3} | GREEDY
    with pytest.warns(UserWarning, match="repeats the heads"):
        assert torch.equal(Generator(model)(**options), model.generate(**options))


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (["text"], {}, "prompt 0 is no list of token ids"),
        ([5, 6], {}, "prompt 0 is no list of token ids"),
        ([[5], []], {}, "prompt 1 is empty"),
        ([[128]], {}, "outside 0 to 127"),
        ([[5]], {"max_new_tokens": [1, 2]}, "has 2 numbers, but there are 1 prompts"),
        ([[5]], {"max_new_tokens": 0}, "raise max_new_tokens"),
        ([[5]], {"max_batch_size": 0}, "at least 1"),
        ([[5]], {"num_beams": 2}, "does not take beam search"),
        ([[5]], {"stop_strings": ["."]}, "does not take stop_strings"),
        ([[5]], {"max_tokens": 3}, "no argument 'max_tokens'"),
        (
            [[5], [5] * 60],
            {"max_new_tokens": 6, "max_cache_tokens": 64},
            "req_1 has 60 tokens and asks for 6 more",
        ),
        ([[5]], {"max_new_tokens": 10**12}, "the whole KV cache holds only"),
    ],
)
def test_a_bad_call_is_refused_before_any_request_runs(given, options, message, monkeypatch):
    monkeypatch.delattr(runner.Runner, "prefill")
    with pytest.raises((TypeError, ValueError), match=message):
        Generator(dense_model()).generate_batch(given, **options)


def test_no_request_outgrows_learned_positions():
    generate = Generator(dense_model("gpt2", max_position_embeddings=12, bos_token_id=None)).generate_batch
    assert len(generate([[5] * 8], max_new_tokens=5, **GREEDY)["req_0"].generated_tokens) == 5
    with pytest.raises(ValueError, match="has positions for 12"):
        generate([[5] * 8], max_new_tokens=6)
    assert generate([]) == {}
