"""An MoE layer for a few tokens, in three launches: each slot is a row of its own, and none is sorted.

A weight in activation order adds one, which permutes its input. The GPU is done sooner than Python, so
this switches device once, and makes one tensor: the result, and then the scratch space.
"""

import torch

from ...op_builder.all_ops import RoutingBuilder, WideningGemmBuilder
from ...op_builder.builder import CUDAOpBuilder
from ..gemm import GatedActivation, PackedWeight, activation_order
from ..runtime import DTYPE_CODES, address, aligned, integers, is_hopper, launch_all, typed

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
    first, second, (tokens, top_k), (inputs, k) = up.q, down.q, ids.shape, x.shape
    slots, (experts, width, intermediate) = tokens * top_k, second.shape
    # Without the sort, an expert that two tokens chose is read twice.
    if not 0 < slots <= MAX_SLOTS or (tokens > 1 and 2 * slots > experts):
        return None
    is_permuted = first.perm is not None or second.perm is not None
    if is_permuted and (width % 8 or max(k, intermediate) > activation_order.MAX_K):
        return None
    copies = slots // inputs  # of each row of x; permuting it makes them
    up_plan = up.plan(x, slots, activation, copies if first.perm is None else 1)
    down_plan = down.plan(x, slots, None, 1)
    if not (up_plan.kernel.builder is down_plan.kernel.builder is WideningGemmBuilder):
        return None

    x, ids, weights = aligned(x), ids.contiguous(), weights.contiguous()
    result = (tokens * width + 127) // 128 * 128
    out = x.new_empty(result + slots * (intermediate + width + (max(intermediate, k) if is_permuted else 0)))
    start, (routing, is_wide) = out.data_ptr(), integers(ids)
    hidden = start + 2 * result
    rows = hidden + 2 * slots * intermediate
    gemms = (
        (first, aligned(first.codes), up_plan, up_bias, x.data_ptr(), copies, hidden),
        (second, aligned(second.codes), down_plan, down_bias, hidden, 1, rows),
    )

    calls: list[tuple[type[CUDAOpBuilder], str, tuple[object, ...]]] = []
    perms = []  # held until the launch, as they may be copies
    for q, codes, plan, bias, source, repeats, target in gemms:
        starts_early = False
        if q.perm is not None:
            perms.append(perm := aligned(q.perm))
            permuted = rows + 2 * slots * width
            arguments = activation_order.kernel_arguments(source, permuted, slots, perm, ids, repeats)
            calls.append((RoutingBuilder, "permute_columns", arguments))
            source, starts_early = permuted, is_hopper(x.device)
        tensors = source, 0, codes.data_ptr(), q.scales.data_ptr(), address(bias), target, routing, is_wide
        calls.append(
            (WideningGemmBuilder, "gemm", (q.format, starts_early, tensors, plan.sizes, plan.tiling))
        )
    combine = rows, start, DTYPE_CODES[x.dtype], routing, is_wide, experts, *typed(weights), tokens, top_k
    launch_all(x.device, *calls, (RoutingBuilder, "combine", (*combine, width, 0, 1)))
    return out.resize_(tokens, width)
