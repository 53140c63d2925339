"""Functions on quantized tensors. Each runs a CUDA kernel, or on the CPU its PyTorch reference."""

from .faults import check_errors
from .gemm import grouped_gemm, linear
from .kernels import select_kernel
from .moe import moe
from .quantizer import dequantize, quantize, selective_dequantize
from .tensor import QuantizedTensor

__all__ = [
    "QuantizedTensor",
    "check_errors",
    "dequantize",
    "grouped_gemm",
    "linear",
    "moe",
    "quantize",
    "select_kernel",
    "selective_dequantize",
]
