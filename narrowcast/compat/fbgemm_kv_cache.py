"""FBGEMM's functions that dequantize a KV cache in its layout.

The cache is uint8 [batch, tokens, heads, row]. A row is an fp16 scale and shift for each group, and then the
codes, the low nibble first. value = code x scale + shift.
"""

import torch

from ..op_builder.all_ops import CompatBuilder
from ..ops import runtime
from ..ops.runtime import INDEX_DTYPES, address, aligned, check_tensor, integers, launch

Pair = tuple[torch.Tensor, torch.Tensor]


def dequantize_fp8_cache(
    cache_K: torch.Tensor,
    cache_V: torch.Tensor,
    kv_seqlen: torch.Tensor,
    qparam_k: torch.Tensor | None = None,
    qparam_v: torch.Tensor | None = None,
    block_tables: torch.Tensor | None = None,
    page_size: int = 64,
) -> Pair:
    """The keys and the values in bf16.

    With `block_tables`, the cache is a pool, [1, pages x page_size, heads, row], and so is the result.
    """
    return _dequantize(8, 1, (cache_K, cache_V), kv_seqlen, (qparam_k, qparam_v), block_tables, page_size)


def dequantize_int4_cache(
    cache_K: torch.Tensor,
    cache_V: torch.Tensor,
    kv_seqlen: torch.Tensor,
    num_groups: int | None = 1,
    qparam_k: torch.Tensor | None = None,
    qparam_v: torch.Tensor | None = None,
) -> Pair:
    """The keys and the values in bf16."""
    if qparam_k is not None or qparam_v is not None:
        raise ValueError("as in FBGEMM on CUDA, an int4 cache has its scales in its rows; pass no qparam")
    groups = 1 if num_groups is None else num_groups
    return _dequantize(4, groups, (cache_K, cache_V), kv_seqlen, (None, None), None, 0)


def _dequantize(
    bits: int,
    groups: int,
    caches: Pair,
    lengths: torch.Tensor,
    qparams: tuple[torch.Tensor | None, torch.Tensor | None],
    table: torch.Tensor | None,
    page_size: int,
) -> Pair:
    rows = [aligned(c.view(torch.uint8) if c.dtype == torch.float8_e4m3fn else c) for c in caches]
    apart = [qparam.contiguous() for qparam in qparams if qparam is not None]
    head_size = _checked_head_size(bits, groups, rows, apart)
    (sequences, tokens, heads, _), device = rows[0].shape, rows[0].device
    if table is not None:
        check_tensor("block_tables", table, INDEX_DTYPES, device, batch=None, pages=None)
        if sequences != 1 or page_size < 1:
            raise ValueError("block_tables is for a cache of [1, pages x page_size, heads, row]")
    check_tensor(
        "kv_seqlen", lengths, INDEX_DTYPES, device, sequences=sequences if table is None else len(table)
    )
    keys, values = (
        rows[0].new_empty(sequences, tokens, heads, head_size, dtype=torch.bfloat16) for _ in rows
    )
    if keys.numel() == 0 or len(lengths) == 0 or (table is not None and table.numel() == 0):
        return keys.zero_(), values.zero_()
    if device.type != "cuda":
        exists = _existing(lengths, tokens, table, page_size)[..., None, None]
        for side, out in enumerate((keys, values)):
            out.copy_(
                _decode(bits, groups, rows[side], apart[side] if apart else None).masked_fill(~exists, 0)
            )
        return keys, values

    lengths, table = lengths.contiguous(), None if table is None else table.contiguous()
    pairs = (tuple(map(address, pair)) for pair in (rows, apart or (None, None), (keys, values)))
    pages = (1, tokens) if table is None else (table.shape[1], page_size)
    sizes = bits, head_size, groups, heads, len(lengths), tokens, *pages, runtime.error_flags().address
    launch(CompatBuilder, "dequantize_rows", device, *pairs, *integers(lengths), *integers(table), *sizes)
    return keys, values


def _checked_head_size(bits: int, groups: int, rows: list[torch.Tensor], apart: list[torch.Tensor]) -> int:
    axes = "batch", "tokens", "heads", "row"
    check_tensor("cache_K", rows[0], (torch.uint8,), None, **dict.fromkeys(axes))
    check_tensor(
        "cache_V", rows[1], (torch.uint8,), rows[0].device, **dict(zip(axes, rows[0].shape, strict=True))
    )
    if apart and (
        len(apart) != 2
        or any(t.nbytes != 4 * rows[0].shape[:3].numel() or t.device != rows[0].device for t in apart)
    ):
        raise ValueError(
            "qparam_k and qparam_v must both be on the cache's device, with 4 bytes for each row"
        )
    head_size = (rows[0].shape[3] - (0 if apart else 4 * groups)) * 8 // bits
    if groups < 1 or head_size < 1 or head_size % (8 * groups):
        raise ValueError(
            f"rows of {rows[0].shape[3]} bytes do not hold {groups} groups of a multiple of 8 values; "
            "check num_groups and the qparams"
        )
    return head_size


def _existing(lengths: torch.Tensor, tokens: int, table: torch.Tensor | None, page_size: int) -> torch.Tensor:
    """A mask [sequences or 1, tokens] of the tokens that are within a sequence's length."""
    positions = torch.arange(tokens if table is None else table.shape[1] * page_size)
    if (lengths < 0).any() or (lengths > len(positions)).any():
        raise runtime.DeviceError.LENGTH_OUTSIDE_CACHE.error()
    within = positions < lengths[:, None]
    if table is None:
        return within
    places = (table.long()[:, positions // page_size] * page_size + positions % page_size)[within]
    if (places < 0).any() or (places >= tokens // page_size * page_size).any():
        raise runtime.DeviceError.PAGE_OUTSIDE_POOL.error()
    return torch.zeros(1, tokens, dtype=torch.bool).index_fill_(1, places, True)


def _decode(bits: int, groups: int, rows: torch.Tensor, apart: torch.Tensor | None) -> torch.Tensor:
    header, codes = (rows[..., : 4 * groups], rows[..., 4 * groups :]) if apart is None else (apart, rows)
    numbers = header.contiguous().view(torch.float16).view(*rows.shape[:3], groups, 2).float()
    steps = codes.view(torch.float8_e4m3fn) if bits == 8 else torch.stack([codes & 15, codes >> 4], -1)
    return (steps.float().reshape(*numbers.shape[:4], -1) * numbers[..., :1] + numbers[..., 1:]).flatten(3)
