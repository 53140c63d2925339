"""Lists a model's parts ten times as fast as PyTorch, which names each one, for checks that every call makes.

The order is breadth first, and a part that is shared comes more than once.
"""

from typing import Any

from torch import nn

# The attributes in which a module keeps its hooks.
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
HOOKS = (*FORWARD_HOOKS, "_backward_pre_hooks", "_backward_hooks")


def all_modules(model: nn.Module) -> list[Any]:
    found: list[Any] = [model]
    for module in found:
        if module is not None and (children := module._modules):
            found += children.values()
    return [module for module in found if module is not None]


def all_parameters(model: nn.Module) -> list[Any]:
    return [p for module in all_modules(model) for p in module._parameters.values() if p is not None]
