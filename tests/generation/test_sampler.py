"""What `generate` and `generate_batch` hand to `ops.sampling`. transformers' loop gives the expected text."""

from collections import Counter
from unittest import mock

import pytest
import torch
import transformers
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from decoding import dense_model, our_random_stream, prompts
from layer_kinds import random_prompts
from narrowcast.generation import Generator
from narrowcast.generation.paged import batch, sampler
from narrowcast.integrations.transformers.processors import split_processors
from narrowcast.ops.sampling import Warpers, api

pytestmark = pytest.mark.filterwarnings("error:narrowcast")

SAMPLED = {"do_sample": True, "temperature": 0.7, "top_k": 30, "top_p": 0.9, "min_p": 0.05}
ENDS_SOON = {"eos_token_id": list(range(3, 70)), "min_new_tokens": 3}
QUICK = {"max_new_tokens": 9, "disable_compile": True}


def texts(model, device, generator=None, **options):
    """Ours, and that of transformers' loop with our random numbers."""
    torch.manual_seed(1)
    ours = (generator or Generator(model))(**prompts(device), **QUICK | options)
    torch.manual_seed(1)
    with our_random_stream():
        return ours.tolist(), model.generate(**prompts(device), **QUICK | options).tolist()


@pytest.mark.parametrize(
    "options",
    [
        ENDS_SOON,
        SAMPLED | ENDS_SOON,
        SAMPLED | {"eos_token_id": list(range(3, 70)), "min_length": 11, "repetition_penalty": 1.5},
        SAMPLED | ENDS_SOON | {"typical_p": 0.5},
        SAMPLED | ENDS_SOON | {"min_new_tokens": 9, "forced_eos_token_id": 5, "renormalize_logits": True},
        {"logits_processor": [lambda ids, scores: scores.index_fill(1, ids[0, :1], torch.inf)]},
    ],
    ids=["greedy", "sampled", "a processor before", "a warper after", "a forced end", "an infinite score"],
)
def test_generate_gives_transformers_text_for_the_same_random_numbers(options, device):
    ours, stock = texts(dense_model().to(device), device, **options)
    assert ours == stock


def test_without_an_eos_token_a_stopped_row_goes_on_until_all_have_stopped(device):
    def stops(sequences, scores):
        return torch.tensor([8, 11, 10], device=device) == sequences.shape[1]

    ours, stock = texts(
        dense_model(eos_token_id=None).to(device), device, stopping_criteria=[stops], **SAMPLED
    )
    assert ours == stock and len(ours[0]) == 11


def test_the_usual_processors_and_criteria_are_never_called(device, monkeypatch):
    for base in (transformers.LogitsProcessor, transformers.StoppingCriteria):
        for kind in base.__subclasses__():
            monkeypatch.setattr(kind, "__call__", None)
    generator = Generator(dense_model().to(device))
    assert generator(**prompts(device), **QUICK | SAMPLED | ENDS_SOON).shape[1] > 7 + 3
    outputs = generator.generate_batch(random_prompts(3, 5), **QUICK | SAMPLED | ENDS_SOON)
    assert all(len(output.generated_tokens) > 3 for output in outputs.values())


@pytest.fixture
def graphs(device, request):
    if device == "cpu":
        request.getfixturevalue("replaying")


def test_one_graph_chooses_with_each_calls_settings(device, graphs, preparations):
    generator, choose = Generator(model := dense_model().to(device)), sampler.Sampler.choose
    for options in ({}, SAMPLED | ENDS_SOON, {"do_sample": True, "temperature": 3.0}, ENDS_SOON):
        with mock.patch.object(sampler.Sampler, "choose", autospec=True, side_effect=choose) as spy:
            ours, stock = texts(model, device, generator, **options)
        assert ours == stock and spy.call_count == 1  # after the prefill
    assert preparations == [3]


@pytest.mark.parametrize("is_padded", [False, True], ids=["generate_batch", "generate"])
def test_a_steady_step_copies_nothing_to_or_from_the_device(is_padded, device, graphs, monkeypatch):
    generator, copies = Generator(dense_model().to(device)), []
    for holder, name in ((batch, "upload"), (sampler, "to_device"), (sampler.Download, "of")):
        monkeypatch.setattr(holder, name, spy := mock.Mock(wraps=getattr(holder, name)))
        copies.append(spy)

    def count_copies(new_tokens):
        given, options = random_prompts(5, 5, 5), SAMPLED | QUICK | {"max_new_tokens": new_tokens}
        before = sum(spy.call_count for spy in copies)
        if is_padded:
            generator(torch.tensor(given, device=device), **options, min_new_tokens=new_tokens)
        else:
            generator.generate_batch(given, **options, min_new_tokens=new_tokens)
        return sum(spy.call_count for spy in copies) - before

    count_copies(2)
    assert count_copies(2) == count_copies(30) == 3


