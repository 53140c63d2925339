"""Chooses a kernel for a checked product and runs it, also as an op that autograd and torch.compile know."""

import operator
from typing import Any

import torch

from ..quant import QuantizedTensor, group_size_from_text, quantize
from ..runtime import differentiable, is_traced, needs_gradient
from .groups import group_ends
from .kernels import (
    KERNELS,
    KernelChoice,
    Method,
    Operands,
    activation_group_size,
    choose_for,
    input_gradient,
)


def quantize_input(
    choice: KernelChoice, x: torch.Tensor | QuantizedTensor, weight: QuantizedTensor
) -> torch.Tensor | QuantizedTensor:
    if choice.activations == "fp8" and isinstance(x, torch.Tensor):
        return quantize(x, "fp8_e4m3", activation_group_size(weight.format, weight.group_size))
    return x


def run(operands: Operands, choice: KernelChoice) -> torch.Tensor:
    x, weight, group_sizes, bias, dtype, _, gate = operands
    kernel, empty = KERNELS[choice.name], x.shape[0] == 0 or weight.shape.numel() == 0
    multiple = None if empty else kernel.epilogue_multiple
    if gate is not None and (multiple is None or weight.shape[-2] % multiple):
        return gate(run(operands._replace(gate=None), choice))
    if bias is not None and group_sizes is not None and multiple is None:
        return add_bias_by_group(run(operands._replace(bias=None), choice), bias, group_sizes)
    if empty:
        if group_sizes is not None:
            group_ends(group_sizes, x.shape[0])  # still reports bad sizes
        zeros = torch.zeros(x.shape[0], weight.shape[-2], dtype=dtype, device=x.device)
        return zeros if bias is None else zeros + bias
    rounded = quantize_input(choice, x, weight)
    return kernel.run(operands if rounded is x else operands._replace(x=rounded))


def add_bias_by_group(y: torch.Tensor, bias: torch.Tensor, group_sizes: torch.Tensor) -> torch.Tensor:
    group_of_row = torch.searchsorted(
        group_sizes.cumsum(0), torch.arange(y.shape[0], device=y.device), right=True
    )
    return y + torch.nn.functional.pad(bias.to(y.dtype), (0, 0, 0, 1))[group_of_row]


def multiply(operands: Operands, method: Method) -> torch.Tensor:
    x, weight, group_sizes, bias, dtype, *_ = operands
    if isinstance(x, torch.Tensor) and (is_traced(x) or needs_gradient(x, bias)):
        return _multiply_op(x, bias, group_sizes, *weight_arguments(weight), *method)
    if bias is not None and needs_gradient(bias):
        return multiply(operands._replace(bias=None), method) + bias
    return run(operands, choose_for(weight, dtype, x.shape[0], method))


def weight_arguments(weight: QuantizedTensor) -> tuple[torch.Tensor, torch.Tensor, str, str]:
    """As a registered op can take them."""
    size = weight.group_size
    size = operator.index(size) if isinstance(size, int) else size  # the compiler may have made it symbolic
    return weight.codes, weight.scales, weight.format, f"{size}"


def weight_of(
    codes: torch.Tensor, scales: torch.Tensor, format: str, group_size: str, k: int
) -> QuantizedTensor:
    return QuantizedTensor(
        codes, scales, format, torch.Size((*codes.shape[:-1], k)), group_size_from_text(group_size)
    )


def _multiply(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    group_sizes: torch.Tensor | None,
    codes: torch.Tensor,
    scales: torch.Tensor,
    format: str,
    group_size: str,
    activations: str,
    kernel: str,
    fast_accum: bool,
) -> torch.Tensor:
    weight = weight_of(codes, scales, format, group_size, x.shape[1])
    choice = choose_for(weight, x.dtype, len(x), Method(activations, kernel, fast_accum))
    return run(Operands(x, weight, group_sizes, bias, x.dtype), choice)


def _input_gradient(
    gradient: torch.Tensor,
    k: int,
    group_sizes: torch.Tensor | None,
    codes: torch.Tensor,
    scales: torch.Tensor,
    format: str,
    group_size: str,
) -> torch.Tensor:
    return input_gradient(gradient, weight_of(codes, scales, format, group_size, k), group_sizes)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(inputs[2])  # the group sizes
    # Not by save_for_backward: checkpointing compares those tensors' shapes, which ZeRO-3 changes.
    ctx.k, ctx.weight = inputs[0].shape[1], inputs[3:7]


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """Straight through the rounding of activations."""
    for_x, for_bias, *others = ctx.needs_input_grad
    of_x = _input_gradient_op(gradient, ctx.k, *ctx.saved_tensors, *ctx.weight) if for_x else None
    return of_x, gradient.sum(0) if for_bias else None, *(None for _ in others)


def _double_backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    product = _multiply_op(gradient, None, *ctx.saved_tensors, *ctx.weight, *Method("unquantized"))
    return product, *(None for _ in ctx.needs_input_grad[1:])


_multiply_op = differentiable(
    "multiply",
    _multiply,
    lambda x, bias, sizes, codes, *_: x.new_empty(x.shape[0], codes.shape[-2]),
    _remember,
    _backward,
)
_input_gradient_op = differentiable(
    "input_gradient",
    _input_gradient,
    lambda gradient, k, *_: gradient.new_empty(gradient.shape[0], k),
    _remember,
    _double_backward,
)
