"""FP8, FP6, FP4 and INT4 Linear and mixture-of-experts layers for DeepSpeed."""

from . import compat, ops
from .adapters import get_peft_model, load_adapter
from .engine import init_inference, initialize
from .injection import inject
from .integrations import install as _install
from .loading import from_pretrained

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
