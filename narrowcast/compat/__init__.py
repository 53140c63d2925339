"""Other libraries' ops under their own names and signatures, run by narrowcast's kernels."""

from .fbgemm_gemm import (
    f8f8bf16_rowwise_grouped,
    f8f8bf16_rowwise_grouped_cat,
    f8f8bf16_rowwise_grouped_dynamic,
    f8f8bf16_rowwise_grouped_stacked,
)

__all__ = [
    "f8f8bf16_rowwise_grouped",
    "f8f8bf16_rowwise_grouped_cat",
    "f8f8bf16_rowwise_grouped_dynamic",
    "f8f8bf16_rowwise_grouped_stacked",
]
