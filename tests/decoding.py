"""Models, prompts and the oracle of a quantized KV cache, for the tests of generation."""

from contextlib import contextmanager
from itertools import count
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from narrowcast import ops


def dense_model(family="llama", **settings):
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "pad_token_id": 0}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | settings)).eval()


def prompts(device, batch=3, length=7):
    """Row i starts with i pads."""
    mask = (torch.arange(length) >= torch.arange(batch)[:, None]).long()
    tokens = torch.randint(3, 128, (batch, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.to(device)}


def uniforms(seeds, index):
    """Number `index` of each seed's SplitMix64 stream."""
    bits = seeds.cpu().numpy().astype(np.uint64) + np.uint64((index + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return torch.from_numpy(bits / 2.0**64)


def draw_by_inversion(probabilities, seeds, index):
    cumulative = probabilities.double().cumsum(-1)
    draws = uniforms(seeds, index).to(cumulative.device)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, draws, right=True)[:, 0]


@contextmanager
def our_random_stream():
    """Makes one call of transformers' loop draw the random numbers that ours would."""
    seeds, steps = [], count()

    def multinomial(probabilities, num_samples):
        if num_samples > 1:  # beams, which only transformers runs
            return probabilities.multinomial(num_samples)
        if not seeds:
            seeds.append(torch.randint(2**62, (len(probabilities),), device=probabilities.device))
        return draw_by_inversion(probabilities, seeds[0], next(steps))[:, None]

    with mock.patch.object(torch, "multinomial", multinomial):
        yield


class RoundingCache(DynamicCache):
    """Stores what it is given. It returns the past as a plain, unwrapped `ops.KVCache` rounds it."""

    def __init__(self, model, format, appends_first=True):
        """The pool reads the past of a chunk before it appends any, so one more token is still whole."""
        super().__init__(config=model.config)
        self.format, self.appends_first = format, appends_first

    def update(self, keys, values, *args, **kwargs):
        both, new = super().update(keys, values, *args, **kwargs), keys.shape[2]
        batch, heads, tokens, _ = both[0].shape
        if tokens == new:
            return both
        length = tokens - new + (self.appends_first or new == 1)  # as the first new token sees it
        cache = ops.KVCache.contiguous(self.format, batch, heads, length, 64, keys.device)
        starts = torch.zeros(batch, dtype=torch.int64, device=keys.device)
        ops.append_kv(cache, *(F.pad(t[:, :, :length], (0, 64 - t.shape[3])) for t in both), starts)
        rounded = ops.dequantize_kv(cache, starts + length, length, keys.dtype)
        past = length if new == 1 else tokens - new
        return [
            torch.cat([old[:, :, :past, : given.shape[3]], given[:, :, past:]], 2)
            for old, given in zip(rounded, both, strict=True)
        ]
