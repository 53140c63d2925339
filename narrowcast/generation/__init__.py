"""`engine.generate` and `engine.generate_batch`, whose decode step replays as one CUDA graph."""

from .batch_job import MAX_BATCH_SIZE
from .decode_copy import with_packed_attention
from .generate import Generator, ModelGenerator
from .kv_plan import plan_kv_cache
from .support import max_positions
