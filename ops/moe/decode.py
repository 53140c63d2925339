"""A layer of experts for a few tokens, in three launches: each slot is a row of its own, and none is sorted.

The GPU is done sooner than Python, so all that does not change from call to call is worked out once.
"""

from functools import lru_cache

import torch

from ...op_builder.all_ops import RoutingBuilder, WideningGemmBuilder
from ..gemm import GatedActivation, Method, Problem, Projection, choose, sizes_of, weight_only_sm80
from ..quant import FORMATS, GroupSize, QuantizedTensor
from ..runtime import DTYPE_CODES, address, aligned, integers, launch_all, multiprocessors

MAX_SLOTS = 32


def try_to_run(
    x: torch.Tensor,
    up: Projection,
    down: Projection,
    gate: GatedActivation,
    expert_ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor | None:
    first, second, device, dtype = up.weight, down.weight, x.device, x.dtype
    assert isinstance(first, QuantizedTensor) and isinstance(second, QuantizedTensor)
    tokens, top_k = expert_ids.shape
    slots, (experts, width, intermediate) = tokens * top_k, second.shape
    # Without the sort, an expert that two tokens chose is read twice.
    if not 0 < slots <= MAX_SLOTS or (tokens > 1 and 2 * slots > experts):
        return None
    up_launch = _plan(
        first.format,
        first.group_size,
        first.shape,
        first.scales.dtype,
        dtype,
        device,
        up.method,
        slots,
        x.shape[0],
        gate,
    )
    down_launch = _plan(
        second.format,
        second.group_size,
        second.shape,
        second.scales.dtype,
        dtype,
        device,
        down.method,
        slots,
        slots,
        None,
    )
    if up_launch is None or down_launch is None:
        return None

    x, up_codes, down_codes = aligned(x), aligned(first.codes), aligned(second.codes)
    expert_ids, weights = expert_ids.contiguous(), weights.contiguous()
    scratch, out = x.new_empty(slots * (intermediate + width)), x.new_empty(tokens, width)
    hidden, ids = scratch.data_ptr(), integers(expert_ids)
    rows = hidden + 2 * slots * intermediate
    up_tensors = x.data_ptr(), 0, up_codes.data_ptr(), first.scales.data_ptr(), address(up.bias), hidden, *ids
    down_tensors = hidden, 0, down_codes.data_ptr(), second.scales.data_ptr(), address(down.bias), rows, *ids
    combining = (
        rows,
        out.data_ptr(),
        DTYPE_CODES[dtype],
        *ids,
        experts,
        weights.data_ptr(),
        DTYPE_CODES[weights.dtype],
    )
    launch_all(
        device,
        (WideningGemmBuilder, "gemm", (first.format, up_tensors, *up_launch)),
        (WideningGemmBuilder, "gemm", (second.format, down_tensors, *down_launch)),
        (RoutingBuilder, "combine", (*combining, tokens, top_k, width)),
    )
    return out


@lru_cache(maxsize=4096)
def _plan(
    format: str,
    group_size: GroupSize,
    shape: torch.Size,
    scales_dtype: torch.dtype,
    dtype: torch.dtype,
    device: torch.device,
    method: Method,
    slots: int,
    inputs: int,
    gate: GatedActivation | None,
) -> tuple[object, object] | None:
    """A product's sizes and tiling, if it runs on the one kernel that takes slots."""
    problem = Problem(format, group_size, shape, dtype, device, method.activations, method.fast_accum)
    if choose(problem, slots, method.kernel).name != "widening_mma" or shape.numel() == 0:
        return None
    tiling = weight_only_sm80.choose_tiling(
        slots, slots, shape[1], FORMATS[format].bits, multiprocessors(device)
    )
    return sizes_of(shape, group_size, scales_dtype, dtype, slots, gate, top_k=slots // inputs), tiling
