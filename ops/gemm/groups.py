"""The groups of a grouped GEMM in PyTorch: their row ranges, their biases and its grouped matmul."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from ...op_builder.all_ops import RoutingBuilder
from .. import runtime
from ..runtime import aligned, integers, launch

MAX_GROUPED_MM_GROUPS = 1023


def group_ends(group_sizes: torch.Tensor, rows: int) -> torch.Tensor:
    """The checked row at which each group ends, as int32."""
    if group_sizes.is_cuda:
        ends = torch.empty_like(group_sizes, dtype=torch.int32)
        arguments = (*integers(group_sizes), len(ends), rows, ends.data_ptr(), runtime.error_flags().address)
        launch(RoutingBuilder, "group_ends", ends.device, *arguments)
        return ends
    sizes = group_sizes.tolist()
    if any(size < 0 for size in sizes):
        raise runtime.DeviceError.NEGATIVE_GROUP_SIZE.error()
    if sum(sizes) > rows:
        raise runtime.DeviceError.GROUPS_EXCEED_ROWS.error()
    return group_sizes.cumsum(0, dtype=torch.int32)


def trailing_rows(rows: int, ends: torch.Tensor) -> torch.Tensor:
    """[rows, 1]: those in no group, which PyTorch's grouped matmul leaves unwritten."""
    return torch.arange(rows, device=ends.device)[:, None] >= ends[-1]


def zero_trailing_rows(y: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Zeroes those rows in place, in what a grouped matmul has returned."""
    if not y.is_cuda:
        return y.masked_fill_(trailing_rows(len(y), ends), 0)
    matrix = y.data_ptr(), y.shape[0], y.stride(0) * y.itemsize
    launch(RoutingBuilder, "zero_trailing_rows", y.device, *matrix, ends.data_ptr() + ends.nbytes - 4)
    return y


def unsupported_by_grouped_mm(shape: tuple[int, ...], dtype: torch.dtype) -> str | None:
    experts, n, k = shape
    if dtype != torch.bfloat16:
        return "multiplies experts in bf16 only"
    if n % 8 or k % 8 or experts > MAX_GROUPED_MM_GROUPS:
        return f"needs expert sizes in multiples of 8, and at most {MAX_GROUPED_MM_GROUPS} experts"
    return None


def grouped_mm(x: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return zero_trailing_rows(F.grouped_mm(aligned(x), weights.mT, offs=ends), ends)


def loop_mm(
    x: torch.Tensor, weight_of: Callable[[int], torch.Tensor], group_sizes: torch.Tensor, n: int
) -> torch.Tensor:
    out = x.new_zeros(len(x), n)
    start = 0
    for expert, end in enumerate(group_ends(group_sizes, len(x)).tolist()):
        if end > start:
            out[start:end] = F.linear(x[start:end], weight_of(expert))
        start = end
    return out


def add_bias(y: torch.Tensor, bias: torch.Tensor, group_sizes: torch.Tensor | None) -> torch.Tensor:
    """Adds `bias` [N], or each group's row of [groups, N]."""
    if group_sizes is None:
        return y + bias.to(y.dtype)
    return y + F.pad(bias.to(y.dtype), (0, 0, 0, 1))[group_of_rows(y.shape[0], group_sizes)]


def group_of_rows(rows: int, group_sizes: torch.Tensor) -> torch.Tensor:
    """The group of each row, which is past the last for a row in none."""
    return torch.searchsorted(
        group_sizes.cumsum(0), torch.arange(rows, device=group_sizes.device), right=True
    )
