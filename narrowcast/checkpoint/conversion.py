"""Turns a checkpoint's tensors into a model's, by transformers' own renamings and conversions."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from ..integrations.transformers.conversions import Input, Transforms, only_stacks, only_transposes
from ..integrations.transformers.models import without_ignored
from ..module_inject.planning import Site, find_sites
from .formats import Quantization
from .formats.base import StoredWeight, has_plain_experts
from .reader import FLOATS, USE_ORIGINAL, Checkpoint
from .stacking import stack_experts, transpose_experts


class Conversion:
    """The recipe for each of a model's tensors from a checkpoint's.

    Making one checks, from the headers alone, that the checkpoint fills the whole of a meta model.
    """

    def __init__(
        self,
        model: Any,
        checkpoint: Checkpoint,
        quantization: Quantization | None,
        transforms: Transforms,
        may_lack: tuple[str, ...] = (),
    ) -> None:
        """Tensors under the prefixes `may_lack` may be absent."""
        self.model, self.checkpoint, self.transforms, self.may_lack = model, checkpoint, transforms, may_lack
        self.is_native = quantization is not None and quantization.format.is_state_dict
        self.parts = quantization.find_weights(checkpoint) if quantization else {}
        self.wanted: dict[str, torch.Tensor] = model.state_dict(keep_vars=True)
        # A recipe makes one or more of the model's tensors, and bears the name of the first.
        self.inputs: dict[str, list[Input]] = defaultdict(list)
        sites = {site.name: site for site in find_sites(model)} if self.parts else {}
        # Quantizers make each expert a Linear layer, also where the model's own checkpoints stack them.
        if not self.is_native and (experts := next(filter(has_plain_experts, sites.values()), None)):
            self.transforms = transforms.with_expert_stacking(experts.transposed)
        unused = self._match_keys()
        self.packed = {
            name: self._join(name, sites.get(name))
            for name, inputs in self.inputs.items()
            if any(key in self.parts for key, _ in inputs)
        }
        self.recipe_of = {
            name: recipe
            for recipe in self.inputs
            for name in ([recipe] if recipe in self.packed else self._dry_run(recipe))
        }
        self.made: dict[str, torch.Tensor] = {}
        self._check_complete(unused)

    def read(self, name: str) -> torch.Tensor:
        if name not in self.made:
            self.made |= self._run(self.recipe_of[name], meta=False)
        return self.made.pop(name)

    @property
    def is_verbatim(self) -> bool:
        """Whether each tensor is stored as the model holds it, and under the same name."""
        return all(inputs == [(name, None)] for name, inputs in self.inputs.items())

    def verify(self, recipes: Iterable[str]) -> None:
        """Checks the digests of tensors that another loader is going to read."""
        for recipe in sorted(recipes):
            for key, _ in self.inputs[recipe]:
                if self.checkpoint.headers[key].digest is not None:
                    self.checkpoint.as_stored(key)

    def untie_what_differs(self) -> None:
        """Unties a weight that the checkpoint has with other values under each name, as transformers does."""
        for name, source in list(self.model.all_tied_weights_keys.items()):
            if not {name, source} <= self.recipe_of.keys():
                continue
            if {name, source} & self.packed.keys() or not self.read(name).equal(self.read(source)):
                path, _, attribute = name.rpartition(".")
                setattr(self.model.get_submodule(path), attribute, nn.Parameter(self.wanted[name].detach()))
                del self.model.all_tied_weights_keys[name]

    def _match_keys(self) -> set[str]:
        """Fills in the recipes, and returns the keys that none takes."""
        unused = set()
        taken = {key for part in self.parts.values() for key in part.keys}
        keys = (self.checkpoint.headers.keys() - taken) | self.parts.keys()
        for name, (key, pattern) in self.transforms.match(keys, self.wanted):
            if key in self.wanted and (self.is_native or name not in self.wanted):
                name, pattern = key, None
            if name in self.wanted:
                self.inputs[name].append((key, pattern))
            else:
                unused.add(name)
        return unused

    def _join(self, name: str, site: Site | None) -> StoredWeight:
        """The model's weight, from its one quantized tensor, or from one or two for each expert."""
        inputs, where = self.inputs[name], f"{name} in {self.checkpoint.name}"
        if site is None or site.unsupported_reason:
            why = site.unsupported_reason if site else "it is neither a Linear's nor an expert's weight"
            raise ValueError(
                f"{where} is quantized, but narrowcast cannot hold it so ({why}); {USE_ORIGINAL}"
            )
        if plain := [key for key, _ in inputs if key not in self.parts]:
            raise ValueError(f"{where} is one tensor here, but {plain[0]} is unquantized; {USE_ORIGINAL}")
        key, pattern = inputs[0]
        converter, needed = self.transforms.by_pattern.get(pattern or ""), site.shape
        if converter and not only_transposes(converter):
            lists = [
                [self.parts[k] for k, p in inputs if p == source] for source in converter.source_patterns
            ]
            if not (
                only_stacks(converter) or (site.transposed and only_stacks(converter, then_transposes=True))
            ):
                raise ValueError(
                    f"transformers rearranges {where} in a way that codes cannot follow; {USE_ORIGINAL}"
                )
            packed = stack_experts(where, lists)
        else:
            packed = self.parts[key]
            if packed.may_be_transposed and (converter or site.transposed):
                if site.transposed and needed[-2] == needed[-1]:
                    raise ValueError(f"{where} is square, and nothing says which way it lies; {USE_ORIGINAL}")
                if packed.shape != needed:
                    packed = transpose_experts(where, packed)
        if packed.shape != needed:
            raise ValueError(
                f"{where} has the shape {list(packed.shape)}, not {list(needed)}, by {packed.keys[0]}; "
                "a tensor is missing, or config.json is another model's"
            )
        return packed

    def _run(self, recipe: str, meta: bool) -> dict[str, torch.Tensor]:
        read = partial(self.checkpoint.read, dtype=self.wanted[recipe].dtype, meta=meta)
        return self.transforms.run(recipe, self.inputs[recipe], read)

    def _dry_run(self, recipe: str) -> list[str]:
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
        lacking = (name for name, tensor in self.wanted.items() if id(tensor) not in filled)
        if missing := [name for name in lacking if not name.startswith(self.may_lack)]:
            for key in sorted(unused & self.checkpoint.headers.keys()):
                if self.checkpoint.type_of(key) in ("U8", "I8", "I32"):
                    raise self._already_quantized(key)
            if strays := sorted(unused & self.parts.keys()):
                raise ValueError(
                    f"{self.checkpoint.name} lacks {missing[0]}, and transformers does not say where "
                    f"{strays[0]} belongs; {USE_ORIGINAL}"
                )
            raise ValueError(
                f"{self.checkpoint.name} lacks {len(missing)} of the model's tensors, such as {missing[0]}; "
                "it is incomplete, or config.json is another model's"
            )
        if unused := without_ignored(self.model, unused):
            message = (
                f"the model has no use for {len(unused)} of the checkpoint's tensors, such as {min(unused)}"
            )
            warnings.warn(message, stacklevel=4)

    def _already_quantized(self, key: str) -> ValueError:
        return ValueError(
            f"{self.checkpoint.name} is already quantized ({key} is {self.checkpoint.type_of(key)}), "
            f"in a way that no quantization_config explains to narrowcast; {USE_ORIGINAL}"
        )
