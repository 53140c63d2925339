"""Takes PEFT's wrappers off for a while, since rules, routers and the head are found by name."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch import nn

from ..frozen import has_adapters
from ..settings import Settings
from .plan import Step, make_plan


@contextmanager
def unwrapped(model: Any, settings: Settings) -> Iterator[nn.Module]:
    """The model as it was before it got adapters. For training in FP8 it is left as it is."""
    # There PEFT's own wrapper goes on rewriting the experts' weights, so planning must see it.
    if settings.block.training == "fp8" or not has_adapters(model):
        yield model
        return
    with ExitStack() as stack:
        for module in list(model.modules()):
            children = {name: _innermost(child) for name, child in module._modules.items()}
            stack.enter_context(patch.object(module, "_modules", children))
        yield model.get_base_model() if hasattr(model, "get_base_model") else model


def planned_steps(model: nn.Module, settings: Settings) -> list[Step]:
    with unwrapped(model, settings) as bare:
        return make_plan(bare, settings).steps


def _innermost(module: Any) -> Any:
    if not hasattr(module, "adapter_layer_names"):
        return module
    inner = [module._modules[name] for name in ("base_layer", "original_module") if name in module._modules]
    return _innermost(inner[0]) if inner else module
