"""Quantizes one weight, and measures what that cost."""

from typing import NamedTuple

import torch

from ... import ops
from ...ops.quant import lies_along_a_row, quantize_with_searched_scales
from ..config import Scheme
from ..planning import Step

CHUNK_VALUES = 1 << 25  # bounds the fp32 temporaries


class Quantized(NamedTuple):
    q: ops.QuantizedTensor
    relative_error: float | None = None  # unknown if it was read quantized


def quantize_step(
    step: Step, device: torch.device, calibrated: ops.QuantizedTensor | None = None
) -> Quantized:
    """The weight that the model holds, quantized on `device` unless it is on a GPU already."""
    weight = step.site.stored_view()
    weight = (weight if weight.is_cuda else weight.to(device)).contiguous()
    q = quantize_weight(weight, step.scheme) if calibrated is None else calibrated.to(weight.device)
    return Quantized(q, relative_error(weight, q))


def searches(scheme: Scheme) -> bool:
    """Whether to search for scales: only where that improves a whole model, by benchmarks/perplexity.py.

    It lowers every format's weight error, but that need not reach the output. On Granite it raises the
    perplexity of FP4, and on some text the KL divergence of fp6_e3m2 and of INT4.
    """
    if scheme.weights == "fp8_e4m3":
        return scheme.group_size == "row"
    return scheme.weights == "fp6_e2m3" and lies_along_a_row(scheme.group_size)


def quantize_weight(weight: torch.Tensor, scheme: Scheme) -> ops.QuantizedTensor:
    if searches(scheme):
        return quantize_with_searched_scales(weight, scheme.weights, scheme.group_size)
    return ops.quantize(weight, scheme.weights, scheme.group_size)


def relative_error(weight: torch.Tensor, q: ops.QuantizedTensor) -> float:
    """|q - weight| / |weight|, in the Frobenius norm."""
    squares = torch.zeros(2, dtype=torch.float64, device=weight.device)
    step = max(CHUNK_VALUES * len(weight) // max(weight.numel(), 1), 1)
    for chunk, indexes in zip(
        weight.split(step), torch.arange(len(weight), device=weight.device).split(step), strict=True
    ):
        difference = ops.selective_dequantize(q, indexes, torch.float32).sub_(chunk)
        for i, values in enumerate((difference, chunk)):
            squares[i] += (
                torch.linalg.vector_norm(values, dim=-1, dtype=torch.float32).double().square().sum()
            )
    error, total = squares.tolist()
    return float((error / total) ** 0.5) if total else 0.0
