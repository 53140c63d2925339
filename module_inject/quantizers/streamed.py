"""A copy of a model that runs on one device, and holds the weights of one layer at a time."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ... import ops
from ..planning import Plan, Step, check_values

Reader = Callable[[list[str]], torch.Tensor | ops.QuantizedTensor]  # takes all the names of one tensor


class StreamedModel:
    """Its `layers` are the members of the outermost lists that have something to quantize.

    The rest, such as the embedding, stays loaded. Nothing that is done to the copy reaches the original.
    """

    def __init__(self, plan: Plan, read: Reader | None) -> None:
        """Without `read`, the values are those that the plan's model holds."""
        held = plan.model.state_dict(keep_vars=True)
        self._read, self.device = read or (lambda names: held[names[0]]), plan.device
        copies: dict[int, Any] = {id(each): _blank(each) for each in held.values() if torch.is_tensor(each)}
        self.model = copy.deepcopy(plan.model, copies).eval()
        self.steps = [
            replace(step, sites=[replace(site, module=copies[id(site.module)]) for site in step.sites])
            for step in plan.steps
        ]
        self._sites = {site.name: site for step in self.steps for site in step.sites}
        self._names: dict[int, list[str]] = {}  # by the id of the blank
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            self._names.setdefault(id(tensor), []).append(name)

        quantized = {site.module for site in self._sites.values()}
        # A list of bare Linear layers is seldom a chain: Gemma 3n stacks their outputs.
        stacks = [each for each in _lists(self.model) if not (quantized - {*each}).isdisjoint(each.modules())]
        self.layers = {layer: stack for stack in stacks for layer in stack}
        inside = {module for layer in self.layers for module in layer.modules()}
        self.rest = [module for module in self.model.modules() if module not in inside]
        for module in self.model.modules():
            if hasattr(getattr(module, "config", None), "use_cache"):
                module.config.use_cache = False  # type: ignore[union-attr]
        self._load(self.rest)

    def steps_in(self, modules: Iterable[nn.Module]) -> list[Step]:
        inside = set(modules)
        return [step for step in self.steps if step.site.module in inside]

    @contextmanager
    def loaded(self, layer: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for module in layer.modules():
                stack.enter_context(patch.dict(module._parameters))
                stack.enter_context(patch.dict(module._buffers))
            self._load(layer.modules())
            yield

    @contextmanager
    def calling(self, forward: Callable[..., Any]) -> Iterator[None]:
        """Replaces each layer's forward pass by a function of the layer and its arguments."""
        with ExitStack() as stack:  # only for a while, or a cycle would keep the weights alive
            for layer in self.layers:
                stack.enter_context(patch.object(layer, "forward", partial(forward, layer)))
            yield

    def loading_on_demand(
        self, prepare: Callable[[nn.Module], None] = lambda layer: None
    ) -> AbstractContextManager[None]:
        """Has each layer load itself when it is called, and again in a backward pass, and call `prepare`."""

        def run(layer: nn.Module, keys: list[str], *values: Any) -> Any:
            args, named = values[: len(values) - len(keys)], values[len(values) - len(keys) :]
            with self.loaded(layer):
                prepare(layer)
                return type(layer).forward(layer, *args, **dict(zip(keys, named, strict=True)))

        def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            values = *args, *kwargs.values()
            if not torch.is_grad_enabled():
                return run(layer, list(kwargs), *values)
            next(x for x in values if torch.is_tensor(x) and x.is_floating_point()).requires_grad_()
            # Only the reentrant kind keeps no graph, which would hold on to the weights.
            return checkpoint(run, layer, list(kwargs), *values, use_reentrant=True)

        return self.calling(forward)

    def _load(self, modules: Iterable[nn.Module]) -> None:
        value_of = cache(self._value_of)  # so that tied tensors stay tied
        for module in modules:
            for tensors in (module._parameters, module._buffers):
                for attribute, blank in tensors.items():
                    if blank is not None:
                        tensors[attribute] = value_of(blank)  # type: ignore[assignment]

    def _value_of(self, blank: torch.Tensor) -> torch.Tensor:
        if (names := self._names.get(id(blank))) is None:  # a buffer that no state dict holds
            return blank.to(self.device)
        value, site = self._read(names), self._sites.get(names[0])
        if isinstance(value, ops.QuantizedTensor):
            assert site is not None
            value = site.dequantized(value.to(self.device))
        value = value.detach().to(self.device)
        if site is not None:
            check_values(site.name, value)
        return nn.Parameter(value, False) if isinstance(blank, nn.Parameter) else value


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    blank = torch.empty_like(tensor, device="meta")
    return nn.Parameter(blank, False) if isinstance(tensor, nn.Parameter) else blank


def _lists(module: nn.Module) -> Iterator[nn.ModuleList]:
    for child in module.children():
        yield from [child] if isinstance(child, nn.ModuleList) else _lists(child)
