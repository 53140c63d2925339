"""Takes batches through a model a layer at a time.

To reach its next layer, a batch runs the model's own forward pass again, and the layers that it has passed
answer from memory. So each layer gets the masks, positions and other arguments that the model gives it.
"""

import math
import zlib
from collections.abc import Iterable, Mapping, MutableMapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .streamed import StreamedModel

Batch = torch.Tensor | Mapping[str, Any]  # tokens, or the model's keyword arguments
Batches = Iterable[Batch]


class Stop(BaseException):
    """Ends a forward pass early. No handler in a model catches it."""


class Call(NamedTuple):
    layer: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        args = (x.clone() if torch.is_tensor(x) else x for x in self.args)  # a layer may write into its input
        return type(self.layer).forward(self.layer, *args, **self.kwargs)


class Replay:
    """One batch on its way through the layers."""

    def __init__(self, streamed: StreamedModel, batch: Batch) -> None:
        self._streamed = streamed
        self._args, self._kwargs = model_inputs(batch, streamed.device)
        self._passed = 0
        self._outputs: dict[nn.Module, tuple[int, Any]] = {}  # each list's latest, and the number of its call
        self._shared: dict[str, Any] = {}  # what layers leave for later ones, such as Gemma's keys and values
        self.next: Call | None = None  # None once the batch is through
        self.forward()

    @property
    def mask(self) -> torch.Tensor | None:
        """Which tokens are not padding."""
        mask = self._kwargs.get("attention_mask")
        return mask.flatten() != 0 if torch.is_tensor(mask) and mask.ndim == 2 else None

    def advance(self) -> None:
        """Runs the next layer, which must be loaded."""
        assert self.next is not None
        self._outputs[self._streamed.layers[self.next.layer]] = self._passed, self.next.run()
        self._passed += 1
        self.forward()

    def forward(self) -> None:
        """Runs the model up to the next layer, or to its end."""
        self.next, calls = None, iter(range(self._passed))

        def answer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if (number := next(calls, None)) is not None:
                latest, output = self._outputs[self._streamed.layers[layer]]
                # The earlier outputs are gone. If the model reads one after all, the NaNs give that away.
                return tree_map_only(torch.Tensor, torch.clone if number == latest else _poisoned, output)
            if any(torch.is_tensor(x) and x.isnan().any() for x in tree_leaves((args, kwargs))):
                raise ValueError(
                    f"a {type(layer).__name__} was given a NaN. Either the model overflows on this batch "
                    "and needs bf16, or it reads the outputs of several layers and cannot be calibrated"
                )
            shared = {key: value for key, value in kwargs.items() if isinstance(value, MutableMapping)}
            self._shared = shared | self._shared
            self.next = Call(layer, args, kwargs | {key: self._shared[key] for key in shared})
            raise Stop

        with self._streamed.calling(answer), suppress(Stop):
            self._streamed.model(*self._args, **self._kwargs)


def _poisoned(tensor: torch.Tensor) -> torch.Tensor:
    return torch.full_like(tensor, math.nan) if tensor.is_floating_point() else tensor


def model_inputs(batch: Batch, device: torch.device) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of the model's forward pass."""
    inputs = ((batch,), {}) if isinstance(batch, torch.Tensor) else ((), dict(batch))
    moved: tuple[tuple[Any, ...], dict[str, Any]] = tree_map_only(
        torch.Tensor, lambda x: x.to(device), inputs
    )
    return moved


def checked_batches(given: Batches, model: nn.Module) -> list[Batch]:
    """The batches as a list, in which a single sequence of tokens has become a batch of one."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise TypeError(f"calibration must be a list of batches, not a {type(given).__name__}")
    batches = [_checked(batch, model) for batch in given]
    if not batches:
        raise ValueError("calibration has no batches; give some, or leave it out")
    return batches


def _checked(batch: Batch, model: Any) -> Batch:
    if not isinstance(batch, torch.Tensor | Mapping):
        raise TypeError(
            f"a batch for calibration is a {type(batch).__name__}, but must be a tensor of tokens or a dict "
            "of the model's inputs; tokenize text with return_tensors='pt'"
        )
    tokens = batch if isinstance(batch, torch.Tensor) else batch.get("input_ids")
    if tokens is None:
        return batch
    if not isinstance(tokens, torch.Tensor) or not tokens.numel():
        raise ValueError("a batch for calibration has no tensor of tokens; tokenize with return_tensors='pt'")
    embedding = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else None
    if isinstance(embedding, nn.Embedding):  # on a GPU, a token outside it would end the process
        if tokens.is_floating_point() or tokens.min() < 0 or tokens.max() >= embedding.num_embeddings:
            raise ValueError(
                f"calibration's tokens must be integers from 0 to {embedding.num_embeddings - 1}; "
                "use the model's own tokenizer"
            )
        if tokens.ndim == 1:
            if isinstance(batch, torch.Tensor):
                return batch[None]
            return {key: value[None] if torch.is_tensor(value) else value for key, value in batch.items()}
    return batch


def checksums(batches: Batches) -> tuple[int, ...]:
    """One for each of their tensors."""
    inputs = tree_leaves([model_inputs(batch, torch.device("cpu")) for batch in batches])
    return tuple(zlib.crc32(x.detach().double().numpy().tobytes()) for x in inputs if torch.is_tensor(x))


def count_tokens(batch: Batch) -> int:
    """Without padding. Of inputs that are not tokens, it counts the rows."""
    if isinstance(batch, Mapping):
        if torch.is_tensor(mask := batch.get("attention_mask")) and mask.ndim == 2:
            return int(mask.count_nonzero())
        batch = batch["input_ids"] if "input_ids" in batch else next(filter(torch.is_tensor, batch.values()))
    assert isinstance(batch, torch.Tensor)
    return batch.shape[:-1].numel() if batch.is_floating_point() else batch.numel()
