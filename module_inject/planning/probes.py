"""Recognises layers of unknown classes, by comparing a small copy's forward with a formula.

The copy has random weights of its own, so the layer may be large, sharded or on the meta device.
"""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..layers import IdentityExperts, QuantizedExperts, RoutedExperts, convert
from ..sharding import whole_shape

MAX_SIZE = 16  # an axis that is longer is shrunk
MAX_RANDOM_VALUES = 2**24  # in a weight
TOKENS = 6


@contextmanager
def _probe() -> Iterator[None]:
    """Runs a comparison on the CPU, with the same random numbers each time, and leaves the caller's alone.

    Whatever it raises means another kind of layer, and leaves it without a result.
    """
    with torch.random.fork_rng([]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        with torch.no_grad(), suppress(Exception):
            yield


@_probe()
def is_linear(module: nn.Module, transposed: bool) -> bool:
    """Whether it computes `x @ weight.T + bias`, or `x @ weight + bias` if `transposed`."""
    if not (_holds_only(module, "weight", "bias") and _takes(module, 1)):
        return False
    small = _small_copy(module)
    weight = small.weight.T if transposed else small.weight
    sizes = torch.logspace(-2, 3, TOKENS, dtype=torch.float32)  # up to where a clamp shows
    x = _random(2, TOKENS, weight.shape[1]) * sizes[:, None]
    if not _agree(small.forward(x), F.linear(x, weight, getattr(small, "bias", None))):
        return False
    # A layer that insists on fp32 does so for a reason.
    return bool(small.bfloat16().forward(x.bfloat16()).dtype == torch.bfloat16)


@_probe()
def is_grouped_linear(module: nn.Module, transposed: bool, counts_type: Callable[[list[int]], Any]) -> bool:
    """Whether it multiplies each run of rows by its expert's matrix, given the runs' lengths."""
    if not (_holds_only(module, "weight") and _takes(module, 2)):
        return False
    small = _small_copy(module)
    sizes = [(expert + 2) % 3 for expert in range(len(small.weight))]
    weights = small.weight.mT if transposed else small.weight
    x = _random(sum(sizes), weights.shape[2])
    expected = torch.cat([rows @ weight.T for rows, weight in zip(x.split(sizes), weights, strict=True)])
    return _agree(small.forward(x, counts_type(sizes)), expected)


@_probe()
def are_gated_mlps(module: nn.Module, kind: type[QuantizedExperts], transposed: bool, shrink: bool) -> bool:
    """Whether the experts compute what they would as a `kind`. A forward may rely on its real sizes."""
    shape = whole_shape(module.get_parameter("down_proj"))
    keep = shape[:1] if shrink else [size for weight in module.parameters() for size in whole_shape(weight)]
    small = _small_copy(module, keep).train(module.training)
    inputs = _routed_tokens(shape[0], small.down_proj.shape[2 if transposed else 1])
    inputs = inputs if kind is RoutedExperts else inputs[:1]
    expected = small.forward(*inputs)
    return bool(
        (convert(small, kind, transposed).forward(*inputs) - expected).norm() <= 0.05 * expected.norm()
    )


@_probe()
def has_identity_experts(module: nn.Module) -> bool:
    """Whether they are gated MLPs, but for those past the end of `down_proj`, which return their input."""
    small = _small_copy(module, keep=[whole_shape(weight)[0] for weight in module.parameters()])
    inputs = _routed_tokens(*small.gate_up_proj.shape[::2])
    return _agree(small.forward(*inputs), convert(small, IdentityExperts, False).forward(*inputs))


@_probe()
def calls_flat_experts(module: nn.Module, count: int) -> bool:
    """Whether it routes tokens through its one child's gate, up and down, each [count x inner, hidden]."""
    (child,) = module.children()
    rows, hidden = whole_shape(next(child.parameters()))
    sizes = _small_sizes([rows // count, hidden], keep=[count])
    small = _small_copy(module, sizes=sizes | {rows: count * sizes[rows // count]})
    (child,) = small.children()
    (activation,) = child.children()
    gate, up, down = (weight.unflatten(0, (count, -1)) for weight in small.parameters())
    x, ids, weights = _routed_tokens(count, gate.shape[2])
    by_expert = (activation(x @ gate.mT) * (x @ up.mT)) @ down  # [experts, tokens, hidden]
    expected = (by_expert[ids, torch.arange(len(x))[:, None]] * weights[..., None]).sum(1)
    return _agree(small.forward(x[None], ids, weights), expected[None])


def _holds_only(module: nn.Module, *names: str) -> bool:
    own = {name for name, _ in module.named_parameters()}
    return own <= set(names) and not module._modules and not module._buffers


def _takes(module: nn.Module, count: int) -> bool:
    return len(inspect.signature(module.forward).parameters) == count


def _small_sizes(sizes: Iterable[int], keep: Iterable[int] = ()) -> dict[int, int]:
    """A small size for each. Those that differ still do, and one that is twice another still is."""
    small = {size: size for size in keep}
    for index, size in enumerate(sorted(set(sizes) - small.keys())):
        is_double = size % 2 == 0 and size // 2 in small
        small[size] = 2 * small[size // 2] if is_double else min(size, MAX_SIZE + 8 * index)
    return small


def _small_copy(module: nn.Module, keep: Iterable[int] = (), sizes: dict[int, int] | None = None) -> Any:
    """A copy in training mode, so that dropout shows. Attributes that hold a size shrink with the axes."""
    sizes = sizes or _small_sizes((size for p in module.parameters() for size in whole_shape(p)), keep)
    small = copy.copy(module)
    state = vars(small)
    state |= {name: sizes.get(value, value) for name, value in state.items() if type(value) is int}
    state["_parameters"] = {
        name: None if p is None else nn.Parameter(_random(*(sizes[size] for size in whole_shape(p))))
        for name, p in module._parameters.items()
    }
    state["_buffers"] = {
        name: b if b is None else _random(*b.shape).to(b.dtype) for name, b in module._buffers.items()
    }
    state["_modules"] = {name: _small_copy(child, sizes=sizes) for name, child in module.named_children()}
    # A replaced forward and ZeRO-3's hooks would reach the real weights.
    state.pop("forward", None)
    state.update(training=True, _forward_hooks={}, _forward_pre_hooks={})
    return small


def _random(*shape: int) -> torch.Tensor:
    if (
        math.prod(shape) > MAX_RANDOM_VALUES and len(shape) == 3
    ):  # the experts overlap, and so differ at no cost
        return _random(shape[0] + shape[1], shape[2]).as_strided(shape, (shape[2], shape[2], 1))
    return torch.randn(shape, dtype=torch.float32) / math.sqrt(math.prod(shape[-1:]))


def _routed_tokens(experts: int, hidden: int) -> tuple[torch.Tensor, ...]:
    """Tokens, their experts and their routing weights. Every expert is chosen."""
    ids = torch.stack([torch.arange(experts), torch.arange(experts).roll(1)], 1)
    return _random(experts, hidden) * hidden**0.5, ids, _random(experts, 2)


def _agree(given: torch.Tensor, expected: torch.Tensor) -> bool:
    errors = (given - expected).norm(dim=-1)
    return given.shape == expected.shape and bool((errors <= 1e-3 * expected.norm(dim=-1)).all())
