"""Puts our checkpoint function and loss in the place of transformers', whenever that sets its own."""

from functools import cache, partial
from typing import Any

from torch import nn
from transformers.modeling_utils import PreTrainedModel

from ...module_inject.layers import quantized_layers
from ..patching import Stock, wrap
from ..transformers import CHECKPOINT_FUNCTION
from .loss import choose_loss


@wrap(PreTrainedModel, "_set_gradient_checkpointing", when=lambda model: bool(quantized_layers(model)))
def _set_gradient_checkpointing(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> None:
    stock(model, *args, **kwargs)
    upgrade(model)


def upgrade(model: nn.Module) -> None:
    from .checkpoint import GraphedCheckpoint  # needs more of transformers than is imported by now

    shared = cache(GraphedCheckpoint)
    for module in model.modules():
        if isinstance(stock := vars(module).get(CHECKPOINT_FUNCTION), partial):
            setattr(module, CHECKPOINT_FUNCTION, shared(stock))
        if isinstance(module, PreTrainedModel):
            choose_loss(module)
