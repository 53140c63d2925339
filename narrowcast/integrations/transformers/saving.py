"""Wraps transformers' `save_pretrained`. For a model that narrowcast has not changed, it calls through.

It is wrapped in the base class, since a model is not told when one of its parts is injected.
"""

import copy
import os
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from transformers.configuration_utils import PreTrainedConfig
from transformers.modeling_utils import PreTrainedModel

from ...module_inject.layers import DEQUANTIZED, QuantizedLayer
from ..patching import Stock, assigned, wrap

OUR_SHARDS = "model-????????-*.safetensors"

_saves_weights = ContextVar("saves_weights", default=False)


@wrap(PreTrainedConfig, "save_pretrained", when=lambda _: not _saves_weights.get())
def _save_config(
    stock: Stock, self: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> Any:
    """Keeps our checkpoint readable when a config alone is saved into it.

    A model's config has no `quantization_config` in memory, and the weights cannot be read without one.
    """
    if any(Path(save_directory).glob(OUR_SHARDS)):  # others need not have what `checkpoint` imports
        from ...checkpoint import storage_entries

        self = copy.copy(self)
        vars(self).update(storage_entries(save_directory))
    return stock(self, save_directory, *args, **kwargs)


@wrap(PreTrainedModel, "save_pretrained")
def _save_pretrained(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    save = stock
    if layers := [m for m in self.modules() if isinstance(m, QuantizedLayer) or DEQUANTIZED in vars(m)]:
        from ...checkpoint import save_gathered, save_pretrained

        saves_adapters = getattr(self, "_hf_peft_config_loaded", False)  # and nothing else
        is_ours = not saves_adapters and any(DEQUANTIZED in vars(layer) or layer.storage for layer in layers)
        save = save_pretrained if is_ours else partial(save_gathered, stock)
    with assigned(_saves_weights, True):
        return save(self, *args, **kwargs)
