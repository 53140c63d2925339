"""`engine.generate`: transformers' front end, around a decode step that replays as one CUDA graph."""

from .decode_copy import with_packed_attention
from .generate import Generator
from .kv_plan import plan_kv_cache

__all__ = ["Generator", "plan_kv_cache", "with_packed_attention"]
