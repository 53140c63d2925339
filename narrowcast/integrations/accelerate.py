"""Refuses to train packed weights without adapters under accelerate, and so under the Trainer."""

from typing import Any

from accelerate import Accelerator
from accelerate.utils import DummyOptim
from torch import nn, optim

from ..module_inject.frozen import check_has_adapters, needs_adapters
from .patching import Stock, wrap


@wrap(Accelerator, "prepare")
def _prepare(stock: Stock, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    known = (*args, *accelerator._models, *accelerator._optimizers)  # they may come in separate calls
    if any(isinstance(arg, nn.Module | optim.Optimizer) for arg in args):
        for model in known:
            if isinstance(model, nn.Module) and needs_adapters(model) and _is_trained(model, args, known):
                check_has_adapters(model)
    return stock(accelerator, *args, **kwargs)


def _is_trained(model: nn.Module, args: tuple[Any, ...], known: tuple[Any, ...]) -> bool:
    """Whether an optimizer holds `model`. A teacher or a reference model is prepared too."""
    if any(isinstance(arg, DummyOptim) for arg in args):  # a proxy for the optimizer in DeepSpeed's config
        return any(arg is model for arg in args)
    groups = (group for each in known if isinstance(each, optim.Optimizer) for group in each.param_groups)
    held = {id(parameter) for group in groups for parameter in group["params"]}
    return any(parameter.requires_grad and id(parameter) in held for parameter in model.parameters())
