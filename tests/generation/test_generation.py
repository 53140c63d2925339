"""The expected values are those of transformers' own generate, on the same model in fp32."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, decoders, models
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from transformers import DynamicCache, PreTrainedTokenizerFast

import narrowcast
from decoding import dense_model, our_random_stream, prompts
from narrowcast import ops
from narrowcast.engine import Evaluator
from narrowcast.generation import Generator, compiler
from narrowcast.generation.fused import fusion
from narrowcast.integrations.transformers import stock_generate
from narrowcast.integrations.transformers.generation import CACHE_KEY
from support import FAMILIES, assert_unchanged, relative_error, snapshot, tiny_model

pytestmark = pytest.mark.filterwarnings("error:narrowcast")

FP8 = {"narrowcast": {"weights": "fp8"}}
EVERYTHING = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}
# Windows and chunks end within the prompt, and again among the new tokens.
SETTINGS = {
    "mixtral": {"sliding_window": 5},
    "gpt_oss": {"sliding_window": 4},
    "llama4_text": {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "floor_scale": 3},
}


def model_of(family, device, **settings):
    if family not in FAMILIES:
        return dense_model(family, **settings).to(device)
    return tiny_model(family, torch.float32, **SETTINGS.get(family, {}) | settings).to(device)


def assert_as_stock(generate, model, inputs, **options):
    options = {"max_new_tokens": 6, "disable_compile": True} | EVERYTHING | inputs | options
    results = []
    for run in (generate, stock_generate()(model.generate)):
        torch.manual_seed(1)
        with our_random_stream():
            output = run(**options)
        seen = F.pad(inputs["attention_mask"], (0, output[CACHE_KEY].get_seq_length()), value=1)
        seen = seen.repeat_interleave(len(output.sequences) // len(seen), 0)[:, None, :, None]
        seen = seen[:, :, : output.sequences.shape[1] - 1]  # what the cache holds for padding is never read
        sides = [side for layer in output[CACHE_KEY].layers for side in (layer.keys, layer.values)]
        cache = [side * seen[:, :, -side.shape[2] :] for side in sides]
        random_state = torch.rand(4, device=model.device)
        results.append((output.sequences, output.logits, output.scores, cache, random_state))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    return results[0][0]


@pytest.mark.parametrize("family", [*FAMILIES, "llama"])
def test_every_family_decodes_a_padded_batch_as_stock(family, device):
    model = model_of(family, device)
    before, config = snapshot(model), copy.deepcopy(vars(model.config))
    assert_as_stock(Generator(model), model, prompts(device), max_new_tokens=14, min_new_tokens=14)
    assert_unchanged(model, before)
    assert vars(model.config) == config


@pytest.mark.filterwarnings("ignore:narrowcast.*loops on the host")  # on older cards
@pytest.mark.parametrize("family", [*FAMILIES, "llama"])
def test_quantized_layers_trace_whole_and_decode_close_to_the_forward_pass(family, device, traces):
    every_expert = {"num_experts_per_tok": 4} if family in FAMILIES else {}  # or rounding could reroute
    model = model_of(family, device, **every_expert).bfloat16()
    narrowcast.inject(model, FP8)
    output = Generator(model)(**prompts(device, batch=1), max_new_tokens=5, min_new_tokens=5, **EVERYTHING)
    with torch.no_grad():
        expected = model(output.sequences[:, :-1]).logits[:, -5:]
    assert relative_error(torch.stack(output.logits, dim=1), expected) < 0.05
    assert len(traces) <= (2 if family in ("gpt_oss", "llama4_text", "deepseek_v3") else 1)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 0.7, "num_return_sequences": 2},
        {"do_sample": True, "eos_token_id": list(range(2, 60)), "max_new_tokens": 40},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"prefill_chunk_size": 3},
        {"max_new_tokens": 1},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_give_the_stock_tokens_scores_cache_and_random_state(options, device):
    model = model_of("llama", device)
    assert_as_stock(Generator(model), model, prompts(device), **options)


@pytest.mark.parametrize("family", ["llama", "gpt2", "llama4_text"])
@pytest.mark.parametrize("case", ["holes", "right padding", "positions"])
def test_any_mask_and_positions_decode_as_stock(family, case, device):
    windows = {"attention_chunk_size": 64} if family == "llama4_text" else {}
    model, inputs = model_of(family, device, bos_token_id=None, **windows), prompts(device)
    if case == "holes":
        inputs["attention_mask"][:2, 3:5] = 0
    elif case == "right padding":
        inputs = {name: tensor.flip(1) for name, tensor in inputs.items()}
    else:
        inputs["position_ids"] = torch.arange(21, device=device).view(3, 7) * 2
    assert_as_stock(Generator(model), model, inputs)


def test_holes_within_a_window_go_to_stock(device):
    model, inputs = model_of("mixtral", device), prompts(device)
    inputs["attention_mask"][:2, 3:5] = 0
    with pytest.warns(UserWarning, match="a window would count the padding"):
        assert_as_stock(Generator(model), model, inputs)


def test_the_streamer_and_the_criteria_see_nothing_of_the_step_after_the_last(device):
    class Recorder(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

        def __call__(self, sequences, scores):
            self.append(f"asked at {sequences.shape[1]}")
            return torch.full((len(sequences),), sequences.shape[1] == 11, device=device)

    model, ours, stock = model_of("llama", device), Recorder(), Recorder()
    for generate, recorder in ((Generator(model), ours), (model.generate, stock)):
        options = {"streamer": recorder, "stopping_criteria": [recorder], "disable_compile": True}
        recorder.append(generate(prompts(device)["input_ids"], max_new_tokens=9, **options).tolist())
    assert ours == stock
    assert ours[-4] == "asked at 11"


def test_a_stop_string_ends_the_text(device):
    words = Tokenizer(models.BPE({chr(i): i for i in range(128)}, []))
    words.decoder = decoders.Fuse()
    model, inputs = model_of("llama", device), prompts(device, batch=1)
    third = model.generate(**inputs, max_new_tokens=3)[0, -1].item()
    options = {"tokenizer": PreTrainedTokenizerFast(tokenizer_object=words), "stop_strings": chr(third)}
    assert assert_as_stock(Generator(model), model, inputs, **options).shape[1] <= 10


def test_a_step_is_reused_until_the_job_outgrows_it_or_the_model_changes(device, preparations):
    model = model_of("llama", device)
    check = partial(assert_as_stock, generate := Generator(model), model)
    check(prompts(device, length=20))
    model.lm_head.weight.data.mul_(2)
    check(prompts(device, length=5))
    assert preparations == [3]
    check(prompts(device, batch=2, length=300))
    generate.generate_batch([[5, 6]], max_new_tokens=2, disable_compile=True)
    assert preparations == [3]
    check(prompts(device, batch=2, length=520))
    check(prompts(device))
    assert preparations == [3, 3]
    model.lm_head.weight.data = -model.lm_head.weight.data
    check(prompts(device, batch=2))
    model.model.layers[1].mlp.act_fn = torch.nn.Tanh().eval()
    check(prompts(device, batch=2))
    with torch.inference_mode():
        check(prompts(device, batch=2))
    check(prompts(device, batch=2))
    assert preparations == [3, 3, 2, 2, 2, 2]


def test_a_kept_step_follows_whatever_changes_in_the_model(device, request, monkeypatch):
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.function, self.factor = F.silu, torch.ones(64, device=device)
            self.offset = torch.tensor(0.0)  # on the host, even beside a GPU

        def forward(self, x):
            return self.function(x) * self.factor + self.offset

    if device == "cpu":
        request.getfixturevalue("replaying")
    model = model_of("llama", device)
    mlp = model.model.layers[1].mlp
    mlp.act_fn = scaled = Scaled().eval()
    generate = Generator(model)
    for change in (
        lambda: None,
        lambda: setattr(scaled, "function", torch.tanh),
        lambda: setattr(scaled, "factor", -scaled.factor),
        lambda: scaled.offset.fill_(0.5),
        lambda: setattr(mlp.up_proj.weight, "data", mlp.up_proj.weight.data.T),
        lambda: monkeypatch.setattr(Scaled, "forward", lambda self, x: x),
    ):
        change()
        for _ in range(2):  # the second call remembers what it finds, since there is a kept step
            assert_as_stock(generate, model, prompts(device, 1), max_new_tokens=3)


@pytest.mark.parametrize("register", [register_module_forward_hook, register_module_forward_pre_hook])
def test_a_global_hook_is_called_for_every_token(register, device):
    model, seen = model_of("llama", device), []
    generate = partial(Generator(model), **prompts(device), max_new_tokens=4, disable_compile=True)
    generate()
    with register(lambda module, *_: seen.append(module)), pytest.warns(UserWarning, match="global forward"):
        generate(min_new_tokens=4)
    assert seen.count(model.lm_head) == 4


def test_a_limit_may_be_larger_than_memory(device):
    model = model_of("llama", device)
    options = {"max_new_tokens": 10**9, "eos_token_id": list(range(128))}
    assert_as_stock(Generator(model), model, prompts(device), **options)


def test_switching_an_adapter_off_takes_effect(device):
    import peft

    lora = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(model_of("llama", device), lora).eval()
    check = partial(assert_as_stock, Generator(model), model, prompts(device))
    adapted = check()
    with model.disable_adapter():
        assert not torch.equal(check(), adapted)


@pytest.mark.parametrize(("family", "kinds"), [("qwen3_moe", 1), ("gpt_oss", 1), ("deepseek_v3", 2)])
def test_each_kind_of_layer_compiles_once_for_all_lengths(family, kinds, device, traces):
    model = model_of(family, device, num_hidden_layers=4)
    generate = Generator(model)
    for length in (7, 30):
        assert_as_stock(generate, model, prompts(device, 1, length), max_new_tokens=10, disable_compile=False)
    assert len(traces) == kinds


def test_new_batch_sizes_stop_compiling(device, traces, monkeypatch):
    monkeypatch.setattr(fusion, "unsupported_reason", lambda device, dtype: "fused layers never compile")
    model = model_of("qwen3_moe", device, moe_intermediate_size=64).bfloat16()
    narrowcast.inject(model, FP8)
    generate = Generator(model)
    for batch in (1, 2, 3, 5):
        generate(**prompts(device, batch), max_new_tokens=3)
    assert len(traces) == 2


def test_inductors_layers_decode_as_stock(device, compiling):
    model = model_of("qwen3_moe", device)
    assert_as_stock(Generator(model), model, prompts(device, 1), max_new_tokens=10, disable_compile=False)


def test_a_failed_compilation_warns_once_and_keeps_the_step(device, compiling, monkeypatch, preparations):
    monkeypatch.setattr(compiler, "_lower", lambda graph, inputs: 1 / 0)
    model = model_of("llama", device)
    generate = Generator(model)
    with pytest.warns(UserWarning, match="without torch.compile.*division by zero"):
        assert_as_stock(generate, model, prompts(device), disable_compile=False)
    assert_as_stock(generate, model, prompts(device), disable_compile=False)
    assert len(preparations) == 2


def test_a_model_runs_while_another_thread_compiles(device, compiling, monkeypatch):
    other, tokens, given = tiny_model().to(device), prompts(device)["input_ids"], []
    narrowcast.inject(other, FP8)

    def lower(graph, inputs):
        with ThreadPoolExecutor() as pool:
            given.append(pool.submit(other, tokens).result().logits)
        return graph

    monkeypatch.setattr(compiler, "_lower", lower)
    Generator(model_of("llama", device))(tokens, max_new_tokens=2)
    torch.testing.assert_close(given, [other(tokens).logits] * 2)  # for one row, and for the other counts


@pytest.mark.parametrize("engines", [1, 2])
def test_two_threads_both_evaluate_a_model_that_is_being_trained(engines):
    modes, second = [], []

    class Engine:
        module = torch.nn.Dropout()

        def __call__(self, is_first):
            if is_first:
                second.append(pool.submit(evaluators[-1], False))
                wait(second, timeout=0.1)
            else:
                wait([first], timeout=5)
            modes.append(self.module.training)

    evaluators = [Evaluator(Engine()) for _ in range(engines)]
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(evaluators[0], True)
        first.result()
    assert modes == [False, False] and Engine.module.training


def with_a_hook():
    model = dense_model()
    model.model.norm.register_forward_hook(lambda module, inputs, output: -output)
    return model


@pytest.mark.parametrize(
    ("build", "options", "reason"),
    [
        (dense_model, lambda: {"num_beams": 2}, "beam search"),
        (dense_model, lambda: {"prompt_lookup_num_tokens": 2}, "assisted generation"),
        (dense_model, lambda: {CACHE_KEY: DynamicCache()}, f"{CACHE_KEY} is set"),
        (dense_model, lambda: {"cache_implementation": "static"}, "cache_implementation is set"),
        (dense_model, lambda: {"output_hidden_states": True}, "output_hidden_states is set"),
        (dense_model, lambda: {"use_cache": False}, "use_cache is off"),
        (with_a_hook, dict, "model.norm has a hook"),
        (lambda: dense_model().train(), dict, "training mode"),
        (lambda: dense_model(max_position_embeddings=8, rope_parameters=DYNAMIC), dict, "rescales"),
        (lambda: dense_model("bloom"), dict, "mask and positions"),
    ],
)
def test_what_a_replay_cannot_do_goes_to_stock_with_one_warning(build, options, reason, device):
    model = build().to(device)
    generate, inputs = Generator(model), prompts(device, 1) | {"max_new_tokens": 4, "disable_compile": True}
    expected = model.generate(**inputs, **options())
    with pytest.warns(UserWarning, match=f"without CUDA graphs.*{reason}"):
        assert torch.equal(generate(**inputs, **options()), expected)
    assert torch.equal(generate(**inputs, **options()), expected)


@pytest.mark.gpu
def test_a_step_that_waits_for_the_host_goes_to_stock_and_sampling_still_works():
    class Syncing(torch.nn.Module):
        def forward(self, x):
            return x / x.abs().max().item()

    model = model_of("llama", "cuda")
    model.model.layers[1].mlp.act_fn = Syncing().eval()
    with pytest.warns(UserWarning, match="without CUDA graphs.*synchronizing"):
        assert_as_stock(Generator(model), model, prompts("cuda"), do_sample=True)


@pytest.mark.gpu
def test_a_graph_outlives_another_engines():
    model, inputs = model_of("llama", "cuda"), prompts("cuda")
    first, second = Generator(model), Generator(model)
    assert_as_stock(first, model, inputs)
    assert_as_stock(second, model, inputs)
    del first
    torch.cuda.empty_cache()
    assert_as_stock(second, model, inputs)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 1},
        {"do_sample": True, "top_k": 1, "use_cache": False},
        {"num_return_sequences": 2, "do_sample": True, "top_k": 1},
    ],
    ids=["replays", "samples", "samples in transformers' loop", "captures too"],
)
def test_an_engine_decodes_while_another_thread_captures(options, device):
    warnings.filterwarnings("ignore", "narrowcast.*use_cache is off")
    model, other, inputs, started = (
        model_of("llama", device),
        model_of("llama", device),
        prompts(device, 1),
        [],
    )
    narrowcast.inject(other, FP8)
    generate = partial(Generator(other), **inputs, max_new_tokens=4, disable_compile=True)

    def as_the_engine_does():
        tokens = generate(**options)
        ops.check_errors()
        return tokens

    class Pausing(torch.nn.Module):
        def forward(self, x):
            if not started and (torch.cuda.is_current_stream_capturing() if x.is_cuda else x.shape[1] == 1):
                started.append(pool.submit(as_the_engine_does))
                wait(started, timeout=0.5)  # it may have to wait for the capture's end
            return x

    model.model.layers[1].mlp.act_fn = Pausing().eval()
    with ThreadPoolExecutor(1) as pool:
        expected = pool.submit(generate).result()
        tokens = Generator(model)(**inputs, max_new_tokens=4, disable_compile=True)
        assert (started[0].result() == expected).all()
    assert torch.equal(tokens, model.generate(**inputs, max_new_tokens=4))


@pytest.mark.gpu
def test_experts_on_the_reference_kernel_go_to_stock():
    model = model_of("qwen3_moe", "cuda")
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8", "kernel": "reference"}})
    with pytest.warns(UserWarning, match="runs on reference at batch 3"):
        assert_as_stock(Generator(model), model, prompts("cuda"))


@pytest.mark.parametrize(
    "adapter",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[10, 11], init_lora_weights=False),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    ],
    ids=["activated LoRA", "prompt tuning", "prefix tuning"],
)
@pytest.mark.filterwarnings("ignore:Position ids")
def test_adapters_that_set_themselves_up_inside_generate_fall_back(adapter):
    model, options = peft.get_peft_model(dense_model(), adapter).eval(), {"max_new_tokens": 6}
    options["input_ids"] = torch.arange(5, 13)[None]
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        assert torch.equal(Generator(model)(**options), model.generate(**options))
    tokens = options.pop("input_ids")
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        assert torch.equal(Generator(model)(tokens, **options), model.generate(tokens, **options))


def test_a_fallback_that_was_made_an_error_is_one_every_time():
    generate = Generator(dense_model())
    for _ in range(2):
        with pytest.raises(UserWarning, match="beam search"):
            generate(**prompts("cpu"), num_beams=2, max_new_tokens=2)


def test_no_step_is_taken_past_the_last_position_unless_it_is_needed():
    model = dense_model("gpt2", max_position_embeddings=12, eos_token_id=None, bos_token_id=None)
    options = {"max_new_tokens": 8, "stopping_criteria": [lambda ids, _: torch.tensor([ids.shape[1] == 13])]}
    options["input_ids"] = torch.arange(5, 13)[None]
    assert torch.equal(Generator(model)(**options), model.generate(**options))


def test_a_model_that_is_not_causal_falls_back():
    with pytest.raises(UserWarning, match="not causal"):
        Generator(dense_model("bert"))(**prompts("cpu"), max_new_tokens=3)
