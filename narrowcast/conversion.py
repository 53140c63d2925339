"""Turns a checkpoint's tensors into a model's, by transformers' own renamings and conversions."""

import copy
import warnings
from collections import defaultdict
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from .checkpoint import FLOATS, Checkpoint


class Conversion:
    """Making one checks, from the headers alone, that the checkpoint fills the whole of a meta model."""

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        self.model, self.checkpoint = model, checkpoint
        self.wanted: dict[str, torch.Tensor] = model.state_dict(keep_vars=True)
        # A recipe makes one or more of the model's tensors, and bears the name of the first.
        self.inputs: dict[str, list[tuple[str, str | None]]] = defaultdict(list)  # key, converter's pattern
        self.converters: dict[str, WeightConverter] = {}  # by pattern
        unused = self._match_keys()
        self.recipe_of = {name: recipe for recipe in self.inputs for name in self._rehearse(recipe)}
        self.made: dict[str, torch.Tensor] = {}
        self._check_complete(unused)

    def read(self, name: str) -> torch.Tensor:
        if name not in self.made:
            self.made |= self._run(self.recipe_of[name], meta=False)
        return self.made.pop(name)

    def untie_what_differs(self) -> None:
        """As transformers does, when the checkpoint has other values under each name of a tied weight."""
        for name, source in list(self.model.all_tied_weights_keys.items()):
            if {name, source} <= self.recipe_of.keys() and not self.read(name).equal(self.read(source)):
                path, _, attribute = name.rpartition(".")
                setattr(self.model.get_submodule(path), attribute, nn.Parameter(self.wanted[name].detach()))
                del self.model.all_tied_weights_keys[name]

    def _match_keys(self) -> set[str]:
        """Fills in the recipes, and returns the keys that none takes."""
        transforms = get_model_conversion_mapping(self.model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self.converters = {pattern: each for each in converters for pattern in each.source_patterns}
        prefix, unused = self.model.base_model_prefix, set()
        for key in sorted(self.checkpoint.files, key=dot_natural_key):  # expert 2 comes before expert 10
            name, pattern = rename_source_key(key, renamings, converters, prefix, self.wanted)
            if name not in self.wanted and key in self.wanted:
                name, pattern = key, None
            if name in self.wanted:
                self.inputs[name].append((key, pattern))
            else:
                unused.add(name)
        return unused

    def _run(self, recipe: str, meta: bool) -> dict[str, torch.Tensor]:
        read = partial(self.checkpoint.read, dtype=self.wanted[recipe].dtype, meta=meta)
        key, pattern = self.inputs[recipe][0]
        if pattern is None:
            return {recipe: read(key)}
        converter: Any = copy.deepcopy(self.converters[pattern])
        for key, pattern in self.inputs[recipe]:
            converter.add_tensor(recipe, key, pattern, partial(read, key))
        made = converter.convert(recipe, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def _rehearse(self, recipe: str) -> list[str]:
        """Runs a recipe without values, and returns the names of what it makes."""
        keys = [key for key, _ in self.inputs[recipe]]
        for key in keys:
            if self.wanted[recipe].is_floating_point() and self.checkpoint.type_of(key) not in FLOATS:
                raise self._already_quantized(key)
        given = keys[0] if len(keys) == 1 else f"{len(keys)} tensors, {keys[0]} to {keys[-1]},"
        problem = f"{given} in {self.checkpoint.name} cannot make {recipe}"
        advice = "a tensor is missing, or config.json is another model's"
        try:
            made = self._run(recipe, meta=True)
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"{problem} ({error}); {advice}") from error
        for name in made.keys() & self.wanted.keys():
            shape, needed = list(made[name].shape), list(self.wanted[name].shape)
            if shape != needed:
                raise ValueError(f"{problem}: the shape is {shape}, not {needed}; {advice}")
        return list(made)

    def _check_complete(self, unused: set[str]) -> None:
        filled = {id(tensor) for name, tensor in self.wanted.items() if name in self.recipe_of}
        if missing := [name for name, tensor in self.wanted.items() if id(tensor) not in filled]:
            for key in sorted(unused & self.checkpoint.files.keys()):
                if self.checkpoint.type_of(key) in ("U8", "I8", "I32"):
                    raise self._already_quantized(key)
            raise ValueError(
                f"{self.checkpoint.name} lacks {len(missing)} of the model's tensors, such as {missing[0]}; "
                "it is incomplete, or config.json is another model's"
            )
        keys = SimpleNamespace(missing_keys=set(), unexpected_keys=unused)
        self.model._adjust_missing_and_unexpected_keys(keys)  # drops those that the model is known to ignore
        if unused := keys.unexpected_keys:
            message = (
                f"the model has no use for {len(unused)} of the checkpoint's tensors, such as {min(unused)}"
            )
            warnings.warn(message, stacklevel=4)

    def _already_quantized(self, key: str) -> ValueError:
        return ValueError(
            f"{self.checkpoint.name} is already quantized ({key} is {self.checkpoint.type_of(key)}); "
            "use the model's unquantized checkpoint"
        )
