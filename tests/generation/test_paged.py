"""Which layers and models run over the pool of pages, and that they give what they give without it."""

import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
from transformers import MllamaForConditionalGeneration

import narrowcast
from benchmarks.tiny_models import tiny_model as whole_model
from decoding import RoundingCache, dense_model, our_random_stream, prompts
from layer_kinds import EVERYTHING, GREEDY, KINDS, assert_as_alone, random_prompts, uncached
from narrowcast.generation import Generator
from narrowcast.generation.paged import runner
from narrowcast.integrations.transformers.generation import CACHE_KEY
from support import assert_unchanged, relative_error, snapshot, tiny_model
from tests.generation.test_quantized_generation import assert_as_rounded

pytestmark = pytest.mark.filterwarnings("error:narrowcast", "ignore:`past_key_values` is deprecated")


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


def test_rows_that_have_ended_leave_the_step_and_the_rest_sample_as_stock(device, monkeypatch):
    model, sizes, decode = KINDS["convolution"]().to(device), [], runner.Runner.decode
    monkeypatch.setattr(runner.Runner, "decode", lambda *args: sizes.append(len(args[1])) or decode(*args))
    options = {"do_sample": True, "num_return_sequences": 2, "eos_token_id": list(range(2, 30))}
    results = []
    for generate in (Generator(model), model.generate):
        torch.manual_seed(1)
        with our_random_stream():
            results.append(generate(**prompts(device), max_new_tokens=30, disable_compile=True, **options))
    assert torch.equal(*results) and sizes[0] == 6 > 2 >= sizes[-1]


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


def test_quantized_experts_decode_close_to_their_forward_pass(device):
    model = tiny_model(num_experts_per_tok=4).to(device)  # every expert, or rounding could reroute
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8"}})
    for output in Generator(model).generate_batch(random_prompts(5, 9), max_new_tokens=4, **GREEDY).values():
        new = output.generated_tokens
        expected = uncached(model, output.prompt_ids + new, 4).float().log_softmax(-1)[range(4), new]
        assert relative_error(torch.tensor(output.logprobs), expected.cpu()) < 0.05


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


def test_a_state_that_a_module_keeps_for_itself_is_found():
    class Remembering(torch.nn.Module):
        def forward(self, x):
            self.last = x[:, -1]
            return x

    model = dense_model()
    model.model.norm = Remembering().eval()
    with pytest.warns(UserWarning, match="Remembering keeps its last outside the cache"):
        Generator(model).generate_batch(random_prompts(3), max_new_tokens=2)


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


def test_repeated_heads_leave_the_pool_only_to_return_a_cache():
    model, options = KINDS["differential"](), prompts("cpu") | {"max_new_tokens": 3} | GREEDY
    expected = model.generate(**options)
    assert torch.equal(Generator(model)(**options), expected)
    with pytest.warns(UserWarning, match="repeats the heads"):
        assert torch.equal(Generator(model)(**options, **EVERYTHING).sequences, expected)
