"""FBGEMM's grouped FP8 GEMMs, in its notation: G groups, each [M, K] times the transpose of [N, K]."""

from collections.abc import Sequence

import torch

from ..ops import QuantizedTensor, grouped_gemm, linear
from ..ops.runtime import FLOAT_DTYPES, INDEX_DTYPES, check_tensor

_CODE_DTYPES = (torch.float8_e4m3fn, torch.uint8)


def f8f8bf16_rowwise_grouped(
    XQ: Sequence[torch.Tensor],
    WQ: Sequence[torch.Tensor],
    x_scale: Sequence[torch.Tensor],
    w_scale: Sequence[torch.Tensor],
) -> list[torch.Tensor]:
    """A bf16 [M, N] for each `XQ[i]` [M, K] and `WQ[i]` [N, K]. Groups may differ in M, N and K."""
    for name, tensors in {"XQ": XQ, "WQ": WQ, "x_scale": x_scale, "w_scale": w_scale}.items():
        if not isinstance(tensors, list | tuple):
            raise TypeError(f"{name} must be a list with a tensor per group, not a {type(tensors).__name__}")
        if len(tensors) != len(XQ):
            raise ValueError(f"{name} has {len(tensors)} groups, but XQ has {len(XQ)}")
    if not XQ:
        raise ValueError("XQ is empty, but must hold at least one group")
    groups = enumerate(zip(XQ, WQ, x_scale, w_scale, strict=True))
    return [linear(*_operands(*group, ("M", "K"), ("N", "K"), f"[{i}]")) for i, group in groups]


def f8f8bf16_rowwise_grouped_cat(
    XQ: Sequence[torch.Tensor],
    WQ: Sequence[torch.Tensor],
    x_scale: Sequence[torch.Tensor],
    w_scale: Sequence[torch.Tensor],
) -> torch.Tensor:
    """The results of `f8f8bf16_rowwise_grouped` as one [total_M, N], for weights that share N."""
    results = f8f8bf16_rowwise_grouped(XQ, WQ, x_scale, w_scale)
    if len(widths := {result.shape[1] for result in results}) > 1:
        raise ValueError(
            f"WQ holds weights with N of {sorted(widths)}, whose results cannot be concatenated; "
            "use f8f8bf16_rowwise_grouped"
        )
    return torch.cat(results)


def f8f8bf16_rowwise_grouped_stacked(
    XQ: torch.Tensor, WQ: torch.Tensor, x_scale: torch.Tensor, w_scale: torch.Tensor, M_sizes: torch.Tensor
) -> torch.Tensor:
    """A bf16 [total_M, N]: `WQ[i]` multiplies the next `M_sizes[i]` rows of `XQ`. Rows left over are zero."""
    x, weight = _operands(XQ, WQ, x_scale, w_scale, ("total_M", "K"), ("G", "N", "K"))
    _check_counts("M_sizes", M_sizes, weight)
    if not M_sizes.is_cuda and (total := sum(M_sizes.tolist())) > len(XQ):
        raise ValueError(f"M_sizes sum to {total}, but XQ has {len(XQ)} rows; pass sizes, not offsets")
    return grouped_gemm(x, weight, M_sizes)


def f8f8bf16_rowwise_grouped_dynamic(
    XQ: torch.Tensor,
    WQ: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    zero_start_index_M: torch.Tensor,
    zeroing_output_tensor: bool = True,
) -> torch.Tensor:
    """A bf16 [G, M, N]: `WQ[i]` multiplies the first `zero_start_index_M[i]` rows of `XQ[i]`.

    The other rows are zero whatever `zeroing_output_tensor` says, since leaving them would save nothing.
    """
    x, weight = _operands(XQ, WQ, x_scale, w_scale, ("G", "M", "K"), ("G", "N", "K"))
    groups, rows, _ = x.shape
    if groups != len(WQ):
        raise ValueError(f"XQ has {groups} groups, but WQ has {len(WQ)}")
    _check_counts("zero_start_index_M", zero_start_index_M, weight)
    counts = zero_start_index_M.long()
    too_many = counts > rows
    if not counts.is_cuda and too_many.any():
        raise ValueError(f"zero_start_index_M holds {int(counts.max())}, but XQ has {rows} rows per group")

    # Sorted behind the valid rows, the padding is in no group: the GEMM writes its zeros without multiplying.
    is_padding = torch.arange(rows, device=x.device) >= counts[:, None]  # [G, M]
    order = is_padding.flatten().argsort(stable=True)
    codes, scales = (part.flatten(0, 1).index_select(0, order) for part in (x.codes, x.scales))
    # The kernel checks only the sum, so one count past M must break that to be reported.
    sizes = counts.masked_fill(too_many, groups * rows + 1)
    y = grouped_gemm(QuantizedTensor.from_codes(codes, scales, "fp8_e4m3", "row"), weight, sizes)
    return y.index_select(0, order.argsort()).view(groups, rows, weight.shape[1])


def _operands(
    XQ: torch.Tensor,
    WQ: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    x_axes: tuple[str, ...],
    w_axes: tuple[str, ...],
    index: str = "",
) -> tuple[QuantizedTensor, QuantizedTensor]:
    weight = _with_row_scales(f"WQ{index}", WQ, w_axes, f"w_scale{index}", w_scale)
    x = _with_row_scales(f"XQ{index}", XQ, x_axes, f"x_scale{index}", x_scale, weight.device)
    if x.shape[-1] != weight.shape[-1]:
        raise ValueError(f"XQ{index} has K = {x.shape[-1]}, but WQ{index} has K = {weight.shape[-1]}")
    return x, weight


def _with_row_scales(
    name: str,
    codes: torch.Tensor,
    axes: tuple[str, ...],
    scales_name: str,
    scales: torch.Tensor,
    device: torch.device | None = None,
) -> QuantizedTensor:
    check_tensor(name, codes, _CODE_DTYPES, device, **dict.fromkeys(axes))
    check_tensor(scales_name, scales, FLOAT_DTYPES, codes.device)
    # FBGEMM reads scales as a flat array, so its callers pass them in any shape.
    rows = codes.shape[:-1]
    if scales.numel() != rows.numel():
        raise ValueError(
            f"{scales_name} has shape {list(scales.shape)}, but {name} of shape {list(codes.shape)} "
            f"needs {rows.numel()} scales, one per row"
        )
    return QuantizedTensor.from_codes(codes, scales.reshape(*rows, 1), "fp8_e4m3", "row")


def _check_counts(name: str, counts: torch.Tensor, weight: QuantizedTensor) -> None:
    check_tensor(name, counts, INDEX_DTYPES, weight.device, groups=weight.shape[0])
    if not counts.is_cuda and (counts < 0).any():  # on a GPU, looking would synchronise; the kernel checks
        raise ValueError(f"{name} holds a negative number of rows, {int(counts.min())}")
