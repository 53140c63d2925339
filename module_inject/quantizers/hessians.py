"""Collects the second moments of each weight's inputs, separately for each expert."""

import copy
import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...ops.gemm import DenseWeight
from ..layers import BatchedExperts, GroupedLinear, QuantizedExperts, convert
from ..planning import Site

# On Granite, less damping lowers the error on the calibration text only, and raises it on source code.
LEAST_DAMPING, DAMPING_AT_K_TOKENS = 0.1, 0.4
FEW_TOKENS = 512  # too few to show which inputs are large only now and then


class Hessians:
    """For each of a weight's matrices, the sum of `x x^T` over its inputs, and their number."""

    def __init__(self, site: Site) -> None:
        weight = site.stored_view()
        count, k = weight.shape[:-2].numel(), weight.shape[-1]
        self.sums = weight.new_zeros(count, k, k, dtype=torch.float32)
        self.tokens = weight.new_zeros(count, dtype=torch.int64)

    def add(self, rows: torch.Tensor, sizes: torch.Tensor, factors: torch.Tensor | None = None) -> None:
        """`rows` are sorted by expert. Each counts as if multiplied by its factor."""
        self.tokens[: len(sizes)] += sizes
        start = 0
        for total, end in zip(self.sums, sizes.cumsum(0).tolist(), strict=False):
            if end > start:
                x = rows[start:end].float()
                x = x if factors is None else x * factors[start:end, None]
                total.addmm_(x.T, x)
            start = end

    def damp(self) -> None:
        """Shrinks each towards a diagonal matrix, and the more so the fewer tokens it has seen.

        The median is used for the usual mean, which a few massive activations would decide. After few
        tokens the mean is added too: an input that was small so far may be large later.
        """
        diagonal, tokens = self.sums.diagonal(dim1=1, dim2=2), self.tokens.clamp(min=1)
        k, mean = diagonal.shape[1], diagonal.mean(1)
        share = ((k / tokens).sqrt() * DAMPING_AT_K_TOKENS).clamp(min=LEAST_DAMPING)
        typical = diagonal.sort().values[:, k // 2].maximum(1e-3 * mean)
        unseen = ((min(k, FEW_TOKENS) / tokens).square() - 1).clamp(min=0) * DAMPING_AT_K_TOKENS * mean
        diagonal += share[:, None] * (diagonal + typical[:, None]) + unseen[:, None]


Inputs = tuple[
    str, torch.Tensor, torch.Tensor, torch.Tensor | None
]  # a weight, and `Hessians.add`'s arguments


def caller_of(site: Site, model: nn.Module) -> nn.Module:
    """The module whose arguments say what the weight is multiplied by."""
    return model.get_submodule(".".join(site.name.split(".")[:-2])) if site.flat_experts else site.module


def inputs_of(
    site: Site, caller: nn.Module, args: Any, kwargs: Any, mask: torch.Tensor | None
) -> Iterator[Inputs]:
    """What one call multiplies each weight of the site's module by. `mask` is false for padding."""
    x, *routing = inspect.signature(caller.forward).bind(*args, **kwargs).args
    x = x.reshape(-1, x.shape[-1])
    if issubclass(site.kind, QuantizedExperts):
        yield from _inputs_of_experts(site, x, routing, mask)
    elif issubclass(site.kind, GroupedLinear):
        yield site.attribute, x, torch.as_tensor(routing[0], device=x.device).long(), None
    else:
        x = x[mask] if mask is not None and len(mask) == len(x) else x
        yield site.attribute, x, torch.tensor([len(x)], device=x.device), None


def _inputs_of_experts(
    site: Site, x: torch.Tensor, routing: list[torch.Tensor], mask: torch.Tensor | None
) -> Iterator[Inputs]:
    probe = convert(copy.copy(site.module), site.kind, site.transposed)
    assert isinstance(probe, QuantizedExperts)
    *firsts, last = probe.weight_names  # gate and up may be two weights
    transposed = site.transposed and not site.flat_experts
    *ups, down = (replace(site, name=name, transposed=transposed).stored_view() for name in (*firsts, last))
    count = len(down)

    if isinstance(probe, BatchedExperts):  # each gets every token times its score, which is mostly zero
        ids = torch.arange(count, device=x.device).repeat_interleave(len(x) // count)[:, None]
        weights = x.any(-1, keepdim=True).float()
        mask = None if mask is None else mask.repeat(count)
    else:
        ids, weights = (tensor.reshape(len(x), -1) for tensor in routing[:2])
    is_used = weights != 0 if mask is None or len(mask) != len(x) else (weights != 0) & mask[:, None]
    experts, slots = ids.where(is_used, count).flatten().sort(stable=True)
    sizes = torch.searchsorted(experts, torch.arange(count + 1, device=x.device)).diff()
    slots = slots[: int(sizes.sum())]
    rows, factors = x[slots // ids.shape[1]], weights.flatten()[slots].float()

    for name in firsts:
        yield name, rows, sizes, factors
    up = DenseWeight((torch.cat(ups, 1) if len(ups) > 1 else ups[0])[:count])
    bias = site.module._parameters.get(f"{firsts[0]}_bias")
    yield last, up.matmul(rows, sizes, bias=bias, activation=probe._activation), sizes, factors
