"""Multiplying by a quantized weight: `linear`, and `grouped_gemm` for experts."""

import math

import torch

from ..quant import BLOCK, QuantizedTensor, check_quantized, dequantize
from ..runtime import FLOAT_DTYPES, INDEX_DTYPES, check_device, check_tensor
from . import packed
from .kernels import MAX_ROWS, Method, Operands, has_row_scales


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
    _check_operands(x, q, ("out", "in"))
    dtype = x.dtype if isinstance(x, torch.Tensor) else torch.bfloat16
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES, q.device)
        if bias.shape != q.shape[:1]:
            raise ValueError(f"bias has shape {list(bias.shape)}, but q has {q.shape[0]} outputs")
        bias = bias.to(dtype).contiguous()
    y = _multiply(Operands(x, q, None, bias, dtype), Method(activations, kernel, fast_accum))
    return y.view(*x.shape[:-1], q.shape[0])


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
    _check_operands(x, q, ("experts", "out", "in"))
    if len(x.shape) != 2:
        raise ValueError(f"x has shape {list(x.shape)}, but must be [rows, in]")
    check_tensor("group_sizes", group_sizes, INDEX_DTYPES, q.device)
    if group_sizes.shape != q.shape[:1]:
        raise ValueError(f"group_sizes has shape {list(group_sizes.shape)}, but q has {q.shape[0]} experts")
    dtype = x.dtype if isinstance(x, torch.Tensor) else torch.bfloat16 if out is None else out.dtype
    if out is not None:
        check_tensor("out", out, (dtype,), q.device)
        if out.shape != (x.shape[0], q.shape[1]):
            raise ValueError(f"out has shape {list(out.shape)}, but the result is {[x.shape[0], q.shape[1]]}")
    y = _multiply(
        Operands(x, q, group_sizes.contiguous(), None, dtype, out), Method(activations, kernel, fast_accum)
    )
    return y if out is None or y is out else out.copy_(y)


def _check_operands(x: torch.Tensor | QuantizedTensor, q: QuantizedTensor, axes: tuple[str, ...]) -> None:
    check_quantized("q", q)
    if isinstance(x, QuantizedTensor):
        check_quantized("x", x)
    else:
        check_tensor("x", x, FLOAT_DTYPES)
    check_device("x", x.device, q.device)
    if len(q.shape) != len(axes):
        raise ValueError(f"q has shape {list(q.shape)}, but must be [{', '.join(axes)}]")
    if x.shape[-1:] != q.shape[-1:]:
        raise ValueError(f"x has shape {list(x.shape)}, but q takes {q.shape[-1]} inputs (its last axis)")
    if math.prod(x.shape[:-1]) > MAX_ROWS:
        raise ValueError(f"x has more than {MAX_ROWS} rows; split it")


def _multiply(operands: Operands, method: Method) -> torch.Tensor:
    x = operands.x
    rows, k = math.prod(x.shape[:-1]), x.shape[-1]
    if isinstance(x, torch.Tensor):
        x = x.reshape(rows, k)
    elif x.format == "fp8_e4m3" and (has_row_scales(x.group_size, k) or x.group_size == BLOCK[1]):
        scales = x.scales.view(rows, x.scales.shape[-1])
        x = QuantizedTensor(x.codes.view(rows, k), scales, x.format, torch.Size((rows, k)), x.group_size)
        method = Method("fp8", method.kernel, method.fast_accum and scales.shape[1] == 1)
    else:
        x = dequantize(x, operands.dtype).view(rows, k)
        method = method._replace(activations="unquantized")  # rounding again would add error
    return packed.multiply(Operands(x, *operands[1:]), method)
