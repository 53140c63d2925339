"""Wraps transformers' `save_pretrained`. For a model that narrowcast has not changed, it calls through.

It is wrapped in the base class, since a model is not told when one of its parts is injected.
"""

from collections.abc import Callable
from typing import Any

from transformers.modeling_utils import PreTrainedModel

from ...module_inject.layers import DEQUANTIZED, QuantizedLayer
from ..patching import wrap


@wrap(PreTrainedModel, "save_pretrained")
def _save_pretrained(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    layers = [m for m in self.modules() if isinstance(m, QuantizedLayer) or DEQUANTIZED in vars(m)]
    if not layers:
        return stock(self, *args, **kwargs)
    from ...checkpoint import save_gathered, save_pretrained

    saves_adapters = getattr(self, "_hf_peft_config_loaded", False)  # and nothing else
    if not saves_adapters and any(DEQUANTIZED in vars(layer) or layer.storage for layer in layers):
        return save_pretrained(self, *args, **kwargs)
    return save_gathered(stock, self, *args, **kwargs)
