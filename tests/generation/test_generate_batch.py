"""How `generate_batch` checks, schedules and samples its requests."""

import random
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import GenerationConfig

from decoding import dense_model
from layer_kinds import GREEDY, KINDS, assert_as_alone, random_prompts
from narrowcast.generation import Generator
from narrowcast.generation.paged import runner, scheduler

pytestmark = pytest.mark.filterwarnings("error:narrowcast", "ignore:`past_key_values` is deprecated")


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


def test_ten_times_the_requests_take_ten_times_the_passes_and_no_more_memory(device):
    sizes, passes, upload = [], [], runner.Runner._upload_table  # which each pass calls
    for count in (4, 40):
        generator, given = Generator(dense_model().to(device)), random_prompts(*[5] * count)
        with mock.patch.object(runner.Runner, "_upload_table", autospec=True, side_effect=upload) as spy:
            generator.generate_batch(given, max_new_tokens=2, max_batch_size=4, **GREEDY)
        sizes.append(generator._engine._kept[0].nbytes)
        passes.append(spy.call_count)
    assert sizes[0] == sizes[1] and passes == [2, 20]


def test_the_pool_is_no_larger_than_max_cache_tokens():
    generator = Generator(dense_model())
    generator.generate_batch(random_prompts(5, 5, 5), max_new_tokens=2, max_cache_tokens=128, **GREEDY)
    assert generator._engine._kept[0].capacity.pages == 2


def test_sliding_layers_take_no_more_room_for_a_longer_text():
    sizes = []
    for length in (100, 500):
        generator = Generator(dense_model("mistral", sliding_window=8))
        generator.generate_batch(random_prompts(length), max_new_tokens=2, max_cache_tokens=512, **GREEDY)
        sizes.append([layer.keys.nbytes for layer in generator._engine._kept[0].kv.layers.values()])
    assert sizes[0] == sizes[1] and all(sizes[0])


def test_a_terminal_shows_progress(monkeypatch, capsys):
    for name, value in (("TTY_COMPATIBLE", "1"), ("RANK", "0"), ("TERM", "xterm")):
        monkeypatch.setenv(name, value)
    Generator(dense_model()).generate_batch(random_prompts(3, 4), max_new_tokens=2, **GREEDY)
    written = capsys.readouterr().err
    assert "generating" in written and "100%" in written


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
    ("given", "options", "message"),
    [
        (["text"], {}, "prompt 0 is no list of token ids"),
        ([5, 6], {}, "prompt 0 is no list of token ids"),
        ([[5], []], {}, "prompt 1 is empty"),
        ([[128]], {}, "outside 0 to 127"),
        ([[5]], {"max_new_tokens": [1, 2]}, "has 2 numbers, but there are 1 prompts"),
        ([[5]], {"max_new_tokens": 0}, "raise max_new_tokens"),
        ([[5]], {"max_batch_size": 0}, "at least 1"),
        ([[5]], {"prefill_chunk_size": -1}, "prefill_chunk_size is -1"),
        ([[5]], {"num_return_sequences": 0}, "num_return_sequences is 0"),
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
    with pytest.raises(ValueError, match="has positions for 12"):
        Generator(dense_model("gptj", n_positions=12, rotary_dim=8)).generate_batch(
            [[5] * 8], max_new_tokens=6
        )
