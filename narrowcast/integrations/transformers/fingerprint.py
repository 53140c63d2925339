"""Tells whether a model, or a layer of one, has changed since a copy or a CUDA graph was made of it."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, compress, starmap
from types import MethodType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from ...module_inject.walk import all_modules
from . import GENERATOR
from .generation import ROPE_DELTAS

# A method is among them, since it is bound anew at each lookup.
BY_VALUE = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size, MethodType))
IGNORED = {*vars(nn.Module()), ROPE_DELTAS, GENERATOR} - {"training", "_parameters", "_buffers"}


class Fingerprint:
    """What a copy or a graph holds fixed. It reads all values of a type at once."""

    def __init__(self, model: Any) -> None:
        modules = all_modules(model)
        kinds, attributes = [type(module) for module in modules], [vars(module) for module in modules]
        names = list(chain.from_iterable(attributes))
        is_read = [name not in IGNORED for name in names]
        # Modules, shapes, and settings such as the active adapter.
        device = getattr(model, "device", None)
        self.structure: list[Any] = [torch.is_inference_mode_enabled(), device, *map(id, modules)]
        self.structure += kinds, [kind.forward for kind in kinds], list(compress(names, is_read))
        self.addresses: list[int] = []
        values = list(compress(chain.from_iterable(each.values() for each in attributes), is_read))
        while values:
            self.structure.append(list(map(type, values)))
            by_kind = defaultdict(list)
            for value in values:
                by_kind[type(value)].append(value)
            values = list(chain.from_iterable(starmap(self._note, by_kind.items())))

    def __eq__(self, other: Any) -> bool:
        return bool(self.addresses == other.addresses and self.structure == other.structure)

    def _note(self, kind: type, values: list[Any]) -> Iterable[Any]:
        """Returns what they contain."""
        if kind in BY_VALUE:
            self.structure += values
        elif issubclass(kind, (list, set, dict)) or kind is tuple:
            self.structure += map(len, values)
            held = list(filter(None, values))
            return chain(*held, *(each.values() for each in held if issubclass(kind, dict)))
        elif issubclass(kind, torch.Tensor):
            self.addresses += (addresses := [tensor.data_ptr() for tensor in values])
            self.structure += (address % 16 for address in addresses)  # which decides if a layer can be fused
            for tensor in values:
                self.structure += tensor.dtype, *(shape := tensor.shape), tensor.stride()
                if not shape and tensor.is_cpu:  # a kernel takes a scalar on the host by value
                    self.structure.append(repr(tensor))
        else:
            self.structure.append(list(map(id, values)))
            self.structure.append(values)  # held, so that no other takes an id; compared only if the same
            if issubclass(kind, PreTrainedConfig):
                self.structure += (repr(vars(each)) for each in {id(each): each for each in values}.values())
        return ()
