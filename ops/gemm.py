"""Multiplying by a quantized weight: `linear`, and `grouped_gemm` for experts."""

from typing import Any

import torch

from .checks import FLOAT_DTYPES, INDEX_DTYPES, check_device, check_tensor
from .dequantized_gemm import input_gradient
from .kernels import KERNELS, KernelChoice, select_kernel
from .problem import MAX_ROWS, Operands, has_row_scales
from .quantizer import check_quantized, dequantize, quantize
from .routing import group_ends
from .tensor import QuantizedTensor


def linear(
    x: torch.Tensor | QuantizedTensor,
    q: QuantizedTensor,
    bias: torch.Tensor | None = None,
    *,
    activations: str = "auto",
    kernel: str = "auto",
) -> torch.Tensor:
    """`x @ q.T + bias`, for `x` [..., in] and `q` [out, in]; in bf16 if `x` is quantized."""
    _check_operands(x, q, ("out", "in"))
    dtype = x.dtype if isinstance(x, torch.Tensor) else torch.bfloat16
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES, q.device)
        if bias.shape != q.shape[:1]:
            raise ValueError(f"bias has shape {list(bias.shape)}, but q has {q.shape[0]} outputs")
        bias = bias.to(dtype).contiguous()
    y = _multiply(Operands(x, q, None, bias, dtype), activations, kernel)
    return y.view(*x.shape[:-1], q.shape[0])


def grouped_gemm(
    x: torch.Tensor | QuantizedTensor,
    q: QuantizedTensor,
    group_sizes: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    activations: str = "auto",
    kernel: str = "auto",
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
    y = _multiply(Operands(x, q, group_sizes.contiguous(), None, dtype, out), activations, kernel)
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
    if x.shape[:-1].numel() > MAX_ROWS:
        raise ValueError(f"x has more than {MAX_ROWS} rows; split it")


def _multiply(operands: Operands, activations: str, kernel: str) -> torch.Tensor:
    x, weight, _, bias, dtype, _ = operands
    matrix = torch.Size((x.shape[:-1].numel(), x.shape[-1]))
    if isinstance(x, torch.Tensor):
        x = x.reshape(matrix)
    elif x.format == "fp8_e4m3" and has_row_scales(x.group_size, matrix[1]):
        x = QuantizedTensor(x.codes.view(matrix), x.scales.view(-1, 1), x.format, matrix, "row")
        activations = "fp8"
    else:
        x, activations = dequantize(x, dtype).view(matrix), "unquantized"  # rounding again would add error
    choice = select_kernel(weight, dtype, rows=matrix[0], activations=activations, kernel=kernel)
    if torch.is_grad_enabled() and any(isinstance(t, torch.Tensor) and t.requires_grad for t in (x, bias)):
        y: torch.Tensor = _FrozenWeightProduct.apply(x, bias, operands._replace(x=x, out=None), choice)
        return y
    return _run(operands._replace(x=x), choice)


def _run(operands: Operands, choice: KernelChoice) -> torch.Tensor:
    x, weight, group_sizes, bias, dtype, _ = operands
    if x.shape[0] == 0 or weight.shape.numel() == 0:
        if group_sizes is not None:
            group_ends(group_sizes, x.shape[0])  # still reports bad sizes
        zeros = torch.zeros(x.shape[0], weight.shape[-2], dtype=dtype, device=x.device)
        return zeros if bias is None else zeros + bias
    if choice.activations == "fp8" and isinstance(x, torch.Tensor):
        operands = operands._replace(x=quantize(x, "fp8_e4m3", "row"))
    return KERNELS[choice.name].run(operands)


class _FrozenWeightProduct(torch.autograd.Function):
    """Passes gradients to the input and the bias, straight through the rounding of activations."""

    @staticmethod
    def forward(ctx: Any, x: object, bias: object, operands: Operands, choice: KernelChoice) -> torch.Tensor:
        ctx.weight, ctx.group_sizes = operands.weight, operands.group_sizes
        return _run(operands, choice)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        for_x, for_bias = ctx.needs_input_grad[:2]
        of_x = input_gradient(gradient, ctx.weight, ctx.group_sizes) if for_x else None
        return of_x, gradient.sum(0) if for_bias else None, None, None
