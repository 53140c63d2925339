"""transformers' renamings and conversions between a checkpoint's tensors and a model's."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    PrefixChange,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

Tensors = dict[str, torch.Tensor]
Input = tuple[str, str | None]  # a checkpoint's key, and the pattern of the converter that takes it, if any


class Transforms:
    """How a model's tensors are made from a checkpoint's."""

    def __init__(self, model: Any, transforms: Sequence[Any]) -> None:
        self._model = model
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self.by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}

    @classmethod
    def of(cls, model: Any, key_mapping: dict[str, str] | None = None) -> "Transforms":
        return cls(model, get_model_conversion_mapping(model, key_mapping))

    def with_expert_stacking(self, transposed: bool) -> "Transforms":
        """These, and then converters that stack experts which are stored as a Linear layer each."""
        last = [Transpose(1, 2)] if transposed else []
        stacking = [
            WeightConverter(
                [f".experts.*.{part}.weight" for part in parts],
                f".experts.{name}",
                [MergeModulelist(0), *([Concatenate(1)] if len(parts) > 1 else []), *last],
            )
            for name, parts in (("gate_up_proj", ["gate_proj", "up_proj"]), ("down_proj", ["down_proj"]))
            if f".experts.*.{parts[0]}.weight" not in self.by_pattern
        ]
        return Transforms(self._model, [*self._renamings, *self._converters, *stacking])

    def match(self, keys: Iterable[str], state: Tensors) -> Iterator[tuple[str, Input]]:
        """The name in `state` that each key goes to. Expert 2 comes before expert 10."""
        prefix = self._model.base_model_prefix
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, state)
            yield name, (key, pattern)

    def run(self, name: str, inputs: Sequence[Input], read: Callable[[str], torch.Tensor]) -> Tensors:
        """Makes the tensor `name`, and any others that its converter splits off."""
        key, pattern = inputs[0]
        if pattern is None:
            return {name: read(key)}
        converter: Any = copy.deepcopy(self.by_pattern[pattern])
        for key, pattern in inputs:
            converter.add_tensor(name, key, pattern, partial(read, key))
        made = converter.convert(name, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


def under_checkpoint_names(model: Any, tensors: Mapping[str, torch.Tensor]) -> Tensors:
    """The tensors as transformers would save them."""
    return dict(revert_weight_conversion(model, {key: tensor.detach() for key, tensor in tensors.items()}))


def with_own_conversions(model: Any) -> Any:
    """A shallow copy that saves by its class's conversions, whichever its last checkpoint needed."""
    model, transforms = copy.copy(model), get_model_conversion_mapping(model, add_legacy=False)
    # Reversed, a PrefixChange adds a prefix.
    model._weight_conversions = [each for each in transforms if not isinstance(each, PrefixChange)]
    return model


def only_stacks(converter: Any, then_transposes: bool = False) -> bool:
    """Whether it stacks the experts, and at most puts the gate's rows before the others."""
    steps = [(type(operation), getattr(operation, "dim", None)) for operation in converter.operations]
    if then_transposes and steps.pop()[0] is not Transpose:
        return False
    return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


def only_transposes(converter: Any) -> bool:
    """Whether it transposes a stack of experts if its shape calls for that, and does no more."""
    first, *others = converter.operations
    return (
        isinstance(first, Transpose)
        and not others
        and first.check_dims
        and {first.dim0, first.dim1} == {1, 2}
    )
