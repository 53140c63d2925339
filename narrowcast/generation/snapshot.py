"""Spares a call the walks over a model that nobody has touched since the last one.

A snapshot says only whether anything was touched. A fingerprint then says whether that matters.
"""

from collections.abc import Callable
from itertools import chain, compress
from operator import attrgetter, is_not
from typing import Any, TypeVar

import torch
from transformers import PreTrainedConfig

from ..integrations.transformers import GENERATOR
from ..integrations.transformers import generation as hf
from ..integrations.transformers.fingerprint import BY_VALUE, IGNORED
from ..module_inject.walk import all_modules

SET_BY_CALLS = {hf.ROPE_DELTAS, GENERATOR}
UNWATCHED = IGNORED - {"_modules", "_forward_pre_hooks", "_forward_hooks"}

Answer = TypeVar("Answer")


class ModelFacts:
    """Remembers what walks over a model have found, for as long as nothing in it is touched."""

    def __init__(self) -> None:
        self._snapshot: Snapshot | None = None
        self._answers: dict[Any, Any] = {}

    def refresh(self, model: Any) -> None:
        if self._snapshot is None or not self._snapshot.holds(model):
            self._snapshot, self._answers = Snapshot(model), {}

    def forget(self) -> None:
        """Lets go of the model's parts."""
        self._snapshot, self._answers = None, {}

    def ask(self, question: Callable[[Any], Answer], model: Any) -> Answer:
        answers = self._answers if self._snapshot else {}
        if question not in answers:
            answers[question] = question(model)
        return answers[question]  # type: ignore[no-any-return]


class Snapshot:
    """Lists a model's containers and tensors once, so that looking at them again takes no walk.

    It holds all of them, but not the model itself.
    """

    def __init__(self, model: Any) -> None:
        self._modules = all_modules(model)[1:]
        self._dicts: list[dict[Any, Any]] = []
        self._collections: list[Any] = []
        self._tensors: list[torch.Tensor] = []
        attributes = chain.from_iterable(vars(module).items() for module in (model, *self._modules))
        found, seen = [value for name, value in attributes if name not in UNWATCHED], set()
        for value in found:
            if type(value) in BY_VALUE or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, (dict, PreTrainedConfig)):
                self._dicts.append(value if isinstance(value, dict) else vars(value))
                found += self._dicts[-1].values()
            elif isinstance(value, (list, set, tuple)):
                self._collections.append(value)
                found += value
            elif isinstance(value, torch.Tensor):
                self._tensors.append(value)
        self._scalars = [tensor for tensor in self._tensors if not tensor.ndim and tensor.is_cpu]
        self._filtered = [module for module in self._modules if not SET_BY_CALLS.isdisjoint(vars(module))]
        self._dicts += (vars(module) for module in self._modules if SET_BY_CALLS.isdisjoint(vars(module)))
        self._properties, self._values = self._read(model)

    def holds(self, model: Any) -> bool:
        (properties, now), before = self._read(model), self._values
        replaced = compress(zip(now, before, strict=False), map(is_not, now, before))
        is_alike = (type(new) is type(old) and type(new) in BY_VALUE and new == old for new, old in replaced)
        return properties == self._properties and all(is_alike)

    def _read(self, model: Any) -> tuple[list[Any], list[Any]]:
        """What is compared by value, and what by identity."""
        dicts = [
            {name: value for name, value in vars(module).items() if name not in SET_BY_CALLS}
            for module in (model, *self._filtered)
        ] + self._dicts
        kinds: list[Any] = [type(model), *map(type, self._modules)]
        filled = list(filter(None, dicts))
        properties = [
            torch.is_inference_mode_enabled(),
            kinds,
            {kind: kind.forward for kind in set(kinds)},
            list(map(len, chain(dicts, self._collections))),
            list(chain.from_iterable(filled)),
            list(map(torch.Tensor.data_ptr, self._tensors)),
            list(map(torch.Tensor.stride, self._tensors)),
            list(map(attrgetter("shape", "dtype"), self._tensors)),
            list(map(repr, self._scalars)),
        ]
        return properties, list(chain(*map(dict.values, filled), *self._collections))
