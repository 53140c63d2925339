"""Matmuls by a weight that is being trained: the forward GEMM and those of both gradients, all in FP8.

Every operand is E4M3, with one scale along the whole of its GEMM's K.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ...op_builder.all_ops import Fp8CastBuilder, Fp8GemmBuilder
from .. import runtime
from ..quant import QuantizedTensor, dequantize, quantize
from ..runtime import needs_gradient
from .fp8_cast import CHUNK, Chunks, Transposed, cast_matrices, cast_rows, cut_into_chunks
from .inputs import Input, InputLayout, quantize_input
from .kernels import run_ragged
from .packed import PackedWeight
from .weight import Weight

BUILDERS = Fp8CastBuilder, Fp8GemmBuilder  # beyond the quantizer and the routing
MULTIPLE = 16  # of a weight's inputs and outputs


def unsupported_device(dtype: torch.dtype, device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    if not runtime.is_hopper(device):
        return "needs a Hopper GPU"
    return "needs bf16 or fp16 activations" if dtype == torch.float32 else None


def unsupported_shape(shape: tuple[int, ...]) -> str | None:
    fits = all(shape) and shape[-1] % MULTIPLE == 0 and shape[-2] % MULTIPLE == 0
    return None if fits else f"needs inputs and outputs in multiples of {MULTIPLE}"


@dataclass
class TrainedWeight(Weight):
    """Unquantized values, which are quantized to FP8 for each GEMM."""

    values: torch.Tensor  # the parameter itself: a view would keep what ZeRO-3 has gathered
    transposed: bool = False  # whether they lie [experts, K, N]
    # Given an empty list, a forward pass leaves in it the FP8 copy that its backward pass takes out.
    kept: list[QuantizedTensor] | None = None

    @property
    def shape(self) -> torch.Size:
        return (self.values.mT if self.transposed else self.values).shape

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def gemm(self, x: Input, group_sizes: torch.Tensor | None) -> Any:
        shape, sizes = self.shape, None if group_sizes is None else group_sizes.contiguous()
        if x.shape[1:] != shape[-1:] or shape[:-2] != (() if sizes is None else sizes.shape):
            raise ValueError(f"x has shape {list(x.shape)}, and the weight {list(shape)}, which do not fit")
        if reason := unsupported_device(x.dtype, x.device) or unsupported_shape(shape):
            raise ValueError(f"training in FP8 {reason}")
        return _Fp8Gemm.apply(x, self.values, self, sizes, needs_gradient(self.values))

    def in_fp8(self, dtype: torch.dtype, transposed: bool) -> QuantizedTensor:
        """The values as they lie, or `transposed`."""
        values = self.values.detach().to(dtype)
        return cast_matrices(values, both=False)[1] if transposed else quantize(values, "fp8_e4m3")


class _Fp8Gemm(torch.autograd.Function):
    """The FP8 GEMM with its gradients.

    For the backward pass it keeps a byte for each value of `x`, and of the weight if asked to.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Any, values: Any, weight: TrainedWeight, sizes: Any, trains: bool
    ) -> torch.Tensor:
        # Not by save_for_backward: checkpointing compares those tensors' shapes, which ZeRO-3 changes.
        ctx.weight = weight
        if trains:
            chunks = cut_into_chunks(sizes, len(x), x.device)
            x, transposed = cast_rows(x, chunks)
            ctx.save_for_backward(sizes, *chunks, *transposed)
        else:
            x = quantize_input(x, InputLayout())
            ctx.save_for_backward(sizes)
        if weight.kept == [] and ctx.needs_input_grad[0]:
            both: Any = cast_matrices(values.detach().to(x.dtype), both=True)
            weight.kept.append(both[not weight.transposed])
            return _gemm(x, both[weight.transposed], sizes)
        return _gemm(x, weight.in_fp8(x.dtype, weight.transposed), sizes)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Any) -> tuple[torch.Tensor | None, ...]:
        (sizes, *saved), weight, dtype = ctx.saved_tensors, ctx.weight, gradient.dtype
        grad_x = grad_weight = None
        if saved:
            chunks, inputs = Chunks(*saved[:2]), Transposed(*saved[2:])
            gradient, outputs = cast_rows(gradient, chunks)
            left, right = (inputs, outputs) if weight.transposed else (outputs, inputs)
            grad_weight = weight_gradient(left, right, chunks, dtype)
            grad_weight = grad_weight[0] if sizes is None else grad_weight
            del outputs, left, right
        if ctx.needs_input_grad[0]:
            gradient = quantize_input(gradient, InputLayout())
            q = weight.kept.pop() if weight.kept else weight.in_fp8(dtype, not weight.transposed)
            grad_x = _gemm(gradient, q, sizes)
        return grad_x, grad_weight, None, None, None


def _gemm(x: Input, q: QuantizedTensor, sizes: torch.Tensor | None) -> torch.Tensor:
    return PackedWeight(q, "fp8").matmul(x, sizes)


def weight_gradient(left: Transposed, right: Transposed, chunks: Chunks, dtype: torch.dtype) -> torch.Tensor:
    """[groups, left's columns, right's]: each group's sum over its own rows, of which it may have none."""
    out = left.codes.new_empty(*left.scales.shape, right.scales.shape[1], dtype=dtype)
    if out.is_cuda:
        run_ragged(left, right, chunks.firsts, out)
        return out

    def values(side: Transposed, group: int, own: slice) -> torch.Tensor:
        codes = side.codes[own].transpose(0, 1).reshape(-1, (own.stop - own.start) * CHUNK)
        return dequantize(QuantizedTensor.from_codes(codes, side.scales[group], "fp8", "row"), torch.float32)

    for group, own in enumerate(slice(*ends) for ends in pairwise(chunks.firsts.tolist())):
        out[group] = values(left, group, own) @ values(right, group, own).T
    return out
