"""Tells whether a model, or a layer of one, has changed since a copy or a CUDA graph was made of it."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, compress, starmap
from operator import attrgetter
from types import MethodType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from ...module_inject.walk import FORWARD_HOOKS, all_modules
from . import CHECKPOINT_FUNCTION, GENERATOR
from .generation import ROPE_DELTAS

# A method is among them, since it is bound anew at each lookup.
BY_VALUE = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size, MethodType))
# What keeps a fingerprint is no part of it. The cycle would hold its graphs until a collection.
KEEPERS = GENERATOR, CHECKPOINT_FUNCTION
IGNORED = {*vars(nn.Module()), ROPE_DELTAS, *KEEPERS} - {"training", "_parameters", "_buffers"}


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
        # The ids of the forward hooks. A copy leaves them out, so they are no part of the structure.
        self.hooks = [key for kind in FORWARD_HOOKS for each in attributes for key in each[kind]]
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
            self.addresses += (addresses := list(map(torch.Tensor.data_ptr, values)))
            self.structure += [address % 16 for address in addresses]  # which decides if a layer can be fused
            self.structure += map(attrgetter("dtype", "shape"), values)
            self.structure += map(torch.Tensor.stride, values)
            # A kernel takes a scalar on the host by value.
            self.structure += [repr(tensor) for tensor in values if not tensor.ndim and tensor.is_cpu]
        else:
            self.structure.append(list(map(id, values)))
            self.structure.append(values)  # held, so that no other takes an id; compared only if the same
            if issubclass(kind, PreTrainedConfig):
                return self._note_configs({id(each): each for each in values}.values())
        return ()

    def _note_configs(self, configs: Iterable[PreTrainedConfig]) -> list[PreTrainedConfig]:
        """Returns the configs inside them, whose own `repr` takes milliseconds."""
        settings = [item for config in configs for item in vars(config).items()]
        self.structure.append(repr([item for item in settings if not isinstance(item[1], PreTrainedConfig)]))
        return [value for _, value in settings if isinstance(value, PreTrainedConfig)]
