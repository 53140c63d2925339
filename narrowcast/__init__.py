"""FP8, FP6, FP4 and INT4 Linear and mixture-of-experts layers for DeepSpeed."""

from . import compat, ops
from .engine import init_inference, initialize
from .injection import inject
from .loading import from_pretrained

__all__ = ["compat", "from_pretrained", "init_inference", "initialize", "inject", "ops"]
