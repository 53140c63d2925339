"""Fused decoder layers: which are recognised, and that they compute what the model's own do."""

import copy
from functools import partial
from itertools import pairwise
from unittest.mock import Mock

import peft
import pytest
import torch
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2Config, DeepseekV2TopkRouter
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

import narrowcast
from decoding import dense_model
from layer_kinds import DELTANET, KINDS, random_prompts, uncached
from narrowcast.generation import Generator
from narrowcast.generation.fused import fusion
from narrowcast.generation.paged.runner import Runner
from narrowcast.integrations.transformers.generation import CACHE_KEY
from narrowcast.ops import decode, runtime

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 16}
QWEN = partial(dense_model, "qwen3_moe", **EXPERTS, num_experts=8, norm_topk_prob=True)
SLIDING = {"head_dim": 16, "sliding_window": 4}
HYBRID = DELTANET | EXPERTS | {"head_dim": 32, "linear_value_head_dim": 16}
HYBRID |= {"num_experts": 8, "shared_expert_intermediate_size": 64}
FUSED = {
    "llama": partial(dense_model, attention_bias=True, mlp_bias=True),
    "qwen3_moe": QWEN,
    "qwen3_5_moe": partial(dense_model, "qwen3_5_moe_text", **HYBRID),
    "qwen3_next": partial(dense_model, "qwen3_next", **HYBRID),
    "qwen2_moe": partial(
        dense_model, "qwen2_moe", **EXPERTS, num_experts=8, shared_expert_intermediate_size=64
    ),
    "gpt_oss": partial(dense_model, "gpt_oss", **SLIDING, num_local_experts=8, num_experts_per_tok=2),
    "granitemoe": partial(dense_model, "granitemoe", residual_multiplier=0.22, attention_multiplier=0.1),
    "glm4_moe": partial(
        dense_model,
        "glm4_moe",
        **EXPERTS,
        n_routed_experts=8,
        n_group=4,
        topk_group=2,
        routed_scaling_factor=2.5,
    ),
    "olmoe": partial(dense_model, "olmoe", num_experts=8, num_experts_per_tok=2),
    "gemma3": partial(dense_model, "gemma3_text", **SLIDING),
    "glm4": partial(dense_model, "glm4", head_dim=16),
    "hy_v3": partial(dense_model, "hy_v3", **EXPERTS, num_experts=8),
    "olmo2": partial(dense_model, "olmo2"),
    "phi3": partial(dense_model, "phi3", partial_rotary_factor=0.5),
    "ernie4_5": partial(dense_model, "ernie4_5", head_dim=16),
    "smollm3": partial(dense_model, "smollm3", no_rope_layers=[1, 0]),
}
FP8 = {"weights": "fp8"}
why_unsupported = fusion.unsupported_reason  # which the tests otherwise replace


@pytest.fixture(autouse=True)
def fusing_everywhere(monkeypatch):
    monkeypatch.setattr(fusion, "unsupported_reason", lambda device, dtype: None)


def prepared(make, device, block=FP8):
    """Norms and biases start as ones and zeros, which would hide one that was left out."""
    model = make().requires_grad_(False)
    for tensor in (*model.parameters(), *(b for name, b in model.named_buffers() if "bias" in name)):
        tensor += 0.2 * torch.randn_like(tensor) * (tensor.ndim == 1)
    model.to(device, torch.float32 if device == "cpu" else torch.float16)
    narrowcast.inject(model, {"narrowcast": block | {"activations": "unquantized"}})
    return model


def assert_as_uncached(model, lengths=(2, 19, 5), generator=None, **options):
    """The prefill takes the path for many tokens, and the steps that for few. Returns the report."""
    generator = generator or Generator(model)
    outputs = generator.generate_batch(
        random_prompts(*lengths), max_new_tokens=4, eos_token_id=-1, disable_compile=True, **options
    )
    errors = []
    for output in outputs.values():
        new = output.generated_tokens
        expected = uncached(model, output.prompt_ids + new, len(new)).float().log_softmax(-1).cpu()
        errors += (torch.tensor(output.logprobs) - expected[range(len(new)), new]).abs().tolist()
    # In 16 bits, a near tie can send a token to another expert.
    assert max(errors) < 2e-4 if model.dtype == torch.float32 else sorted(errors)[-3] < 0.02, errors
    return generator.report


@pytest.mark.parametrize("family", FUSED)
def test_a_familys_layers_are_fused_and_give_its_own_logits(family, device):
    assert assert_as_uncached(prepared(FUSED[family], device)) == "model.layers.{0, 1}: fused"