def test_the_frequencies_of_a_steps_tokens_match_the_exact_distribution(device):
    model, options = dense_model(eos_token_id=None, pad_token_id=None).to(device), SAMPLED | {"top_k": 4}
    torch.manual_seed(0)
    outputs = Generator(model).generate_batch([[5, 6]] * 2000, **QUICK | options | {"max_new_tokens": 2})
    counts = Counter(tuple(output.generated_tokens) for output in outputs.values())

    def probabilities(*text):
        given = options | {"max_new_tokens": 1, "return_dict_in_generate": True, "output_scores": True}
        scores = model.generate(torch.tensor([text], device=device), **given).scores[0][0]
        return [(token, share) for token, share in enumerate(scores.softmax(0).tolist()) if share]

    expected = {(a, b): 2000 * p * q for a, p in probabilities(5, 6) for b, q in probabilities(5, 6, a)}
    assert counts.keys() == expected.keys() and len(counts) > 8
    chi_squared = sum((counts[pair] - mean) ** 2 / mean for pair, mean in expected.items())
    p_value = torch.special.gammaincc(*torch.tensor([len(expected) - 1, chi_squared]) / 2)
    assert p_value > 0.001


def test_a_vocabulary_without_a_kernel_is_sampled_between_the_steps(device, monkeypatch):
    monkeypatch.setattr(api, "MAX_CHUNKS", 0)
    ours, stock = texts(dense_model().to(device), device, **SAMPLED | ENDS_SOON)
    assert ours == stock


def test_a_seed_fixes_the_text_whether_or_not_scores_are_returned(device):
    generate, results = Generator(dense_model().to(device)), []
    for seed, scores in ((1, False), (1, True), (2, False)):
        torch.manual_seed(seed)
        outputs = {"return_dict_in_generate": True, "output_scores": scores}
        results.append(generate(**prompts(device), **QUICK | SAMPLED | outputs).sequences.tolist())
    assert results[0] == results[1] != results[2]


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3}], ids=str)
def test_a_request_follows_its_own_stream_while_others_start_and_end(options, device):
    model, given, options = dense_model(), random_prompts(*[4] * 9), QUICK | SAMPLED | ENDS_SOON | options
    torch.manual_seed(1)
    outputs = Generator(model.to(device)).generate_batch(given, max_batch_size=4, **options)
    torch.manual_seed(1)
    with our_random_stream():
        stock = model.cpu().generate(torch.tensor(given), **options | {"pad_token_id": 2})[:, 4:].tolist()
    for output, row in zip(outputs.values(), stock, strict=True):
        assert output.generated_tokens + [2] * (len(row) - len(output.generated_tokens)) == row


def test_scores_of_nan_raise_on_the_host(device):
    model = dense_model().to(device)
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(RuntimeError, match="scores are NaN"):
        Generator(model)(**prompts(device), **QUICK | SAMPLED)
    with pytest.raises(RuntimeError, match="scores are NaN"):
        Generator(model).generate_batch([[5]], **QUICK)


@pytest.mark.parametrize(
    "unknown",
    [
        TopKLogitsWarper(5, filter_value=-10.0),
        TopPLogitsWarper(0.5, min_tokens_to_keep=3),
        type("Subclass", (TopKLogitsWarper,), {})(5),
        transformers.MinLengthLogitsProcessor(9, eos_token_id=3),
    ],
    ids=["another filter", "more to keep", "a subclass", "another eos token"],
)
def test_a_processor_that_differs_from_the_usual_ones_runs_itself(unknown):
    assert split_processors([unknown], True, [2]) == ([unknown], Warpers(), 0)


def test_warpers_in_another_order_run_themselves():
    first, last = TopPLogitsWarper(0.5), TemperatureLogitsWarper(2.0)
    assert split_processors([first, last], True, []) == ([first], Warpers(2.0), 0)
