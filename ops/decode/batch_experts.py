"""A layer of experts for a batch of tokens, in four early launches: dispatch, two grouped GEMMs and combine.

It is for so many tokens that they share experts, while a launch's latency still outweighs its arithmetic.
"""

from typing import Any

import torch

from ...op_builder.all_ops import DecodeBuilder, RoutingBuilder, WideningWgmmaBuilder
from ..gemm import GatedActivation, PackedWeight
from ..gemm.kernels import weight_only_sm90
from ..gemm.plan import Operands
from ..quant import QuantizedTensor
from ..runtime import address, aligned, integers, launch, typed
from .gemv import experts
from .norm import Norm, has_kernel, norm_arguments
from .operands import Matrix
from .residual import Residual

MAX_SLOTS = 1024  # each is compared with all the others, and beyond this `ops.moe` is as fast


def takes_experts(x: torch.Tensor, up: Matrix, down: Matrix, activation: GatedActivation, top_k: int) -> bool:
    """Whether `batch_experts` has the GEMMs that `ops.moe` would choose."""
    slots = len(x) * top_k
    if slots > MAX_SLOTS or up.adapter or down.adapter:
        return False
    first, second = _packed(up).plan(x, slots, activation), _packed(down).plan(x, slots)
    return first.kernel.builder is second.kernel.builder is WideningWgmmaBuilder and first.fuses_activation


def batch_experts(
    x: torch.Tensor,
    up: Matrix,
    down: Matrix,
    activation: GatedActivation,
    ids: torch.Tensor,
    weights: torch.Tensor,
    norm: Norm | None = None,
    residual: Residual | None = None,  # without a gate
) -> torch.Tensor:
    """What `experts` computes."""
    if not has_kernel(x):
        return experts(x, up, down, activation, ids, weights, norm, residual)
    x, slots, count = aligned(x), ids.numel(), up.values.shape[0]
    rows, out = x.new_empty(slots, x.shape[1]), x.new_empty(len(x), down.values.shape[1])
    row_of_slot, group_sizes = torch.empty_like(ids), ids.new_empty(count)
    routes = *map(address, (ids, row_of_slot, group_sizes)), ids.shape[1], count
    launch(DecodeBuilder, "dispatch", x.device, (norm_arguments(x, rows, norm), *routes))
    hidden = _multiply(rows, up, group_sizes, activation, awaits_sizes=True)
    rows = _multiply(hidden, down, group_sizes, None, awaits_sizes=False)
    before, scale = (aligned(residual.values), residual.scale) if residual else (None, 1)
    arguments = rows.data_ptr(), *typed(out), *integers(row_of_slot), 0, *typed(weights), *ids.shape
    launch(RoutingBuilder, "combine", x.device, *arguments, out.shape[1], address(before), scale)
    return out


def _multiply(
    rows: torch.Tensor,
    matrix: Matrix,
    sizes: torch.Tensor,
    activation: GatedActivation | None,
    awaits_sizes: bool,
) -> torch.Tensor:
    weight = _packed(matrix, "unquantized", "widening_wgmma")
    plan = weight.plan(rows, len(rows), activation)._replace(starts_early=True)
    return weight_only_sm90.run(plan, Operands(rows, weight.q, sizes, matrix.bias), awaits_sizes)


def _packed(matrix: Matrix, *options: Any) -> PackedWeight:
    assert isinstance(matrix.values, QuantizedTensor)
    return PackedWeight(matrix.values, *options)