@pytest.mark.parametrize(("family", "top_k"), [("qwen3_moe", 2), ("qwen3_5_moe", 8)])
def test_more_requests_than_the_decode_gemm_takes_run_through_the_modules(family, top_k, device):
    """The hybrid takes every expert, since its state would carry a near tie into all later tokens."""
    model = prepared(partial(FUSED[family], num_experts_per_tok=top_k), device)
    assert assert_as_uncached(model, [2] * 17).endswith(": fused")


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "gpt_oss", "granitemoe"])
def test_a_batch_takes_its_norm_and_its_residual_through_the_sorted_experts(family, device, monkeypatch):
    if device == "cuda" and not runtime.is_hopper(torch.device(device)):
        pytest.skip("its GEMM needs Hopper")
    monkeypatch.setattr(decode, "takes_experts", lambda *_: True)
    monkeypatch.setattr(decode, "batch_experts", spy := Mock(wraps=decode.batch_experts))
    assert assert_as_uncached(prepared(FUSED[family], device), [2] * 5).endswith(": fused")
    assert 5 in {len(call.args[0]) for call in spy.call_args_list}


def test_a_fused_deltanet_resumes_a_prompt_and_forgets_the_last_request_of_its_row(device):
    model = prepared(FUSED["qwen3_5_moe"], device)
    report = assert_as_uncached(model, (9, 1, 15, 2, 3), prefill_chunk_size=7, max_batch_size=2)
    assert report.endswith(": fused")


def test_layers_of_several_formats_share_an_input(device):
    rules = {"re:.*k_proj": None, "re:.*v_proj": {"weights": "fp6"}, "re:.*up_proj": {"weights": "fp4"}}
    assert assert_as_uncached(prepared(dense_model, device, FP8 | {"rules": rules})).endswith(": fused")


def test_a_module_that_the_decode_gemm_cannot_read_is_called_and_named(device):
    block = FP8 | {"rules": {"re:.*o_proj": {"weights": "int4", "group_size": 16}}}
    report = assert_as_uncached(prepared(QWEN, device, block))
    assert "fused; it calls o_proj, since the decode GEMM needs a group_size that is a power" in report


def test_adapters_are_fused_and_followed_as_they_train(device):
    lora = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    base = prepared(QWEN, device)
    model = narrowcast.get_peft_model(base, lora).eval()
    before, generator = uncached(model, [5, 6, 7], 2), Generator(model)
    assert_as_uncached(model, generator=generator)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    assert (uncached(model, [5, 6, 7], 2) - before).abs().max() > 0.1
    assert assert_as_uncached(model, generator=generator).endswith(": fused")


def test_a_layer_whose_weight_moves_into_a_flat_buffer_is_recognised_again(device):
    model = prepared(dense_model, device)
    generator, weight = Generator(model), model.model.layers[1].input_layernorm.weight
    assert assert_as_uncached(model, generator=generator).endswith(": fused")
    weight.data = torch.cat([weight[:1], weight])[1:]  # as ZeRO's optimizers move it
    assert "is no aligned vector" in assert_as_uncached(model, generator=generator)


class ClampingMLP(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-100, 100))


def test_a_layer_that_differs_only_for_rare_values_keeps_its_own_code(device):
    model = prepared(dense_model, device)
    model.model.layers[1].mlp.__class__ = ClampingMLP
    assert assert_as_uncached(model).splitlines() == [
        "model.layers.0: fused",
        "model.layers.1: not fused, because LlamaDecoderLayer computes the input of mlp.down_proj "
        "in a way of its own",
    ]


@pytest.mark.gpu
def test_layers_that_keep_their_own_code_are_logged_once(caplog):
    model = prepared(dense_model, "cuda")
    model.model.layers[1].mlp.__class__ = ClampingMLP
    generator = Generator(model)
    reports = {assert_as_uncached(model, generator=generator) for _ in range(2)}
    logged = [record.getMessage() for record in caplog.records if record.name == "narrowcast"]
    assert logged == [f"narrowcast: some layers decode more slowly\n{report}" for report in reports]


def test_any_gpu_fuses_a_model_in_16_bits():
    older = runtime.absent_gpu(hopper=False)
    assert why_unsupported(older, torch.bfloat16) is why_unsupported(older, torch.float16) is None
    assert "bf16 or fp16" in why_unsupported(older, torch.float32)
    assert "need a GPU" in why_unsupported(torch.device("cpu"), torch.bfloat16)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_fused_layers_are_not_compiled(family, device, traces):
    generator = Generator(prepared(FUSED[family], device))
    generator.generate_batch(random_prompts(3, 4), max_new_tokens=3, eos_token_id=-1)
    assert generator.report.endswith(": fused") and not traces


