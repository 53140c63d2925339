"""Decides which layers of a model are fused, and says why the others are not."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ...integrations.transformers import generation as hf
from ...ops.decode import rms_norm
from ..support import describe_failure
from .layer import FusedLayer
from .probe import Probe
from .structure import Call, Parts, Variant

FUSED = "fused"

RunLayer = Callable[[nn.Module, list[Any], dict[str, Any]], Any]


def unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16):
        return "the fused kernels need a GPU, and a model in bf16 or fp16"
    return None


class Fusion:
    """It holds for as long as the model's structure does. A layer is probed when it is first called."""

    def __init__(self, model: Any) -> None:
        self._device, self._dtype = model.device, model.dtype
        self._variants: dict[str, Variant | None] = {}  # by the layer's name
        self._notes: dict[str, list[str]] = defaultdict(list)  # the names of the layers that each applies to

    @cached_property
    def _probe(self) -> Probe:
        return Probe(self._device)

    @property
    def is_whole(self) -> bool:
        """Whether there are layers, and none of their modules runs the slower way."""
        return self._notes.keys() == {FUSED}

    def report(self) -> str:
        return "\n".join(f"{_listed(names)}: {note}" for note, names in self._notes.items())

    def or_else(self, name: str, run: RunLayer) -> RunLayer:
        """Runs one copy of the layer `name` fused if it can, and through `run` if not."""
        fused: FusedLayer | None = None

        def run_fused(layer: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
            nonlocal fused
            if name not in self._variants:
                self._variants[name] = self._recognise(name, layer, _by_name(layer, args, kwargs))
            if (variant := self._variants[name]) is None:
                return run(layer, args, kwargs)
            fused = fused or FusedLayer(layer, variant, self._dtype)
            given = _by_name(layer, args, kwargs)
            return fused(given["hidden_states"], Call(given.get("position_embeddings"), given[hf.CACHE_KEY]))

        return run_fused

    def last_norm(self, module: nn.Module) -> Callable[..., Any]:
        """The forward pass of the norm after the layers: one launch, if all of them are fused."""

        def run(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if args or kwargs or not self.is_whole or (x.ndim, x.dtype) != (3, self._dtype):
                return type(module).forward(module, x, *args, **kwargs)
            if "norm" not in self._variants:
                self._variants["norm"] = None
                with suppress(NotImplementedError):
                    Parts(Variant(), self._dtype).norm(module)
                    self._variants["norm"] = self._probe.find_norm_variant(module, x.shape[2])
            if (variant := self._variants["norm"]) is None:
                return type(module).forward(module, x)
            return rms_norm(x[0].contiguous(), Parts(variant, self._dtype).norm(module))[None]

        return run

    def _recognise(self, name: str, layer: nn.Module, arguments: dict[str, Any]) -> Variant | None:
        variant = None
        try:
            if reason := unsupported_reason(self._device, self._dtype):
                raise NotImplementedError(reason)
            slower = FusedLayer(layer, Variant(), self._dtype).slower
            variant = self._probe.find_variant(layer, arguments)
            note = "; it ".join([FUSED, *slower])
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            note = f"not fused, because {describe_failure(error)}"
        self._notes[note].append(name)
        return variant


def _by_name(layer: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    if len(args) == 1:
        return {"hidden_states": args[0], **kwargs}
    names = list(inspect.signature(type(layer).forward).parameters)[1:]
    return dict(zip(names, args, strict=False), **kwargs)


def _listed(names: list[str]) -> str:
    stack, indices = names[0].rpartition(".")[0], [name.rpartition(".")[2] for name in names]
    return f"{stack}.{{{', '.join(indices)}}}" if len(names) > 1 else names[0]
