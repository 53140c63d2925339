"""Takes PEFT's wrappers off for a while, since rules, routers and the head are found by name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..layers import quantized_layers
from ..settings import Settings
from .plan import Step, make_plan


@contextmanager
def unwrapped(model: Any) -> Iterator[nn.Module]:
    """A model that got adapters after it was quantized, as it was before. Any other is left as it is."""
    if not quantized_layers(model):
        yield model
        return
    before = [(module, module._modules) for module in model.modules()]
    for module, children in before:
        module._modules = {name: _innermost(child) for name, child in children.items()}
    try:
        yield model.get_base_model() if hasattr(model, "get_base_model") else model
    finally:
        for module, children in before:
            module._modules = children


def planned_steps(model: nn.Module, settings: Settings) -> list[Step]:
    with unwrapped(model) as bare:
        return make_plan(bare, settings).steps


def _innermost(module: Any) -> Any:
    if not hasattr(module, "adapter_layer_names"):
        return module
    inner = [module._modules[name] for name in ("base_layer", "original_module") if name in module._modules]
    bare = _innermost(inner[0]) if inner else module
    # PEFT's own wrapper rewrites its layer's weights, so planning must see it and leave them alone.
    return module if hasattr(module, "parameter_name") and not getattr(bare, "storage", None) else bare
