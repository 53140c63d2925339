"""Matrices that read the same batch of tokens, in one early launch of csrc/gemm/weight_only_sm90.

It is for more tokens than the decode GEMM takes, while a launch's start and end outweigh its arithmetic.
"""

from collections.abc import Sequence

import torch

from .. import runtime
from ..gemm import PackedWeight
from ..gemm.kernels import weight_only_sm90
from ..gemm.plan import Operands
from ..quant import QuantizedTensor
from ..runtime import aligned
from .gemv import Gemv, reference
from .norm import has_kernel
from .operands import Matrix
from .residual import Residual

MAX_TOKENS = 256
LAUNCH_FLOPS = 3e9  # of a GEMM in which FP8 activations save the time of one short launch


def takes_batch(x: torch.Tensor, matrices: Sequence[Matrix]) -> bool:
    """Whether `batch_linear` can multiply by matrices of one kind, and beats a GEMM for each."""
    weights = [q for q, _, adapter in matrices if isinstance(q, QuantizedTensor) and not adapter]
    if len(weights) < len(matrices) or len(x) > MAX_TOKENS or not _has_batch_kernel(x):
        return False
    if any(q.shape[0] % 2 for q in weights):
        return False
    flops = 2 * x.numel() * sum(q.shape[0] for q in weights)
    is_short = flops <= LAUNCH_FLOPS * (2 * len(weights) - 1)  # a GEMM counts twice, and quantizing `x` once
    return is_short or all(PackedWeight(q).plan(x, len(x)).input_layout is None for q in weights)


def batch_linear(
    x: torch.Tensor, matrices: Sequence[Matrix], residual: Residual | None = None
) -> list[torch.Tensor]:
    """A residual is for a single matrix, and has no gate."""
    if not _has_batch_kernel(x):
        return [reference(Gemv(x, [matrix], x.dtype, residual=residual)) for matrix in matrices]
    x, gemms = aligned(x), []
    for q, bias, _ in matrices:
        assert isinstance(q, QuantizedTensor)
        plan = PackedWeight(q, "unquantized", "widening_wgmma").plan(x, len(x))
        gemms.append((plan, Operands(x, q, bias=bias)))
    addend = (aligned(residual.values), residual.scale) if residual else ()
    return weight_only_sm90.run_together(gemms, *addend)


def _has_batch_kernel(x: torch.Tensor) -> bool:
    return has_kernel(x) and runtime.is_hopper(x.device)
