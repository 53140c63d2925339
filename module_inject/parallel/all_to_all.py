"""An MoE layer whose experts are on other ranks: sort, all-to-all, the local experts, all-to-all, combine."""

from typing import Any

import torch
import torch.nn.functional as F

from ... import ops
from ...ops.gemm import LoraWeight, PackedWeight
from ...ops.moe import Experts, combine, dispatch, run_experts, sort_by_expert
from ...ops.quant import GroupSize
from .group import Group


def run_remote_experts(
    x: torch.Tensor,
    experts: Experts,
    ids: torch.Tensor,
    weights: torch.Tensor,
    scale_inputs: bool,
    group: Group,
) -> torch.Tensor:
    """`run_experts`, where `experts` are this rank's and `ids` count those of the whole group.

    The host waits once, for the sizes of the messages.
    """
    local = experts.up.shape[0]
    if scale_inputs:
        x, weights = (x[:, None] * weights[..., None]).to(x.dtype).flatten(0, 1), torch.ones_like(weights)
    group_sizes, _, row_of_slot = sort_by_expert(ids, local * group.size)
    counts = group.all_gather(group_sizes).view(group.size, group.size, local)  # [sender, receiver, expert]
    traffic = counts.sum(2).cpu()
    sent, received = traffic[group.rank].tolist(), traffic[:, group.rank].tolist()

    rows: Any = dispatch(x, row_of_slot)
    fp8_groups = _fp8_group_size(experts, x, traffic.sum(0).tolist())
    rows = _AllToAll.apply(rows[: sum(sent)], group, sent, received, fp8_groups)
    local_ids = torch.arange(local, device=x.device).repeat(group.size)
    local_ids = local_ids.repeat_interleave(counts[:, group.rank].flatten(), output_size=len(rows))
    if len(rows) == 0:
        # A row of zeros keeps the backward pass that of the other ranks, in whose order ZeRO reduces.
        rows, local_ids = F.pad(rows, (0, 0, 0, 1)), local_ids.new_zeros(1)
    rows = run_experts(rows, experts, local_ids[:, None], weights.new_ones(len(rows), 1))
    rows = _AllToAll.apply(rows[: sum(received)], group, received, sent, None)
    if spare := ids.numel() - len(rows):  # for the slots of ids past the last expert
        rows = F.pad(rows, (0, 0, 0, spare))
    return combine(rows, row_of_slot, weights)


def _fp8_group_size(experts: Experts, x: torch.Tensor, rows_by_rank: list[int]) -> GroupSize | None:
    """That with which the first GEMM quantizes its input, if it does so on every rank that has rows."""
    up = experts.up.base if isinstance(experts.up, LoraWeight) else experts.up
    assert isinstance(up, PackedWeight)
    layouts = [up.plan(x, rows).input_layout for rows in rows_by_rank if rows]
    return layouts[0].group_size if layouts and layouts[0] and all(layouts) else None


class _AllToAll(torch.autograd.Function):
    """Exchanges rows, in FP8 if there is a `group_size`. Their gradients go back unquantized."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        group: Group,
        sent: list[int],
        received: list[int],
        group_size: GroupSize | None,
    ) -> torch.Tensor:
        ctx.way_back = group, received, sent, None
        if group_size is None:
            return group.all_to_all(rows, sent, received)
        # The GEMM finds the same scales and codes in the dequantized rows, which an adapter needs.
        q = ops.quantize(rows, "fp8_e4m3", group_size)
        codes, scales = (group.all_to_all(part, sent, received) for part in (q.codes, q.scales))
        return ops.dequantize(
            ops.QuantizedTensor(codes, scales, q.format, codes.shape, group_size), rows.dtype
        )

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _AllToAll.apply(gradient, *ctx.way_back), None, None, None, None
