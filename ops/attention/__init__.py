"""The quantized KV cache, and decode attention to it."""

from .api import append_kv, decode_attention, dequantize_kv
from .cache import KVCache
from .layout import BITS, HEAD_SIZES, PAGE_TOKENS, TILE_TOKENS, Tile
