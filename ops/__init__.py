"""Functions on quantized tensors. Each runs a CUDA kernel, or on the CPU its PyTorch reference."""

from .attention import KVCache, append_kv, decode_attention, dequantize_kv
from .gemm import grouped_gemm, linear, select_kernel
from .moe import moe
from .quant import QuantizedTensor, dequantize, quantize, selective_dequantize
from .runtime import check_errors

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
