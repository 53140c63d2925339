"""The public GEMMs by a quantized weight: `linear`, and `grouped_gemm` for experts."""

import math

import torch

from ..quant import BLOCK, QuantizedTensor, check_quantized, dequantize, has_row_scales
from ..runtime import FLOAT_DTYPES, INDEX_DTYPES, check_tensor, is_traced, needs_gradient
from .inputs import Input, QuantizedInput
from .kernels import KernelChoice, choose
from .packed import PackedWeight
from .plan import MAX_ROWS, Operands, Problem


def linear(
    x: torch.Tensor | QuantizedTensor,
    q: QuantizedTensor,
    bias: torch.Tensor | None = None,
    *,
    activations: str = "auto",
    kernel: str = "auto",
    fast_accum: bool = True,
) -> torch.Tensor:
    """`x @ q.T + bias`, for `x` [..., in] and `q` [out, in]; in bf16 if `x` is quantized."""
    weight = PackedWeight(q, activations, kernel, fast_accum)
    rows = _checked_rows(x, weight, ("out", "in"), torch.bfloat16)
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES, q.device, outputs=q.shape[0])
    y = weight.matmul(rows, bias=bias)
    return y if len(x.shape) == 2 else y.view(*x.shape[:-1], q.shape[0])


def grouped_gemm(
    x: torch.Tensor | QuantizedTensor,
    q: QuantizedTensor,
    group_sizes: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    activations: str = "auto",
    kernel: str = "auto",
    fast_accum: bool = True,
) -> torch.Tensor:
    """Multiplies the first `group_sizes[0]` rows of `x` by `q[0].T`, the next group by `q[1].T`, and so on.

    `x` is [rows, in] and `q` is [experts, out, in]. Rows past the last group come out zero. On a GPU the
    sizes are not read by the host, so a bad one is raised by a later op or by `check_errors`.
    """
    weight = PackedWeight(q, activations, kernel, fast_accum)
    rows = _checked_rows(x, weight, ("experts", "out", "in"), getattr(out, "dtype", torch.bfloat16))
    if len(x.shape) != 2:
        raise ValueError(f"x has shape {list(x.shape)}, but must be [rows, in]")
    check_tensor("group_sizes", group_sizes, INDEX_DTYPES, q.device, experts=q.shape[0])
    if out is None:
        return weight.matmul(rows, group_sizes.contiguous())
    check_tensor("out", out, (rows.dtype,), q.device, rows=x.shape[0], outputs=q.shape[1])
    if is_traced(out) or needs_gradient(rows):
        return out.copy_(weight.matmul(rows, group_sizes.contiguous()))
    weight.check(rows)
    y = weight.plan(rows, x.shape[0]).run(Operands(rows, q, group_sizes.contiguous(), None, out))
    return y if y is out else out.copy_(y)


def select_kernel(
    q: QuantizedTensor,
    dtype: torch.dtype = torch.bfloat16,
    *,
    rows: int = MAX_ROWS,
    activations: str = "auto",
    kernel: str = "auto",
    fast_accum: bool = True,
) -> KernelChoice:
    """The kernel that multiplies `rows` rows of `dtype` by the weight `q`, and why no other does."""
    check_quantized("q", q)
    return choose(
        Problem(q.format, q.group_size, q.shape, dtype, q.device, activations, fast_accum), rows, kernel
    )


def _checked_rows(
    x: torch.Tensor | QuantizedTensor, weight: PackedWeight, axes: tuple[str, ...], dtype: torch.dtype
) -> Input:
    """`x` as [M, K]. If it is quantized, the output is in `dtype`, and `weight` is set to take it as is."""
    if not isinstance(weight.q, QuantizedTensor) or len(weight.q.shape) != len(axes):
        check_quantized("q", weight.q)
        raise ValueError(f"q has shape {list(weight.shape)}, but must be [{', '.join(axes)}]")
    if not isinstance(x, QuantizedTensor):
        check_tensor("x", x, FLOAT_DTYPES)
        return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), math.prod(x.shape[-1:]))
    check_quantized("x", x)
    m, k = shape = torch.Size((math.prod(x.shape[:-1]), x.shape[-1]))
    kernels_read_it = x.format == "fp8_e4m3" and (has_row_scales(x.group_size, k) or x.group_size == BLOCK[1])
    if not kernels_read_it or weight.q.perm is not None:
        weight.activations = "unquantized"  # quantizing again would add error
        return dequantize(x, dtype).view(shape)
    scales = x.scales.view(m, x.scales.shape[-1])
    weight.activations, weight.fast_accum = "fp8", weight.fast_accum and scales.shape[1] == 1
    return QuantizedInput(x.codes.view(shape), scales, x.format, shape, x.group_size, dtype=dtype)
