"""What the GEMM of a decode step takes, and which weights it can read."""

from typing import NamedTuple

import torch

from ..quant import FORMATS, QuantizedTensor

RUN = 32  # consecutive codes that share a scale
K_MULTIPLE = 2 * RUN
MAX_N = 2**19  # a grid has 65,535 rows of blocks, and the count of outputs is halved by an activation


class Adapter(NamedTuple):
    """LoRA: it adds `scaling * b @ a` to a weight."""

    a: torch.Tensor  # [rank, K] or [experts, rank, K], contiguous
    b: torch.Tensor  # [N, rank] or [experts, N, rank], with any strides
    scaling: float


class Matrix(NamedTuple):
    values: QuantizedTensor | torch.Tensor  # [N, K] or [experts, N, K]
    bias: torch.Tensor | None = None
    adapter: Adapter | None = None

    @property
    def kind(self) -> tuple[object, ...]:
        """What matrices must share to be in one launch."""
        q = self.values
        return (q.format, q.group_size, q.scale_row) if isinstance(q, QuantizedTensor) else ()


def unsupported_reason(matrix: Matrix, dtype: torch.dtype) -> str | None:
    q, (a, b, _) = matrix.values, matrix.adapter or (None, None, 1)
    if q.shape[-1] % K_MULTIPLE or q.shape[-2] >= MAX_N:
        return f"needs inputs in multiples of {K_MULTIPLE}, and fewer than {MAX_N} outputs"
    if any(isinstance(tensor, torch.Tensor) and tensor.dtype != dtype for tensor in (q, matrix.bias, a, b)):
        return f"needs biases, adapters and unquantized weights in {dtype}"
    copied = q.codes if isinstance(q, QuantizedTensor) else q, a
    if any(
        tensor is not None and (tensor.data_ptr() % 16 or not tensor.is_contiguous()) for tensor in copied
    ):
        return "needs weights that are contiguous, and aligned to 16 bytes"
    if not isinstance(q, QuantizedTensor):
        return None
    if FORMATS[q.format].bits > 8:
        return f"does not read {q.format}"
    if q.perm is not None:
        return "does not read weights in activation order"
    size = RUN if q.format == "nvfp4" else q.group_size
    if isinstance(size, int) and size < q.shape[-1] and (size < RUN or size.bit_count() > 1):
        return f"needs a group_size that is a power of two, from {RUN} up"
    return None
