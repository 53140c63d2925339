import random

import pytest
import torch

from narrowcast.ops.moe.expert_cache import COUNTS, copy_to_host, fetch_experts, new_cache


def host_and_cache(device, experts, slots):
    """One part is long enough for several rounds of the kernel, and one is no multiple of 16 bytes."""
    device = torch.empty(0, device=device).device
    sizes = (600_000 if experts < 20 else 48, 13)
    host = [copy_to_host(torch.randint(256, (experts, size), dtype=torch.uint8), device) for size in sizes]
    return host, *new_cache(host, slots, device)


@pytest.mark.parametrize(("experts", "slots"), [(1, 0), (1, 1), (9, 0), (9, 2), (9, 5), (9, 9), (700, 300)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_named_experts_arrive_and_the_least_recently_used_leave(device, experts, slots, dtype):
    host, cached, state = host_and_cache(device, experts, slots)
    chance, recent, hits, misses = random.Random(experts + slots), list(range(slots)), 0, 0
    for _ in range(25):
        ids = [chance.randint(-1, experts + 1) for _ in range(chance.choice([1, 3, experts]))]
        fetched = fetch_experts(torch.tensor([ids], dtype=dtype, device=device), host, cached, state)

        needed = {e for e in ids if 0 <= e < experts}
        for given, whole in zip(fetched, host, strict=True):
            assert torch.equal(given[sorted(needed)].cpu(), whole[sorted(needed)])
        hits, misses = hits + len(needed & set(recent)), misses + len(needed - set(recent))
        assert state[1:COUNTS].tolist() == [hits, misses]
        newest = sorted(needed - set(recent)) + sorted(needed & set(recent))
        recent = ([e for e in recent if e not in needed] + newest)[::-1][:slots][::-1]
        recent = [e for e in recent if e not in needed] + sorted(needed & set(recent))


def test_a_hit_does_not_read_the_host(device):
    host, cached, state = host_and_cache(device, 9, 2)
    ids, expected = torch.tensor([7], device=device), host[1][7].clone()
    fetch_experts(ids, host, cached, state)[0].cpu()
    host[1].zero_()
    assert torch.equal(fetch_experts(ids, host, cached, state)[1][7].cpu(), expected)


@pytest.mark.gpu
def test_pinned_memory_is_not_rounded_up():
    def resident():
        with open("/proc/self/statm") as pages:
            return int(pages.read().split()[1]) * 4096

    source = torch.ones(2**28 + 2**22, dtype=torch.uint8, device="cuda")
    copy_to_host(source[:16], source.device)
    before, pinned = resident(), copy_to_host(source, source.device)
    assert pinned.is_pinned() and resident() - before < 1.1 * source.nbytes
