"""An MoE layer for a few tokens, in three launches: each slot is a row of its own, and none is sorted.

A weight in activation order adds one, which permutes its input. The GPU is done sooner than Python, so
this makes one scratch tensor and switches device once.
"""

import torch

from ...op_builder.all_ops import RoutingBuilder, WideningGemmBuilder
from ...op_builder.builder import CUDAOpBuilder
from ..gemm import GatedActivation, PackedWeight, activation_order
from ..runtime import address, aligned, integers, is_hopper, launch_all, typed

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
    is_permuted = up.q.perm is not None or down.q.perm is not None
    if is_permuted and (width % 8 or max(x.shape[1], intermediate) > activation_order.MAX_K):
        return None
    copies = slots // x.shape[0]  # of each row of x; permuting it makes them
    up_plan = up.plan(x, slots, activation, copies if up.q.perm is None else 1)
    down_plan = down.plan(x, slots, None, 1)
    if not (up_plan.kernel.builder is down_plan.kernel.builder is WideningGemmBuilder):
        return None

    x, ids, weights = aligned(x), ids.contiguous(), weights.contiguous()
    codes = aligned(up.q.codes), aligned(down.q.codes)
    perms = [None if q.perm is None else aligned(q.perm) for q in (up.q, down.q)]
    scratch = x.new_empty(slots * (intermediate + width + max(intermediate, x.shape[1]) * is_permuted))
    hidden, out = scratch.data_ptr(), x.new_empty(tokens, width)
    rows = hidden + 2 * slots * intermediate
    permuted, routing = rows + 2 * slots * width, integers(ids)
    gemms = (
        (up, up_plan, up_bias, x.data_ptr(), copies, hidden),
        (down, down_plan, down_bias, hidden, 1, rows),
    )

    calls: list[tuple[type[CUDAOpBuilder], str, tuple[object, ...]]] = []
    for (weight, plan, bias, source, repeats, target), own_codes, perm in zip(
        gemms, codes, perms, strict=True
    ):
        if perm is not None:
            arguments = activation_order.kernel_arguments(source, permuted, slots, perm, ids, repeats)
            calls.append((RoutingBuilder, "permute_columns", arguments))
            source = permuted
        tensors = source, 0, own_codes.data_ptr(), weight.q.scales.data_ptr(), address(bias), target, *routing
        options = weight.q.format, perm is not None and is_hopper(x.device)
        calls.append((WideningGemmBuilder, "gemm", (*options, tensors, plan.sizes, plan.tiling)))
    combine = rows, *typed(out), *routing, experts, *typed(weights), tokens, top_k, width
    launch_all(x.device, *calls, (RoutingBuilder, "combine", combine))
    return out
