"""Multiplying by a weight that is being trained: the product and both its gradients, all in FP8.

Every operand is E4M3, with one scale along the whole of the axis that its product reduces.
"""

from itertools import pairwise
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ...op_builder.all_ops import Fp8CastBuilder, Fp8GemmBuilder
from .. import runtime
from ..quant import QuantizedTensor, dequantize, quantize
from ..runtime import needs_gradient
from . import packed
from .fp8_cast import CHUNK, Chunks, Transposed, cast_matrices, cast_rows, cut_into_chunks
from .kernels import Method, Operands, choose_for, fp8_sm90
from .weight import TrainedWeight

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


@torch.compiler.disable  # type: ignore[untyped-decorator]
def multiply(x: torch.Tensor, weight: TrainedWeight, group_sizes: torch.Tensor | None = None) -> torch.Tensor:
    """As `linear`, or with sizes `grouped_gemm`, for `x` [rows, in]."""
    shape, axes = weight.shape, 2 if group_sizes is None else 3
    if len(shape) != axes or x.shape[1:] != shape[-1:] or (axes == 3 and len(group_sizes) != shape[0]):  # type: ignore[arg-type]
        raise ValueError(f"x has shape {list(x.shape)}, and the weight {list(shape)}, which do not fit")
    if unsupported_reason := unsupported_device(x.dtype, x.device) or unsupported_shape(shape):
        raise ValueError(f"training in FP8 {unsupported_reason}")
    sizes = None if group_sizes is None else group_sizes.contiguous()
    y: torch.Tensor = _Matmul.apply(x, weight.values, weight, sizes, needs_gradient(weight.values))
    return y


class _Matmul(torch.autograd.Function):
    """For the backward pass it keeps a byte for each value of `x`, and of the weight if asked to."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        values: torch.Tensor,
        weight: TrainedWeight,
        sizes: torch.Tensor | None,
        trains: bool,
    ) -> torch.Tensor:
        # Not by save_for_backward: checkpointing compares those tensors' shapes, which ZeRO-3 changes.
        ctx.weight = weight
        if trains:
            chunks = cut_into_chunks(sizes, len(x), x.device)
            rounded, transposed = cast_rows(x, chunks)
            ctx.save_for_backward(sizes, *chunks, *transposed)
        else:
            rounded = quantize(x, "fp8_e4m3")
            ctx.save_for_backward(sizes)
        if weight.kept == [] and ctx.needs_input_grad[0]:
            both: Any = cast_matrices(values.detach().to(x.dtype), both=True)
            weight.kept.append(both[not weight.transposed])
            return _product(rounded, both[weight.transposed], sizes, x.dtype)
        return _product(rounded, _rounded_weight(weight, x.dtype, weight.transposed), sizes, x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (sizes, *saved), weight, dtype = ctx.saved_tensors, ctx.weight, gradient.dtype
        of_x = of_weight = None
        if saved:
            chunks, inputs = Chunks(*saved[:2]), Transposed(*saved[2:])
            rounded, outputs = cast_rows(gradient, chunks)
            left, right = (inputs, outputs) if weight.transposed else (outputs, inputs)
            of_weight = weight_gradient(left, right, chunks, dtype)
            of_weight = of_weight[0] if sizes is None else of_weight
            del outputs, left, right
        else:
            rounded = quantize(gradient, "fp8_e4m3")
        if ctx.needs_input_grad[0]:
            q = weight.kept.pop() if weight.kept else _rounded_weight(weight, dtype, not weight.transposed)
            of_x = _product(rounded, q, sizes, dtype)
        return of_x, of_weight, None, None, None


def weight_gradient(left: Transposed, right: Transposed, chunks: Chunks, dtype: torch.dtype) -> torch.Tensor:
    """[groups, left's columns, right's]: each group's sum over its own rows, of which it may have none."""
    out = left.codes.new_empty(*left.scales.shape, right.scales.shape[1], dtype=dtype)
    if out.is_cuda:
        fp8_sm90.run_ragged(*left, *right, chunks.firsts, out)
        return out

    def values(side: Transposed, group: int, own: slice) -> torch.Tensor:
        codes = side.codes[own].transpose(0, 1).reshape(-1, (own.stop - own.start) * CHUNK)
        return dequantize(QuantizedTensor.from_codes(codes, side.scales[group], "fp8", "row"), torch.float32)

    for group, own in enumerate(slice(*ends) for ends in pairwise(chunks.firsts.tolist())):
        out[group] = values(left, group, own) @ values(right, group, own).T
    return out


def _rounded_weight(weight: TrainedWeight, dtype: torch.dtype, transposed: bool) -> QuantizedTensor:
    """The values as they lie, or `transposed`."""
    values = weight.values.detach().to(dtype)
    return cast_matrices(values, both=False)[1] if transposed else quantize(values, "fp8_e4m3")


def _product(
    x: QuantizedTensor, weight: QuantizedTensor, sizes: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    choice = choose_for(weight, dtype, x.shape[0], Method("fp8"))
    return packed.run(Operands(x, weight, sizes, None, dtype), choice)
