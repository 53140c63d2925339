import pytest

from narrowcast.ops.attention.splits import CLUSTER, LONG_SPLIT, MAX_SPLITS, choose_splits


@pytest.mark.parametrize("multiprocessors", [58, 108, 132])
@pytest.mark.parametrize("tokens", [1, 129, 2048, LONG_SPLIT, 2**17])
def test_all_splits_are_on_the_card_at_once_and_a_few_make_a_cluster(multiprocessors, tokens):
    for blocks in range(1, 600):
        splits = choose_splits(blocks, tokens, multiprocessors)
        assert splits in (1, 2, 4, CLUSTER) or 2 * CLUSTER <= splits <= MAX_SPLITS
        assert splits == 1 or blocks * splits <= (4 if tokens >= LONG_SPLIT else 2) * multiprocessors


def test_long_sequences_are_split_further():
    assert [choose_splits(192, tokens, 132) for tokens in (LONG_SPLIT - 1, LONG_SPLIT)] == [1, 2]
