"""Runs a model that may be training in eval mode, and says whether that changes its results."""

import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from .walk import all_modules

RATES = re.compile("drop|jitter|noise|^p$|^momentum$")  # the last two are nn.Dropout's and nn.BatchNorm's

_mode_locks = WeakKeyDictionary[nn.Module, Any]()  # by model, which may have several engines


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Runs a call in eval mode and without gradients, and leaves the model as training needs it."""
    with ExitStack() as turn, torch.no_grad():
        # Or one thread would restore the mode under another.
        turn.enter_context(_mode_locks.setdefault(model, threading.RLock()))
        if training := [module for module in all_modules(model) if module.training]:
            for module in training:
                turn.callback(setattr, module, "training", True)
            model.eval()
        else:
            turn.close()  # no mode is switched, so calls may overlap
        yield


def has_training_noise(model: nn.Module) -> bool:
    """Whether a module in training mode, or its config, has a rate of dropout or the like above zero."""
    training = [module for module in all_modules(model) if module.training]
    configs = {id(config): config for module in training if (config := vars(module).get("config"))}
    settings = (item for holder in (*training, *configs.values()) for item in vars(holder).items())
    return any(type(value) is float and value > 0 and RATES.search(name) for name, value in settings)
