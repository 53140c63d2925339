"""`sample` in plain PyTorch."""

import torch

from .state import Mailbox, SamplingParams, SamplingState, Warpers


def sample(
    logits: torch.Tensor, state: SamplingState, params: SamplingParams, mailbox: Mailbox | None
) -> torch.Tensor:
    warpers, pad_token, is_eos = params.warpers, params.pad_token, params.is_eos[: logits.shape[1]]
    scores = logits.double().masked_fill((state.counts < state.min_counts)[:, None] & is_eos, -torch.inf)
    greatest, tokens = scores.max(-1)
    logprobs = (_warp(scores, warpers) if warpers else scores).log_softmax(-1)
    is_valid = greatest.isfinite()
    if warpers:
        draws = list(map(_uniform, state.seeds.tolist(), state.counts.tolist()))
        cumulative = logprobs.exp().cumsum(-1)
        drawn = (cumulative <= cumulative.new_tensor(draws)[:, None] * cumulative[:, -1:]).sum(-1)
        tokens = drawn.where(is_valid, tokens)
    is_padded = state.is_finished.bool() & (pad_token is not None)
    chosen = logprobs.gather(1, tokens[:, None])[:, 0].where(is_valid, torch.nan)
    state.logprobs.copy_(chosen.float().masked_fill(is_padded, 0))
    state.tokens.copy_(tokens.masked_fill(is_padded, pad_token or 0))
    state.is_finished |= is_eos[tokens]
    state.counts.add_(1)
    if mailbox:
        mailbox.slots[int(mailbox.turn) % 2, : len(logits)] = state.table
    return state.tokens


def _warp(scores: torch.Tensor, warpers: Warpers) -> torch.Tensor:
    scores = (scores - scores.amax(-1, keepdim=True)) / warpers.temperature
    if 0 < warpers.top_k < scores.shape[1]:
        scores = scores.masked_fill(scores < scores.topk(warpers.top_k).values[:, -1:], -torch.inf)
    if warpers.top_p < 1:  # of equal scores, it drops the first
        rising, order = scores.sort(stable=True)
        cumulative = rising.exp().cumsum(-1)
        is_dropped = cumulative <= (1 - warpers.top_p) * cumulative[:, -1:]
        is_dropped[:, -1] = False
        scores = scores.masked_fill(is_dropped.scatter(1, order, is_dropped), -torch.inf)
    return scores.masked_fill(scores.exp() < warpers.min_p, -torch.inf) if warpers.min_p else scores


def _uniform(seed: int, index: int) -> float:
    """Number `index` of the SplitMix64 stream that starts at `seed`, in [0, 1)."""
    bits = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return ((bits ^ bits >> 31) >> 11) / 2.0**53