def kernels_of_a_step(model):
    """When each starts and ends, in order."""
    generator = Generator(model)
    generator.generate_batch(random_prompts(5), max_new_tokens=2, eos_token_id=-1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        generator._engine._kept[0]._steps[1]()
        torch.cuda.synchronize()
    kernels = [event.time_range for event in profile.events() if event.device_type.name == "CUDA"]
    return sorted((kernel.start, kernel.end) for kernel in kernels)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "launches"), [("llama", 5), ("qwen3_moe", 7), ("qwen3_5_moe", 12)])
def test_a_layer_is_a_few_launches_which_overlap_only_on_hopper(family, launches):
    """With --sm80-ptx, this shows that older cards get the same fusions."""
    short, long = (
        kernels_of_a_step(prepared(partial(FUSED[family], **layers(family, count)), "cuda"))
        for count in (2, 12)
    )
    is_hopper = runtime.is_hopper(torch.device("cuda"))
    assert 0 < len(long) - len(short) <= 10 * (launches + (not is_hopper))  # attention's merge
    overlapping = sum(start < end for (_, end), (start, _) in pairwise(long)) / len(long)
    assert overlapping > 0.5 if is_hopper else overlapping < 0.1


def layers(family, count):
    """Those after the second are DeltaNets, in a hybrid."""
    kinds = ["full_attention", *["linear_attention"] * (count - 1)]
    return {"num_hidden_layers": count} | ({"layer_types": kinds} if family == "qwen3_5_moe" else {})


class ShiftingNorm(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) + 0.5


def test_a_last_norm_of_another_kind_keeps_its_own_code(device):
    model = prepared(dense_model, device)
    model.model.norm.__class__ = ShiftingNorm
    assert assert_as_uncached(model).endswith(": fused")


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("make", "is_fused"),
    [
        (dense_model, True),
        (partial(dense_model, rope_parameters=YARN, max_position_embeddings=64), True),
        (FUSED["gpt_oss"], True),  # whose tables have each frequency once
        # It has three positions for a token, and takes every expert, or its state would carry a near tie on.
        (partial(FUSED["qwen3_5_moe"], num_experts_per_tok=8), True),
        (partial(dense_model, "cohere"), False),  # which repeats each frequency in its place
    ],
    ids=["plain", "scaled", "half", "multimodal", "interleaved"],
)
def test_ropes_tables_are_fused_if_they_are_the_usual_ones(make, is_fused, device):
    generator = Generator(model := prepared(make, device))
    assert_as_uncached(model, generator=generator)
    rotary = model.model.rotary_emb
    rotary.inv_freq.mul_(0.5)
    assert_as_uncached(model, generator=generator)
    assert bool(generator._engine._kept[0]._decode_copy.model.rotary_emb.forward._copies) == is_fused


class SteeredMLP(LlamaMLP):
    def forward(self, x):
        return super().forward(x) + self.direction


def test_a_tensor_that_does_nothing_at_first_is_not_left_out(device):
    model = prepared(dense_model, device)
    generator, mlp = Generator(model), model.model.layers[1].mlp
    mlp.__class__, mlp.direction = SteeredMLP, torch.zeros(64, dtype=model.dtype, device=device)
    assert_as_uncached(model, generator=generator)
    mlp.direction.normal_()
    assert_as_uncached(model, generator=generator)


def test_groups_that_are_ranked_by_their_best_expert_keep_their_own_router():
    model = prepared(QWEN, "cpu")
    routing = {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 3, "num_experts_per_tok": 2}
    for layer in model.model.layers:
        router = DeepseekV2TopkRouter(DeepseekV2Config(hidden_size=64, n_routed_experts=8, **routing))
        router.weight, layer.mlp.gate = layer.mlp.gate.weight, router.eval()
    assert assert_as_uncached(model).endswith("does not rank its groups by corrected scores")


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (KINDS["latent"], "has no q_proj"),
        (partial(dense_model, "ministral3", head_dim=16), "computes its queries in a way of its own"),
        (
            partial(dense_model, "stablelm", partial_rotary_factor=0.5),
            "computes the input of self_attn.q_proj in a way of its own",
        ),
    ],
)
def test_other_layers_keep_their_own_code_and_say_why(make, reason):
    assert assert_as_uncached(make()).endswith(reason)


@pytest.mark.gpu
def test_tf32_does_not_mislead_the_probe(request):
    request.addfinalizer(partial(torch.set_float32_matmul_precision, "highest"))
    torch.set_float32_matmul_precision("high")
    assert assert_as_uncached(prepared(QWEN, "cuda")).endswith(": fused")


