"""The weight-only GEMM for Hopper, in csrc/gemm/weight_only_sm90."""

from collections.abc import Sequence
from functools import lru_cache, partial

import torch

from ....op_builder.all_ops import WideningWgmmaBuilder
from ...runtime import address, launch
from ..plan import GemmPlan, Operands, Problem
from . import fp8_sm90, mixed_input, weight_only
from .heuristics import WgmmaTiling, wgmma_tiling
from .launcher import launch_gemm

MIN_CONVERTED_M = 640  # of a group. Fewer rows do not pay for a pass over the weight; fitted on an H100.

_tiling = lru_cache(maxsize=4096)(partial(wgmma_tiling, starts_early=True))


def unsupported_reason(problem: Problem) -> str | None:
    if problem.shape[-2] % 2:
        return "needs an even number of outputs"
    return weight_only.unsupported_reason(problem)


def max_unquantized_m(problem: Problem) -> int | None:
    """The M beyond which quantizing the activations pays. None if it never does, or no FP8 kernel fits."""
    if mixed_input.unsupported_reason(problem) is None:
        return mixed_input.max_unquantized_m(problem)
    if mixed_input.unsupported_by_conversion(problem) is None:  # nvfp4
        limit = mixed_input.max_unquantized_m(problem)
        return limit and max(limit, MIN_CONVERTED_M * problem.groups)
    if fp8_sm90.promoting_unsupported_reason(problem):
        return None
    if unsupported_reason(problem):
        return 0
    if problem.groups > 1:
        return 48 * problem.groups
    return 80 if problem.shape[-2] > 2048 else 128  # the FP8 kernel does not split K to fill the card


def max_m(problem: Problem) -> int | None:
    limit, (n, k) = max_unquantized_m(problem), problem.shape[-2:]
    if problem.groups > 1:
        return limit
    if limit is None and problem.activations == "auto":  # a small weight is soon dequantized into memory
        limit = max(768, n * k // 4096)
    return min(limit or weight_only.MAX_DENSE_M, weight_only.MAX_DENSE_M)


def run(plan: GemmPlan, operands: Operands, awaits_sizes: bool = False) -> torch.Tensor:
    """With `awaits_sizes` it may start early even though the kernel before it writes the group sizes."""
    workspace, options = _workspace(plan.tiling, operands), (operands.weight.format, plan.starts_early)
    tiling = *plan.tiling, workspace.data_ptr(), (awaits_sizes, 0, 1)
    return launch_gemm(plan, operands, "gemm", *options, tiling=tiling)


def run_together(
    gemms: Sequence[tuple[GemmPlan, Operands]], residual: torch.Tensor | None = None, scale: float = 1
) -> list[torch.Tensor]:
    """Up to four dense GEMMs of one `x`, by weights of one kind, in one early launch. All is aligned.

    The output of a single GEMM, times `scale`, can be added to a `residual`.
    """
    x, first, *_ = operands = gemms[0][1]
    assert isinstance(x, torch.Tensor)
    outputs, arguments = [x.new_empty(len(x), each.weight.shape[0]) for _, each in gemms], []
    for (plan, (_, q, _, bias, _)), out in zip(gemms, outputs, strict=True):
        tensors = map(address, (x, None, q.codes, q.scales, bias, out, None))
        arguments.append(((*tensors, False), plan.sizes))
    shape = sum(out.shape[1] for out in outputs), x.shape[1]
    tiling = _tiling(Problem(first.format, first.group_size, shape, x.dtype, x.device, "unquantized"), len(x))
    workspace = _workspace(tiling, operands)
    fields = *tiling, workspace.data_ptr(), (False, address(residual), scale)
    launch(WideningWgmmaBuilder, "gemms", x.device, first.format, arguments, fields)
    return outputs


def _workspace(tiling: WgmmaTiling, operands: Operands) -> torch.Tensor:
    tile_m, consumers, max_splits, blocks = tiling
    return operands.weight.codes.new_empty(blocks * (2048 + 256 * consumers * tile_m) * (max_splits > 1))
