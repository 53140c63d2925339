"""`engine.generate` and `engine.generate_batch`, whose decode step replays as one CUDA graph."""

from .batch_job import MAX_BATCH_SIZE
from .decode_copy import with_packed_attention
from .generate import Generator, ModelGenerator
from .kv_plan import plan_kv_cache

__all__ = ["MAX_BATCH_SIZE", "Generator", "ModelGenerator", "plan_kv_cache", "with_packed_attention"]
