"""Attention to a paged KV cache, quantized or not, and of packed prompts."""

from .api import append_kv, decode_attention, dequantize_kv
from .cache import KVCache
from .layout import BITS, HEAD_SIZES, PAGE_TOKENS, TILE_TOKENS, Tile
from .paged import paged_attention
from .params import AttentionInputs, AttentionParams
from .prefill import PackedPrompts, prefill_attention
from .reference import copy_tokens
