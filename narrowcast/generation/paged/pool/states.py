"""The convolution and recurrent states of all running requests, a row for each."""

from typing import Any

import torch
from transformers import Cache

from ....integrations.transformers import generation as hf


class StatePool:
    def __init__(self, templates: dict[int, Any], rows: int, device: torch.device) -> None:
        self._layers = {
            index: hf.with_states(layer, lambda one: one.new_zeros(rows, *one.shape[1:], device=device))
            for index, layer in templates.items()
        }

    def tensors(self, index: int | None = None) -> list[torch.Tensor]:
        layers = self._layers.values() if index is None else [self._layers[index]]
        return [tensor for layer in layers for tensor in hf.states_of(layer)]

    def copy(self, index: int, rows: torch.Tensor, length: int) -> Any:
        """A layer for transformers' cache, of sequences of `length` tokens."""
        return hf.with_length(hf.with_states(self._layers[index], lambda states: states[rows]), length)

    def view(self, index: int, rows: slice) -> Cache:
        return view_of_rows(self._layers[index], rows)


def view_of_rows(layer: Any, rows: slice, is_first_pass: bool = False) -> Cache:
    """A transformers cache of one layer, which updates these rows of `layer` in place."""

    def select(states: torch.Tensor) -> torch.Tensor:
        return states[rows].zero_() if is_first_pass else states[rows]  # a row's last request left its own

    return Cache(layers=[hf.with_states(layer, select, is_first_pass)])
