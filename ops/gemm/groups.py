"""The row ranges of a grouped GEMM, for PyTorch's grouped matmul."""

import torch

from ...op_builder.all_ops import RoutingBuilder
from .. import runtime
from ..runtime import integers, launch


def group_ends(group_sizes: torch.Tensor, rows: int) -> torch.Tensor:
    """The checked row at which each group ends, as int32."""
    if group_sizes.is_cuda:
        ends = torch.empty_like(group_sizes, dtype=torch.int32)
        arguments = (*integers(group_sizes), len(ends), rows, ends.data_ptr(), runtime.error_flags().address)
        launch(RoutingBuilder, "group_ends", ends.device, *arguments)
        return ends
    sizes = group_sizes.tolist()
    if any(size < 0 for size in sizes):
        raise runtime.NEGATIVE_GROUP_SIZE.error()
    if sum(sizes) > rows:
        raise runtime.GROUPS_EXCEED_ROWS.error()
    return group_sizes.cumsum(0, dtype=torch.int32)


def trailing_rows(rows: int, ends: torch.Tensor) -> torch.Tensor:
    """[rows, 1]: those in no group, which PyTorch's grouped matmul leaves unwritten."""
    return torch.arange(rows, device=ends.device)[:, None] >= ends[-1]


def zero_trailing_rows(product: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """In place, in what a grouped matmul has returned."""
    if not product.is_cuda:
        return product.masked_fill_(trailing_rows(len(product), ends), 0)
    matrix = product.data_ptr(), product.shape[0], product.stride(0) * product.itemsize
    launch(RoutingBuilder, "zero_trailing_rows", product.device, *matrix, ends.data_ptr() + ends.nbytes - 4)
    return product
