"""What `generate` does when the pool is too small, and the cache that it returns from the pool."""

import copy
import pickle
import weakref

import pytest
import torch
from transformers import DynamicCache

from decoding import dense_model, prompts
from layer_kinds import EVERYTHING, GREEDY, KINDS
from narrowcast.generation import Generator, memory
from narrowcast.generation.hf_cache import PoolView
from narrowcast.generation.paged import engine
from narrowcast.generation.paged.pool import kv
from narrowcast.integrations.transformers.generation import CACHE_KEY

pytestmark = pytest.mark.filterwarnings("error:narrowcast")

PAGE = 64 * 2 * 2 * 2 * 16 * 4  # tokens, layers, sides, heads, values and bytes


@pytest.mark.parametrize(("length", "pages"), [(60, 5), (60, 2), (70, 3)], ids=str)
def test_rows_wait_for_room_and_get_the_stock_tokens(length, pages, device, monkeypatch):
    monkeypatch.setattr(memory, "pool_budget", lambda device: int((pages + 0.5) * PAGE))
    model, options = dense_model().to(device), prompts(device, 5, length) | {"max_new_tokens": 12} | GREEDY
    options |= {"repetition_penalty": 1.2, "min_new_tokens": 2}
    free = model.generate(**options)
    options["eos_token_id"] = [free[0, length + 2].item(), free[3, length + 8].item()]
    expected = model.generate(**options)
    with pytest.warns(UserWarning, match="without one pass for the whole batch"):
        assert torch.equal(Generator(model)(**options), expected)
    assert expected[0, -1] == expected[3, -1] == 0 < expected[:, -1].max()


def test_a_text_goes_on_past_the_tokens_that_were_planned(monkeypatch):
    monkeypatch.setattr(engine, "MAX_PLANNED_TOKENS", 4)
    model, options = (
        dense_model(max_position_embeddings=4),
        prompts("cpu", 1) | {"max_new_tokens": 11} | GREEDY,
    )
    with pytest.warns(UserWarning, match="past the model's positions"):
        assert torch.equal(Generator(model)(**options), model.generate(**options))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (EVERYTHING, "returns the whole cache"),
        ({"prefix_allowed_tokens_fn": lambda row, _: [5 + row]}, "all rows"),
    ],
)
def test_a_batch_that_must_stay_whole_says_why_it_cannot_wait(options, reason, monkeypatch):
    monkeypatch.setattr(memory, "pool_budget", lambda device: int(2.5 * PAGE))
    with pytest.raises(torch.OutOfMemoryError, match=f"{reason}; use a smaller batch"):
        Generator(dense_model())(**prompts("cpu", 2, 60), max_new_tokens=9, **GREEDY | options)


@pytest.mark.parametrize("kind", ["sinks", "convolution"])
@pytest.mark.parametrize(
    "read",
    [copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache)), None],
    ids=list("cdpn"),
)
def test_a_returned_cache_stays_in_the_pool_until_it_is_read_or_the_pool_is_used(kind, read, device):
    model, options = KINDS[kind]().to(device), {"max_new_tokens": 3} | EVERYTHING | GREEDY
    generate = Generator(model)
    cache, expected = (run(**prompts(device, 1), **options)[CACHE_KEY] for run in (generate, model.generate))
    assert isinstance(cache, PoolView) and isinstance(cache, DynamicCache)
    cache = read(cache) if read else cache
    generate(**prompts(device, 1, 9), **options)
    assert type(cache) is DynamicCache and cache.get_seq_length() == 9
    torch.testing.assert_close(cache.layers[1].values, expected.layers[1].values, rtol=0, atol=2e-4)


def test_a_pool_that_is_not_kept_is_freed_as_its_layers_are_copied(monkeypatch):
    monkeypatch.setattr(memory, "is_worth_keeping", lambda *_: False)
    pools, alive, copy_to = [], [], kv.UnquantizedLayer.copy_to

    def watched(layer, *args):
        pools.append(weakref.ref(layer.keys))
        alive.append(sum(pool() is not None for pool in pools))
        return copy_to(layer, *args)

    monkeypatch.setattr(kv.UnquantizedLayer, "copy_to", watched)
    output = Generator(dense_model())(**prompts("cpu"), max_new_tokens=3, **EVERYTHING)
    assert type(output[CACHE_KEY]) is DynamicCache and alive == [1, 1] and not pools[1]()
