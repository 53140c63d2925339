"""Matmuls by a frozen, quantized weight, and their gradients."""

from dataclasses import dataclass
from typing import Any

import torch

from ..quant import QuantizedTensor, check_quantized
from ..runtime import check_device, is_traced, needs_gradient, register_op
from .activations import Activation, GatedActivation
from .inputs import Input, quantize_input
from .kernels import input_gradient, plan_gemm
from .plan import MAX_ROWS, GemmPlan, Operands
from .weight import Weight


@dataclass
class PackedWeight(Weight):
    """A quantized weight, and the options of its GEMMs.

    Its kernel adds the bias and applies a gated activation. A call that autograd or the compiler records
    takes these as separate steps, but for a Linear layer's bias.
    """

    q: QuantizedTensor
    activations: str = "auto"
    kernel: str = "auto"
    fast_accum: bool = True

    @property
    def shape(self) -> torch.Size:
        return self.q.shape

    def plan(self, x: Input, m: int, activation: Activation | None = None, top_k: int = 0) -> GemmPlan:
        """The plan for `m` rows like those of `x`. With a `top_k`, they are unsorted slots."""
        q, scales_per_token = self.q, 0 if isinstance(x, torch.Tensor) else x.scales.shape[1]
        problem = q.format, q.group_size, q.shape, x.dtype, x.device, self.activations, self.fast_accum
        return plan_gemm(problem, m, self.kernel, q.scale_row, scales_per_token, activation, top_k)

    def check(self, x: Input) -> None:
        """Checks that `x` [M, K] fits the weight, which the kernels trust."""
        q, (m, k) = self.q, x.shape
        check_quantized("q", q)
        check_device("x", x.device, q.codes.device)
        if k != q.shape[-1]:
            raise ValueError(f"x has {k} values in a row, but q takes {q.shape[-1]} inputs (its last axis)")
        if m > MAX_ROWS:
            raise ValueError(f"x has more than {MAX_ROWS} rows; split it")

    def gemm(self, x: Input, group_sizes: torch.Tensor | None) -> torch.Tensor:
        return self.matmul(x, group_sizes)

    def matmul(
        self,
        x: Input,
        group_sizes: torch.Tensor | None = None,
        *,
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
        starts_early: bool = False,
    ) -> torch.Tensor:
        is_recorded = needs_gradient(x, bias) or (isinstance(x, torch.Tensor) and is_traced(x))
        has_epilogue = activation is not None or (bias is not None and group_sizes is not None)
        if has_epilogue and (is_recorded or not isinstance(activation, GatedActivation | None)):
            return super().matmul(x, group_sizes, bias=bias, activation=activation)
        self.check(x)
        bias = None if bias is None else bias.to(x.dtype).contiguous()
        if is_recorded:
            return _matmul(x, bias, group_sizes, self)
        plan = self.plan(x, x.shape[0], activation)
        plan = plan._replace(starts_early=True) if starts_early else plan
        return plan.run(Operands(x, self.q, group_sizes, bias))

    def input_gradient(self, gradient: torch.Tensor, group_sizes: torch.Tensor | None) -> torch.Tensor:
        """`gradient @ weight`, which is the gradient of `gemm`'s input."""
        return _input_gradient(gradient, None, group_sizes, self)

    def prepare_input(self, x: Input, m: int) -> Input:
        """`x` in FP8, if a GEMM of `m` copies of its rows would quantize them, and not permute them first."""
        layout = self.plan(x, m).input_layout
        return x if layout is None or self.q.perm is not None else quantize_input(x, layout)


def _save(ctx: Any, x: Input, bias: object, group_sizes: torch.Tensor | None, weight: PackedWeight) -> None:
    ctx.save_for_backward(group_sizes)
    ctx.q = weight.q  # not by save_for_backward: checkpointing compares those shapes, which ZeRO-3 changes


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """Straight through the quantizing of `x`."""
    (for_x, for_bias, *_), (group_sizes,) = ctx.needs_input_grad, ctx.saved_tensors
    grad_x = PackedWeight(ctx.q).input_gradient(gradient, group_sizes) if for_x else None
    return grad_x, gradient.sum(0) if for_bias else None


def _double_backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor]:
    return (PackedWeight(ctx.q, "unquantized").matmul(gradient, *ctx.saved_tensors),)


@register_op("matmul", lambda x, *rest: x.new_empty(x.shape[0], rest[2].shape[-2]), _save, _backward)
def _matmul(
    x: torch.Tensor, bias: torch.Tensor | None, group_sizes: torch.Tensor | None, weight: PackedWeight
) -> torch.Tensor:
    return weight.plan(x, x.shape[0]).run(Operands(x, weight.q, group_sizes, bias))


@register_op(
    "input_gradient", lambda y, *rest: y.new_empty(y.shape[0], rest[2].shape[-1]), _save, _double_backward
)
def _input_gradient(
    gradient: torch.Tensor, bias: torch.Tensor | None, group_sizes: torch.Tensor | None, weight: PackedWeight
) -> torch.Tensor:
    return input_gradient(gradient, weight.q, group_sizes)
