"""What every quantized layer shares."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ... import ops
from ...ops.gemm import LowRank, PackedWeight
from .proxy import WeightProxy, refuse_write
from .storage import CODES, PERM, SCALES, StoringModule

Adapters = dict[str, tuple[LowRank, float]] | None  # factors and their scaling, by the name of the weight


class Original(NamedTuple):
    """What converting a module hides, and the format of PEFT's adapters depends on."""

    parameter_names: tuple[str, ...]
    says_transposed: bool  # Llama 4's experts are, but do not say so


class QuantizedLayer(StoringModule):
    original: Original
    is_transposed: bool  # whether the original weights had their output axis last
    read_dtype: torch.dtype  # what the original weights would be by now
    needs_adapters = True  # to be trained, unless a config has said "training": "frozen"

    def quantized(self, name: str, held: Any = None) -> ops.QuantizedTensor:
        """The packed weight `name`, over the tensors in `held` or else the layer's own."""
        scheme, shape, _, scales_dtype, _ = self.storage[name]
        held = held or self.host_tensors() or self._parameters  # faster than attribute lookups
        codes, words = held[name + CODES], held[name + SCALES]
        if words.dtype != torch.int32:
            raise RuntimeError(
                f"{name}{SCALES} was cast to {words.dtype}, which loses its bits; "
                "reload the model, and cast only the parameters that are floating-point"
            )
        scales, perm = words.view(scales_dtype), self._parameters[name + PERM] if scheme.act_order else None
        return ops.QuantizedTensor(codes, scales, scheme.weights, shape, scheme.group_size, perm)

    def packed_weight(self, name: str, held: Any = None) -> PackedWeight:
        """The same, with the activations and the kernel of its scheme."""
        scheme = self.storage[name].scheme
        return PackedWeight(self.quantized(name, held), scheme.activations, scheme.kernel)

    def as_original(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """The weight `name`, given as it is stored, in the shape that the model gave it."""
        return weight.mT if self.is_transposed else weight

    def dequantized(self, name: str) -> torch.Tensor:
        """The values of the packed weight `name`, as the original would hold them."""
        return self.as_original(
            name, ops.dequantize(self.quantized(name).to(self._device(name)), self.read_dtype)
        )

    def _device(self, name: str) -> torch.device:
        return (self.on_host or getattr(self, name + CODES)).device

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("storage", ()) or name in self._parameters:  # or shown to PEFT
            return super().__getattr__(name)
        # Some models look at a layer's weight, and some multiply by it and never call the layer.
        shape = self.as_original(name, torch.empty(self.storage[name].shape, device="meta")).shape
        return WeightProxy.of(partial(self.dequantized, name), shape, self.read_dtype, self._device(name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("storage", ()) and name not in self._parameters:
            refuse_write()
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self.read_dtype = fn(torch.empty(0, dtype=self.read_dtype)).dtype

        def keeping_integers(tensor: torch.Tensor) -> torch.Tensor:
            """Applies `fn`, but casts no codes or scales, as `model.type(dtype)` would."""
            result = fn(tensor)
            is_kept = tensor.is_floating_point() or result.dtype == tensor.dtype
            return result if is_kept else tensor.to(result.device)

        return super()._apply(keeping_integers, recurse)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={held.scheme} {list(held.shape)}" for name, held in self.storage.items())


def quantized_layers(model: nn.Module) -> list[QuantizedLayer]:
    """The layers that hold packed weights."""
    return [module for module in model.modules() if isinstance(module, QuantizedLayer) and module.storage]


class MixedIn(nn.Module):
    """A mixin that `mix_in` puts in front of a model's own class."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # Pickle cannot find a class that was made at run time, but it can find the two that it was made of.
        return _new_mixed, type(self).__bases__, self.__getstate__()


def mix_in(module: nn.Module, kind: type[MixedIn]) -> None:
    module.__class__ = _mixed_class(kind, type(module))  # type: ignore[arg-type]


def autocast_input(x: torch.Tensor) -> torch.Tensor:
    device = "cuda" if x.is_cuda else "cpu"
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


@cache
def _mixed_class(*bases: type[nn.Module]) -> type[nn.Module]:
    return type(f"Quantized{bases[-1].__name__}", bases, {"__module__": __name__})


def _new_mixed(*bases: Any) -> nn.Module:
    return object.__new__(_mixed_class(*bases))
