"""Permutes a GEMM's input for a weight whose columns are stored in GPTQ's activation order."""

import torch

from ...op_builder.all_ops import RoutingBuilder
from ..runtime import aligned, error_flags, integers, launch
from .groups import group_of_rows

MAX_K = 49152  # kMaxPermutedColumns in csrc/moe/moe.h


def fits_kernel(dtype: torch.dtype, k: int) -> bool:
    return dtype.itemsize == 2 and k % 8 == 0 and k <= MAX_K


def permute_columns(x: torch.Tensor, perm: torch.Tensor, group_sizes: torch.Tensor | None) -> torch.Tensor:
    """`x` [M, K], with each row in the order of its own group's weight."""
    if not (x.is_cuda and x.numel() and perm.numel() and fits_kernel(x.dtype, x.shape[1])):
        return x.gather(1, perm_of_rows(x, perm, group_sizes))
    x, perm, out = aligned(x), aligned(perm), x.new_empty(x.shape)
    arguments = kernel_arguments(x.data_ptr(), out.data_ptr(), len(x), perm, group_sizes)
    launch(RoutingBuilder, "permute_columns", x.device, *arguments)
    return out


def kernel_arguments(
    source: int, target: int, m: int, perm: torch.Tensor, routing: torch.Tensor | None, top_k: int = 0
) -> tuple[object, ...]:
    """PermuteColumnsArgs in csrc/moe/moe.h. `routing` is group sizes, or with a `top_k` slots' ids."""
    sizes = top_k, perm.shape[:-1].numel(), m, perm.shape[-1]
    return source, target, perm.data_ptr(), *integers(routing), *sizes, error_flags().address


def perm_of_rows(x: torch.Tensor, perm: torch.Tensor, group_sizes: torch.Tensor | None) -> torch.Tensor:
    """The order as an index into `x` [M, K]."""
    if group_sizes is None:
        return perm.expand_as(x)
    return perm[group_of_rows(len(x), group_sizes).clamp_(max=len(perm) - 1)]
