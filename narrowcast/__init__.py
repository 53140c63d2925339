"""FP8, FP6, FP4 and INT4 Linear and mixture-of-experts layers for DeepSpeed."""

from . import compat, ops
from .api import from_pretrained, get_peft_model, init_inference, initialize, inject, load_adapter
from .integrations import install as _install

_install()

__all__ = [
    "compat",
    "from_pretrained",
    "get_peft_model",
    "init_inference",
    "initialize",
    "inject",
    "load_adapter",
    "ops",
]


def __getattr__(name: str) -> object:
    if name != "Rollout":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .rollout import Rollout  # imports DeepSpeed and transformers

    return Rollout
