"""The expected distribution is that of transformers' warpers, in fp64."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
import transformers

from decoding import draw_by_inversion, uniforms
from narrowcast.ops import sampling
from narrowcast.ops.sampling import Download, Mailbox, SamplingParams, SamplingState, Warpers

WARPERS = [
    Warpers(),
    Warpers(0.6, top_k=20, top_p=0.95),
    Warpers(1.3, top_k=300),
    Warpers(top_k=1500, top_p=0.8, min_p=0.001),
    Warpers(0.8, top_p=0.91),
    Warpers(top_p=0.0),
    Warpers(2.0, min_p=0.07),
]
SHAPES = {
    "flat": lambda x: x,
    "peaked": lambda x: 4 * x,
    "ties": lambda x: x.round(),
    "all equal": lambda x: x * 0,  # with both signs of zero
    "narrow and far": lambda x: x / 100 - 300,
    "rising": lambda x: x.sort().values,
    "mostly masked": lambda x: x.where(x > 2.5, -torch.inf),
    "masked by a number": lambda x: x.where(x > 2.5, -6e4),
}


def warped(logits, warpers):
    scores, stages = logits.cpu().double(), [transformers.TemperatureLogitsWarper(warpers.temperature)]
    stages += [transformers.TopKLogitsWarper(warpers.top_k)] if warpers.top_k else []
    stages += [transformers.TopPLogitsWarper(warpers.top_p)] if warpers.top_p < 1 else []
    # Top-p fixes how many equal scores it keeps, and leaves it to the sort which ones.
    with mock.patch.object(torch, "sort", partial(torch.sort, stable=True)):
        for stage in (*stages, transformers.MinPLogitsWarper(warpers.min_p)):
            scores = stage(None, scores)
    return scores.log_softmax(-1)


def sample(logits, state, *settings):
    params = SamplingParams(logits.shape[1], logits.device)
    params.set(*settings)
    return sampling.sample(logits, state, params)


def new_state(rows, device):
    return SamplingState.start(torch.randint(2**62, (rows,)).to(device))


def assert_drawn_from(logprobs, state):
    """Each row's random number falls on its token, whose probability shows what else was kept."""
    tokens, cumulative = state.tokens.cpu()[:, None], logprobs.exp().cumsum(-1)
    expected, end = logprobs.gather(1, tokens)[:, 0], cumulative.gather(1, tokens)[:, 0]
    torch.testing.assert_close(state.logprobs.cpu(), expected, rtol=1e-6, atol=1e-5)
    draws = uniforms(state.seeds, 0)
    assert ((end - expected.exp() - 1e-5 <= draws) & (draws <= end + 1e-5)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("vocabulary", [5003, pytest.param(151936, marks=pytest.mark.gpu)])
def test_a_token_is_drawn_from_what_transformers_warpers_keep(vocabulary, dtype, device):
    logits = torch.stack([shape(torch.randn(vocabulary)) for shape in SHAPES.values()]).to(dtype)
    for warpers in WARPERS:
        expected = warped(logits, warpers)
        for _ in range(1 if device == "cpu" else 4):
            state = new_state(len(logits), device)
            assert sample(logits.to(device), state, warpers).equal(state.tokens)
            assert_drawn_from(expected, state)


@pytest.mark.parametrize("vocabulary", [1, 17, 512, 2**19, 2**19 + 1])
def test_any_vocabulary_is_taken(vocabulary, device):
    logits, state, warpers = torch.randn(1, vocabulary), new_state(1, device), Warpers(top_k=30, min_p=0.1)
    logits[0, -1] = 8
    sample(logits.to(device), state, warpers)
    assert_drawn_from(warped(logits, warpers), state)


@pytest.mark.parametrize("along", ["rows", "steps"])
@pytest.mark.parametrize("warpers", [Warpers(0.5), Warpers(0.9, 12, 0.9, 0.02)], ids=["all", "truncated"])
def test_frequencies_match_the_exact_distribution(warpers, along, device):
    logits, draws = torch.full((1, 600), -torch.inf), 4000
    logits[0, torch.randperm(600)[:30]] = (torch.randn(30) * 2).round() / 4
    state = SamplingState.start(torch.arange(draws, device=device) * (along == "rows"))
    state.counts += torch.arange(draws, device=device) * (along == "steps")
    counts = sample(logits.to(device).expand(draws, -1), state, warpers).cpu().bincount(minlength=600)
    expected = warped(logits, warpers)[0].exp() * draws
    assert (counts > 0).equal(expected > 0)
    chi_squared = ((counts - expected) ** 2 / expected)[expected > 0].sum()
    assert torch.special.gammaincc(((expected > 0).sum() - 1) / 2, chi_squared / 2) > 0.001  # the p-value


def test_the_random_stream_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    given = [uniforms(torch.tensor([1234567]), index).item() for index in range(3)]
    assert given == pytest.approx([bits / 2**64 for bits in published], rel=1e-15)


@pytest.mark.parametrize("warpers", [None, *WARPERS[:2], WARPERS[4]], ids=str)
def test_a_row_gets_the_same_bits_at_any_address_and_beside_any_others(warpers, device):
    logits, seeds = torch.randn(9, 4099, device=device).bfloat16(), torch.arange(9, device=device)
    together, transposed = SamplingState.start(seeds), SamplingState.start(seeds)
    sample(logits, together, warpers)
    sample(logits.T.contiguous().T, transposed, warpers)
    assert transposed.table.equal(together.table)
    for row in (0, 5):
        alone = SamplingState.start(seeds[row, None])
        sample(logits[row, None].clone(), alone, warpers)
        assert alone.table[0].equal(together.table[row])


def test_greedy_decoding_takes_the_first_maximum(device):
    logits, state = torch.randn(6, 3000, device=device).round().half(), new_state(6, device)
    assert sample(logits, state, None).equal(logits.argmax(-1))
    torch.testing.assert_close(state.logprobs.float(), logits.float().log_softmax(-1).amax(-1))


@pytest.mark.parametrize("temperature", [1e-45, 1e-4, 1e4, 1e45])
def test_an_extreme_temperature_gives_a_kept_token(temperature, device):
    logits, state = torch.randn(4, 2000) * 1000, new_state(4, device)
    sample(logits.to(device), state, Warpers(temperature, top_k=7))
    assert_drawn_from(warped(logits, Warpers(temperature, top_k=7)), state)


@pytest.mark.parametrize("warpers", [None, *WARPERS[:2]], ids=str)
def test_a_row_without_a_finite_maximum_is_reported(warpers, device):
    logits, state = torch.randn(4, 1500, device=device), new_state(4, device)
    logits[0, [700, 1400]], logits[1], logits[2, 600] = math.nan, -math.inf, math.inf
    sample(logits, state, warpers)
    chosen = Download.of(state.table).wait()
    assert chosen.tokens[:3] == [700, 0, 600]
    assert list(map(math.isnan, chosen.logprobs)) == [True, True, True, False]
    with pytest.raises(RuntimeError, match="scores are NaN"):
        chosen.check()


@pytest.mark.parametrize("warpers", [None, Warpers(top_k=1), Warpers(0.01)], ids=str)
@pytest.mark.parametrize("pad", [None, 7])
def test_eos_is_held_back_then_finishes_a_row(pad, warpers, device):
    logits, state = torch.zeros(3, 1024, device=device), new_state(3, device)
    logits[:, 900], logits[:, 3] = 2, 1
    state.min_counts += torch.tensor([0, 2, 9], device=device)
    tokens = torch.stack([sample(logits, state, warpers, [900, -1], pad) for _ in range(4)], 1)
    after = pad or 900
    assert tokens.tolist() == [[900, after, after, after], [3, 3, 900, after], [3, 3, 3, 3]]
    assert Download.of(state.table).wait().is_finished == [True, True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("warpers", [WARPERS[1], WARPERS[4]], ids=str)
def test_replays_of_a_graph_go_on_along_the_stream_and_repeat_bit_for_bit(warpers):
    logits, state = torch.randn(3, 151936, device="cuda").bfloat16(), new_state(3, "cuda")
    params = SamplingParams(151936, logits.device)
    sampling.sample(logits, state, params)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        sampling.sample(logits, state, params)
    params.set(warpers)  # the graph was captured for greedy decoding
    runs = state.table.new_empty(2, 5000, *state.table.shape)
    for run in runs:
        state.counts.zero_()
        for table in run:
            graph.replay()
            table.copy_(state.table)
    assert runs[0].equal(runs[1])
    for index in (1, 4999):
        expected = draw_by_inversion(warped(logits, warpers).exp(), state.seeds, index)
        assert SamplingState(runs[0, index]).tokens.cpu().equal(expected)


def test_a_call_leaves_its_state_in_the_slot_of_its_turn(device):
    logits, state = torch.randn(3, 700, device=device), new_state(3, device)
    params, slots = SamplingParams(700, logits.device), torch.zeros(2, 5, 6, dtype=torch.int64)
    params.set(Warpers())
    slots, expected = slots.pin_memory() if logits.is_cuda else slots, slots.clone()
    for turn in (7, 8, 9):
        sampling.sample(logits, state, params, mailbox=Mailbox(slots, torch.tensor(turn, device=device)))
        expected[turn % 2, :3] = state.table.cpu()
        assert slots.equal(expected)


def test_bad_arguments_are_refused():
    logits, state, params = torch.zeros(2, 8), new_state(2, "cpu"), SamplingParams(8, torch.device("cpu"))
    mailbox = Mailbox(torch.zeros(2, 1, 6, dtype=torch.int64), torch.tensor(0))
    for call, message in (
        (partial(sampling.sample, logits[0], state, params), r"must be \[rows, 1 to 8\]"),
        (partial(sampling.sample, torch.zeros(2, 9), state, params), r"must be \[rows, 1 to 8\]"),
        (partial(sampling.sample, logits[:1], state, params), r"the state is torch.int64 \[2, 6\]"),
        (partial(sampling.sample, logits, state, params, torch.zeros(2)), "out is torch.float32"),
        (partial(sampling.sample, logits, state, params, mailbox=mailbox), r"int64 \[2, 2, 6\] on cpu"),
        (partial(SamplingState, state.table[:, :3]), "call start"),
        (partial(Warpers, 0.0), "temperature > 0"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
