"""Other libraries' ops under their own names and signatures, run by narrowcast's kernels."""

from .fbgemm_gemm import (
    f8f8bf16_rowwise_grouped,
    f8f8bf16_rowwise_grouped_cat,
    f8f8bf16_rowwise_grouped_dynamic,
    f8f8bf16_rowwise_grouped_stacked,
)
from .fbgemm_kv_cache import dequantize_fp8_cache, dequantize_int4_cache
from .fp_quantize import FP_Quantize

__all__ = [
    "FP_Quantize",
    "dequantize_fp8_cache",
    "dequantize_int4_cache",
    "f8f8bf16_rowwise_grouped",
    "f8f8bf16_rowwise_grouped_cat",
    "f8f8bf16_rowwise_grouped_dynamic",
    "f8f8bf16_rowwise_grouped_stacked",
]