def test_the_probe_leaves_the_model_and_the_random_stream_alone():
    model = prepared(QWEN, "cpu")
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    Generator(model).generate_batch([[3, 4]], max_new_tokens=2)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_in_16_bits_are_called(family, device):
    model = prepared(FUSED[family], device, FP8 | {"rules": {"re:.*experts.*": None}})
    assert "fused; it calls experts" in assert_as_uncached(model)


def test_a_quantized_cache_is_read_as_without_fusion(device, monkeypatch):
    model, prompts = prepared(partial(dense_model, head_dim=64), device), random_prompts(40, 3)
    options = {"max_new_tokens": 2, "eos_token_id": -1, "disable_compile": True}
    fused = Generator(model, "int4").generate_batch(prompts, **options)
    monkeypatch.setattr(fusion, "unsupported_reason", lambda device, dtype: "this is the oracle")
    plain = Generator(model, "int4").generate_batch(prompts, **options)
    given, expected = (torch.tensor([o.logprobs for o in outputs.values()]) for outputs in (fused, plain))
    torch.testing.assert_close(given, expected, rtol=0, atol=2e-4 if device == "cpu" else 0.05)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_5_moe"])
def test_short_prefills_give_the_same_logits_from_graphs_whatever_came_before(family, device):
    model, prompts = prepared(FUSED[family], device), random_prompts(9, 11, 30)
    generator = Generator(model)

    def logprobs(*indices):
        outputs = generator.generate_batch([prompts[i] for i in indices], max_new_tokens=2, eos_token_id=-1)
        return [output.logprobs for output in outputs.values()]

    first, alone = logprobs(0, 1), logprobs(2)
    assert (logprobs(0, 1), logprobs(2)) == (first, alone)
    (prefill,) = generator._engine._kept[0]._short_prefills.values()
    assert (prefill._replay is not None) == (device == "cuda")


def test_a_single_token_takes_the_graphs_of_earlier_calls_but_makes_none(device):
    generator, prompt = Generator(prepared(QWEN, device)), torch.tensor(random_prompts(9), device=device)
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}

    def draw():
        torch.manual_seed(0)
        return generator(prompt, max_new_tokens=1, do_sample=True, temperature=100.0).tolist()

    cold, drawn = generator(prompt, **options), draw()
    assert generator._engine is None
    generator(prompt[:, :5], max_new_tokens=2, min_new_tokens=2)
    generator._engine._kept[0]._short_prefills.clear()
    warm = generator(prompt, **options)
    assert generator._engine._kept[0]._short_prefills
    torch.testing.assert_close(warm.logits, cold.logits, rtol=0, atol=2e-4 if device == "cpu" else 0.05)
    assert draw() == drawn
    assert warm[CACHE_KEY].get_seq_length() == cold[CACHE_KEY].get_seq_length() == 9


def test_no_prefill_is_captured_where_the_decode_step_could_not_be(device, monkeypatch):
    prepare = Runner.prepare

    def without_graphs(runner, compiled, graphs):
        if graphs:
            raise RuntimeError("called a synchronizing CUDA operation")
        prepare(runner, compiled, graphs)

    monkeypatch.setattr(Runner, "prepare", without_graphs)
    generator = Generator(model := prepared(dense_model, device))
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        assert assert_as_uncached(model, generator=generator).endswith(": fused")
    assert not generator._engine._kept[0]._short_prefills


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 32])
def test_ten_thousand_replays_of_a_step_give_the_same_bits(rows, monkeypatch):
    """Kernels overlap, so a missing wait would show as a rare difference."""
    sizes = {"hidden_size": 2048, "num_attention_heads": 16, "head_dim": 128, "moe_intermediate_size": 768}
    with torch.device("cuda"):
        model = prepared(
            partial(QWEN, **sizes, num_experts=16, num_experts_per_tok=8, initializer_range=0.02), "cuda"
        )
    decode, differences = Runner.decode, []

    def repeating(runner, *arguments):
        def replay():
            runner.sampler.tokens.copy_(tokens)  # which the step overwrites
            return decode(runner, *arguments)

        tokens = runner.sampler.tokens.clone()
        first = replay().clone()
        differences.append(sum((replay() != first).sum() for _ in range(10_000)).item())
        return first

    monkeypatch.setattr(Runner, "decode", repeating)
    Generator(model).generate_batch(random_prompts(*[200] * rows), max_new_tokens=2, eos_token_id=-1)
    assert differences == [0]
