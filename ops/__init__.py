"""Functions on quantized tensors. Each runs a CUDA kernel, or on the CPU its PyTorch reference."""

from .faults import check_errors
from .gemm import grouped_gemm, linear
from .kernels import select_kernel
from .kv_cache import KVCache
from .kv_ops import append_kv, decode_attention, dequantize_kv
from .moe import moe
from .quantizer import dequantize, quantize, selective_dequantize
from .tensor import QuantizedTensor

__all__ = [
    "KVCache",
    "QuantizedTensor",
    "append_kv",
    "check_errors",
    "decode_attention",
    "dequantize",
    "dequantize_kv",
    "grouped_gemm",
    "linear",
    "moe",
    "quantize",
    "select_kernel",
    "selective_dequantize",
]
