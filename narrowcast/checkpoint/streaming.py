"""Saves a model while the pipeline is loading it, so that only a layer and a shard are in memory."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from ..module_inject.planning import Plan
from . import saving
from .directory import Directory
from .formats.base import Encoder
from .writer import Writer


class LayerWriter:
    """The pipeline's sink: it writes each layer, and then frees it."""

    def __init__(
        self, plan: Plan, encoder: type[Encoder], directory: Directory, companions: dict[str, bytes]
    ) -> None:
        """`companions` are further files, such as the tokenizer's, by their names."""
        model: Any = plan.model
        weights = {name: (step.scheme, step.site.shape) for name, step in plan.step_of.items()}
        self._encoder = encoder(model, weights)
        config, files = saving.describe(model, self._encoder.quantization_config())
        self.writer = Writer(directory, config, companions | files, saving.SHARD_BYTES)
        self._done = saving.unsaved_keys(model)
        self._prefixes = defaultdict(list)  # a module may be in the model twice
        for path, module in model.named_modules(remove_duplicate=False):
            self._prefixes[module].append(path and f"{path}.")
        self._blanks = WeakTensorKeyDictionary()  # tied weights share one, so the report counts them once

    def __call__(self, layer: nn.Module) -> None:
        for module in layer.modules():
            for prefix in self._prefixes.pop(module, ()):
                state = {k: t for k, t in module.state_dict(prefix=prefix).items() if k not in self._done}
                self._done.update(state)
                for own in saving.by_module(state):
                    self.writer.add(self._encoder.encode(own))
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                if not parameter.is_meta:
                    blank = nn.Parameter(torch.empty_like(parameter, device="meta"), False)
                    setattr(module, name, self._blanks.setdefault(parameter, blank))
