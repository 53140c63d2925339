"""GEMMs that dequantize the weight and leave the multiplying to PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from .launch import aligned
from .problem import Operands, Problem
from .quantizer import dequantize, selective_dequantize
from .routing import group_ends
from .tensor import QuantizedTensor

MAX_GROUPED_MM_GROUPS = 1023


def matmul_objection(problem: Problem) -> str | None:
    if problem.device.type != "cuda":
        return "needs a GPU"
    return grouped_mm_objection(problem.shape, problem.dtype) if len(problem.shape) == 3 else None


def grouped_mm_objection(shape: tuple[int, ...], dtype: torch.dtype) -> str | None:
    experts, features, depth = shape
    if dtype != torch.bfloat16:
        return "multiplies experts in bf16 only"
    if features % 8 or depth % 8 or experts > MAX_GROUPED_MM_GROUPS:
        return f"needs expert sizes in multiples of 8, and at most {MAX_GROUPED_MM_GROUPS} experts"
    return None


def run_matmul(operands: Operands) -> torch.Tensor:
    """One dequantization and one matmul. Group sizes stay on the device."""
    x, weight, group_sizes, bias, dtype, _ = operands
    x = _as_float(x, dtype)
    if group_sizes is None:
        return F.linear(x, dequantize(weight, dtype), bias)
    ends = group_ends(group_sizes, len(x))
    if len(x) >= weight.shape[0]:
        return grouped_mm(x, dequantize(weight, dtype), ends)
    # No more experts than rows can be in use. Empty groups fill up the selection, and add no rows.
    chosen = (group_sizes <= 0).argsort(stable=True)[: len(x)].sort().values
    return grouped_mm(x, selective_dequantize(weight, chosen, dtype), ends[chosen])


def run_loop(operands: Operands) -> torch.Tensor:
    """The reference, and the CPU back end: an expert at a time, with the group sizes read on the host."""
    x, weight, group_sizes, bias, dtype, _ = operands
    working = dtype if weight.codes.is_cuda else torch.float32
    x = _as_float(x, working)
    if group_sizes is None:
        return F.linear(x, dequantize(weight, working), None if bias is None else bias.to(working)).to(dtype)
    return loop_mm(x, _expert_reader(weight, working), group_sizes, weight.shape[1]).to(dtype)


def input_gradient(
    gradient: torch.Tensor, weight: QuantizedTensor, group_sizes: torch.Tensor | None
) -> torch.Tensor:
    if group_sizes is None:
        return gradient @ dequantize(weight, gradient.dtype)
    read = _expert_reader(weight, gradient.dtype)
    return loop_mm(gradient, lambda expert: read(expert).T, group_sizes, weight.shape[2])


def unquantized_grouped_gemm(
    x: torch.Tensor, weight: torch.Tensor, group_sizes: torch.Tensor
) -> torch.Tensor:
    """For an expert weight that stays as it is while its neighbour is quantized."""
    needs_gradient = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    if x.is_cuda and len(x) and not needs_gradient and grouped_mm_objection(weight.shape, x.dtype) is None:
        return grouped_mm(x, weight, group_ends(group_sizes, len(x)))
    return loop_mm(x, weight.__getitem__, group_sizes, weight.shape[1])


def grouped_mm(x: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    trailing = torch.arange(len(x), device=x.device) >= ends[-1]
    return F.grouped_mm(aligned(x), weights.mT, offs=ends).masked_fill_(trailing[:, None], 0)


def loop_mm(
    x: torch.Tensor, weight_of: Callable[[int], torch.Tensor], group_sizes: torch.Tensor, features: int
) -> torch.Tensor:
    out = x.new_zeros(len(x), features)
    start = 0
    for expert, end in enumerate(group_ends(group_sizes, len(x)).tolist()):
        if end > start:
            out[start:end] = F.linear(x[start:end], weight_of(expert))
        start = end
    return out


def _expert_reader(weight: QuantizedTensor, dtype: torch.dtype) -> Callable[[int], torch.Tensor]:
    experts = torch.arange(weight.shape[0], device=weight.device)
    return lambda expert: selective_dequantize(weight, experts[expert], dtype)


def _as_float(x: torch.Tensor | QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    return dequantize(x, dtype) if isinstance(x, QuantizedTensor) else x.to(dtype)
