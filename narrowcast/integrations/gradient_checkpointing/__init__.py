"""Gradient checkpointing of a quantized model, whose layers are replayed from CUDA graphs."""

import sys

from torch import nn


def upgrade_checkpointing(model: nn.Module) -> None:
    """Gives a model with packed weights our checkpoint function and loss, if it checkpoints its layers."""
    if "transformers.modeling_utils" in sys.modules:  # which is optional
        from .patches import upgrade

        upgrade(model)
