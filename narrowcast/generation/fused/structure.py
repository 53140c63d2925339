"""Finds the parts of a layer by their usual names, and lists the variants that names cannot tell apart."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import nn

from ...ops.attention import AttentionInputs
from ...ops.decode import Norm
from ...ops.gemm import POLYNOMIALS
from .projection import Projection
from .weights import base_of

Attend = Callable[[AttentionInputs], torch.Tensor]

# A pass of a copy, fused or not, makes each of these calls in turn in place of its attention.
attention_calls: ContextVar[Iterator[Attend]] = ContextVar("attention_calls")


def attend(inputs: AttentionInputs) -> torch.Tensor:
    return next(attention_calls.get())(inputs)


class Variant(NamedTuple):
    """What only a layer's code says. The probe tries each value in CHOICES."""

    norm_offset: float = 0.0  # added to the norms' weights
    rope: tuple[int, bool] = 1, False  # values turned for each entry of the table; whether they interleave
    routing: tuple[bool, bool] = False, True  # whether the scores are sigmoids; whether they are normalized
    activation: str = "silu"


CHOICES: dict[str, tuple[Any, ...]] = {
    "norm_offset": (0.0, 1.0),
    "rope": ((1, False), (2, False), (1, True), (2, True), (0, False)),
    "routing": ((False, True), (False, False), (True, True), (True, False)),
    "activation": tuple(POLYNOMIALS),
}


class Call(NamedTuple):
    """What a layer gets beside its input."""

    position_embeddings: tuple[torch.Tensor, torch.Tensor] | None  # each [1, tokens, width]
    cache: Any  # a PassThroughCache


def optional(module: Any, *names: str, default: Any = None) -> Any:
    """The first of these attributes that is set."""
    found = (getattr(module, name, None) for name in names)
    return next((value for value in found if value is not None and type(value) is not nn.Identity), default)


def required(module: nn.Module, *names: str) -> Any:
    if (found := optional(module, *names)) is None:
        raise NotImplementedError(f"{type(module).__name__} has no {' or '.join(names)}")
    return found


class Parts:
    """Makes the parts of one layer."""

    def __init__(self, variant: Variant, dtype: torch.dtype) -> None:
        self.variant, self.dtype = variant, dtype
        self.slower: list[str] = []  # why some of the layer's modules are called, even for a few tokens

    def norm(self, module: Any) -> Norm | None:
        if module is None:
            return None
        weight, name = required(module, "weight"), type(module).__name__
        if weight.ndim != 1 or weight.dtype != self.dtype or weight.data_ptr() % 16:
            raise NotImplementedError(f"the weight of {name} is no aligned vector in {self.dtype}")
        return Norm(weight, required(module, "variance_epsilon", "eps"), self.variant.norm_offset)

    def projection(self, owner: nn.Module, *names: str) -> Projection:
        modules = [required(owner, name) for name in names]
        if other := next((m for m in map(base_of, modules) if not isinstance(m, nn.Linear)), None):
            raise NotImplementedError(f"{type(other).__name__} is no Linear layer")
        result = Projection(modules, self.dtype)
        self.note(owner, names, result.why_called)
        return result

    def note(self, owner: nn.Module, names: tuple[str, ...], reason: str | None) -> None:
        modules = [getattr(owner, name) for name in names]
        if reason and any(base_of(module) is not module for module in modules):
            # PEFT's code is many small launches, which the compiler fuses.
            raise NotImplementedError(f"{', '.join(names)} has adapters, and {reason}")
        if reason:
            self.slower.append(f"calls {', '.join(names)}, since {reason}")
