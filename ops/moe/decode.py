"""An MoE layer for a few tokens, in three launches: each slot is a row of its own, and none is sorted.

The GPU is done sooner than Python, so this makes one scratch tensor and switches device once.
"""

import torch

from ...op_builder.all_ops import RoutingBuilder, WideningGemmBuilder
from ..gemm import GatedActivation, PackedWeight
from ..runtime import address, aligned, integers, launch_all, typed

MAX_SLOTS = 32


def try_unsorted(
    x: torch.Tensor,
    weights: torch.Tensor,
    up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    ids: torch.Tensor,
    up: PackedWeight,
    down: PackedWeight,
    activation: GatedActivation,
) -> torch.Tensor | None:
    """Runs the layer without sorting its tokens.

    None if there are too many slots, or if either GEMM's kernel or activation order needs sorted rows.
    """
    (tokens, top_k), slots, (experts, width, intermediate) = ids.shape, ids.numel(), down.q.shape
    # Without the sort, an expert that two tokens chose is read twice.
    if not 0 < slots <= MAX_SLOTS or (tokens > 1 and 2 * slots > experts):
        return None
    if up.q.perm is not None or down.q.perm is not None:
        return None
    up_plan, down_plan = up.plan(x, slots, activation, slots // x.shape[0]), down.plan(x, slots, None, 1)
    if not (up_plan.kernel.builder is down_plan.kernel.builder is WideningGemmBuilder):
        return None

    x, up_codes, down_codes = aligned(x), aligned(up.q.codes), aligned(down.q.codes)
    ids, weights = ids.contiguous(), weights.contiguous()
    scratch, out = x.new_empty(slots * (intermediate + width)), x.new_empty(tokens, width)
    hidden, routing = scratch.data_ptr(), integers(ids)
    rows = hidden + 2 * slots * intermediate
    first = x.data_ptr(), 0, up_codes.data_ptr(), up.q.scales.data_ptr(), address(up_bias), hidden, *routing
    second = hidden, 0, down_codes.data_ptr(), down.q.scales.data_ptr(), address(down_bias), rows, *routing
    launch_all(
        x.device,
        (WideningGemmBuilder, "gemm", (up.q.format, first, up_plan.sizes, up_plan.tiling)),
        (WideningGemmBuilder, "gemm", (down.q.format, second, down_plan.sizes, down_plan.tiling)),
        (
            RoutingBuilder,
            "combine",
            (rows, *typed(out), *routing, experts, *typed(weights), tokens, top_k, width),
        ),
    )
    return out
