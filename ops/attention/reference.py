"""The KV-cache ops in plain PyTorch: the CPU back end, and the kernels' oracle."""

from functools import cache
from itertools import pairwise

import torch
import torch.nn.functional as F

from .. import runtime
from ..quant import up_to_bf16
from .cache import KVCache
from .layout import (
    BITS,
    KEYS,
    PAGE_TOKENS,
    RECENT_TOKENS,
    ROTATED,
    SPAN_BYTES,
    TAG_BYTES,
    TILE_TOKENS,
    VALUES,
    Tile,
    row_offsets,
)
from .params import AttentionParams, masked_attention

FITS = 2  # of int4's scale and shift to its codes, by least squares
COPIED_TOKENS = 8192  # at a time, since each byte has an index of eight


def append(
    cache: KVCache, keys: torch.Tensor, values: torch.Tensor, starts: torch.Tensor, window: int
) -> None:
    _check_lengths(cache, starts, keys.shape[2])
    skipped = max(keys.shape[2] - window, 0)
    keys, values, starts = keys[:, :, skipped:], values[:, :, skipped:], starts + skipped
    positions = starts[:, None] + torch.arange(keys.shape[2], device=cache.device)
    pages, last = _pages(cache, positions), slice(-RECENT_TOKENS, None)
    slots = (positions[:, None, last] % RECENT_TOKENS).expand(-1, cache.heads, -1)
    for side, given in ((KEYS, keys), (VALUES, values)):
        x = _rotated(cache, given.detach().float())
        rows = _encode_int4(x) if cache.format == "int4" else _encode_fp8(x)
        cache.pool.view(-1)[_packed_bytes(cache, side, pages, positions)] = rows
        whole = x[:, :, last].bfloat16().contiguous().view(torch.uint8)
        cache.recent.view(-1)[_recent_bytes(cache, side, positions[:, last])] = whole
        _all_tags(cache)[:, :, side].scatter_(2, slots, _tags(cache, rows[:, :, last]))
    (begins, ends), starts = _spans(cache), starts[:, None]
    kept = torch.where((begins <= starts) & (starts <= ends), begins, starts)
    ends[:] = starts + keys.shape[2]
    begins[:] = kept.maximum(ends - RECENT_TOKENS)


def append_packed(
    cache: KVCache,
    keys: torch.Tensor,
    values: torch.Tensor,
    starts: torch.Tensor,
    window: int,
    cu_seqlens: torch.Tensor,
    rows: torch.Tensor | None,
) -> None:
    for index, (first, end) in enumerate(pairwise(cu_seqlens.tolist())):
        row = index if rows is None else int(rows[index])
        if not (0 <= first <= end <= keys.shape[2] and 0 <= row < cache.batch):
            raise runtime.DeviceError.LENGTH_OUTSIDE_CACHE.error()
        if first < end:
            given = keys[:, :, first:end], values[:, :, first:end], starts[index : index + 1]
            append(cache[row : row + 1], *given, window)


def dequantize(
    cache: KVCache, lengths: torch.Tensor, tokens: int, first: int = 0, window: int | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys and values in fp32. Tokens past a length, or before the window, are zero."""
    _check_lengths(cache, lengths)
    positions = torch.arange(first, first + tokens, device=cache.device).expand(cache.batch, -1)
    ages = lengths[:, None] - positions
    wanted = (ages > 0) & (ages <= (window or cache.capacity))
    pages, is_recent = (
        _pages(cache, positions, wanted),
        positions[:, None] >= _first_recent(cache, lengths)[..., None],
    )

    def read(side: int) -> torch.Tensor:
        packed = _decode(cache, cache.pool.view(-1)[_packed_bytes(cache, side, pages, positions)])
        slots = _recent_bytes(cache, side, torch.arange(RECENT_TOKENS, device=cache.device)[None])
        whole = cache.recent.view(-1)[slots].view(torch.bfloat16)[:, :, positions[0] % RECENT_TOKENS]
        return _rotated(
            cache, torch.where(is_recent[..., None], whole, packed).masked_fill(~wanted[:, None, :, None], 0)
        )

    return read(KEYS), read(VALUES)


def attend(
    query: torch.Tensor,
    cache: KVCache,
    lengths: torch.Tensor,
    visible: torch.Tensor | None,
    sinks: torch.Tensor | None,
    scale: float,
    window: int | None,
) -> torch.Tensor:
    tokens = min(max(int(lengths.max()), 1), cache.capacity)
    keys, values = dequantize(cache, lengths, tokens, window=window)
    ages = lengths[:, None] - torch.arange(tokens, device=cache.device)
    seen = (ages > 0) & (ages <= (window or cache.capacity))
    if visible is not None:
        seen &= F.pad(visible, (0, tokens - visible.shape[1]))
    keys, values = (side.transpose(1, 2).masked_fill(~seen[..., None, None], 0) for side in (keys, values))
    result = masked_attention(query[:, None], keys, values, seen[:, None], sinks, AttentionParams(scale))[
        :, 0
    ]
    return result.masked_fill(~seen.any(1)[:, None, None], 0)


def copy_tokens(source: KVCache, target: KVCache, places: torch.Tensor, length: int) -> None:
    """Copies the last tokens of sequences, without rounding them again. In `target` each ends at `length`.

    `places` is [4, tokens]: each one's row and position in `source`, and then in `target`.
    """
    for rows, positions, new_rows, new_positions in places[:, None].split(COPIED_TOKENS, 2):
        pages = source.block_table[rows, positions // PAGE_TOKENS].long()
        new_pages = target.block_table[new_rows, new_positions // PAGE_TOKENS].long()
        for side in (KEYS, VALUES):
            packed = source.pool.view(-1)[_packed_bytes(source, side, pages, positions)]
            target.pool.view(-1)[_packed_bytes(target, side, new_pages, new_positions)] = packed
    rows, positions, new_rows, new_positions = places[:, None, places[3] >= length - RECENT_TOKENS]
    slots, new_slots, tile = (
        positions % RECENT_TOKENS,
        new_positions % RECENT_TOKENS,
        Tile(16, source.head_size),
    )
    for side in (KEYS, VALUES):
        whole = source.recent.view(-1)[_bytes(source.recent, tile, side, rows, slots)]
        target.recent.view(-1)[_bytes(target.recent, tile, side, new_rows, new_slots)] = whole
    _all_tags(target)[new_rows, :, :, new_slots] = _all_tags(source)[rows, :, :, slots]
    rows, positions, new_rows, _ = places[:, places[3] == length - 1]
    begins, ends = _spans(target)
    shifted = _spans(source)[0][rows] + (length - 1 - positions[:, None]).int()
    begins[new_rows], ends[new_rows] = shifted.clamp(min=length - RECENT_TOKENS), length


def _all_tags(cache: KVCache) -> torch.Tensor:
    """A view, [batch, heads, sides, slots]."""
    words = cache.recent[..., -SPAN_BYTES - TAG_BYTES : -SPAN_BYTES].view(torch.int32)
    return words.view(cache.batch, cache.heads, 2, RECENT_TOKENS)


def _check_lengths(cache: KVCache, lengths: torch.Tensor, more: int = 0) -> None:
    if (lengths < 0).any() or (lengths > cache.capacity - more).any():
        raise runtime.DeviceError.LENGTH_OUTSIDE_CACHE.error()


def _spans(cache: KVCache) -> tuple[torch.Tensor, torch.Tensor]:
    """Views, [batch, heads]: the positions that the recent tokens begin and end at."""
    words = cache.recent[..., -SPAN_BYTES:].view(torch.int32)
    return words[..., 0], words[..., 1]


def _first_recent(cache: KVCache, lengths: torch.Tensor) -> torch.Tensor:
    """[batch, heads]: from where the recent tokens are those that the sequence has in its pages."""
    lengths = lengths[:, None]
    last = lengths + torch.arange(-RECENT_TOKENS, 0, device=cache.device)
    pages = cache.block_table.gather(1, last.clamp(min=0) // PAGE_TOKENS).long()
    inside = (pages >= 0) & (pages < len(cache.pool))
    is_ours, slots = inside[:, None], (last[:, None] % RECENT_TOKENS).expand(-1, cache.heads, -1)
    for side in (KEYS, VALUES):
        rows = cache.pool.view(-1)[_packed_bytes(cache, side, pages * inside, last)]
        is_ours = is_ours & (_all_tags(cache)[:, :, side].gather(2, slots) == _tags(cache, rows))
    (begins, ends), first_ours = _spans(cache), torch.where(is_ours, 0, last[:, None] + 1).amax(-1)
    return torch.where(lengths <= ends, begins.maximum(first_ours), lengths)


def _tags(cache: KVCache, rows: torch.Tensor) -> torch.Tensor:
    """Each packed token's first scale and first two bytes of codes, in a word."""
    code_bytes = cache.head_size * BITS[cache.format] // 8
    tags = rows[..., code_bytes : code_bytes + 4] ^ F.pad(rows[..., :2], (2, 0))
    return tags.contiguous().view(torch.int32)[..., 0]


def _pages(cache: KVCache, positions: torch.Tensor, wanted: torch.Tensor | None = None) -> torch.Tensor:
    pages = cache.block_table.gather(1, positions.long() // PAGE_TOKENS).long()
    pages = pages if wanted is None else pages * wanted
    if (pages < 0).any() or (pages >= len(cache.pool)).any():
        raise runtime.DeviceError.PAGE_OUTSIDE_POOL.error()
    return pages


def _packed_bytes(cache: KVCache, side: int, pages: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    return _bytes(cache.pool, Tile(BITS[cache.format], cache.head_size), side, pages, positions % PAGE_TOKENS)


def _recent_bytes(cache: KVCache, side: int, positions: torch.Tensor) -> torch.Tensor:
    sequences = torch.arange(cache.batch, device=cache.device)[:, None]
    return _bytes(cache.recent, Tile(16, cache.head_size), side, sequences, positions % RECENT_TOKENS)


def _bytes(
    store: torch.Tensor, tile: Tile, side: int, pages: torch.Tensor, slots: torch.Tensor
) -> torch.Tensor:
    """[batch, heads, tokens, bytes of a row], as indexes into the whole of `store`."""
    heads = torch.arange(store.shape[1], device=store.device)[:, None]
    tiles = (pages[:, None] * len(heads) + heads) * store.shape[2] + slots[
        :, None
    ] // TILE_TOKENS * tile.nbytes
    return tiles[..., None] + row_offsets(tile, side, store.device)[slots % TILE_TOKENS][:, None]


def _rotated(cache: KVCache, x: torch.Tensor) -> torch.Tensor:
    """The Hadamard rotation, its own inverse, which spreads a key's outlier channels over their group."""
    if cache.format != "int4":
        return x
    return torch.matmul(x.unflatten(-1, (-1, ROTATED)), _hadamard(x.device)).flatten(-2)


@cache
def _hadamard(device: torch.device) -> torch.Tensor:
    """A Hadamard matrix with signs on both sides, or an offset of all channels would become one outlier."""
    dims = range(ROTATED)
    signs = [[(-1) ** (i & j ^ i & i >> 3 ^ j & j >> 3).bit_count() for j in dims] for i in dims]
    return torch.tensor(signs, dtype=torch.float32, device=device).mul(ROTATED**-0.5)


def _encode_fp8(x: torch.Tensor) -> torch.Tensor:
    """The shift is zero, around which a float's codes are densest."""
    amax = x.abs().amax(-1, keepdim=True)
    scale = torch.where(amax.isfinite(), up_to_bf16((amax / 448).clamp(min=2.0**-126)), torch.nan)
    codes = (x / scale).to(torch.float8_e4m3fn).view(torch.uint8)
    return _row(codes, scale[..., None], torch.zeros_like(scale)[..., None])


def _encode_int4(x: torch.Tensor) -> torch.Tensor:
    groups: torch.Tensor = x.unflatten(-1, (-1, ROTATED))

    def codes_for(scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
        return ((groups - shift) / scale).nan_to_num(0, 0, 0).round().clamp(0, 15)

    shift, mean = groups.amin(-1, keepdim=True), groups.mean(-1, keepdim=True)
    scale = (groups.amax(-1, keepdim=True) - shift) / 15
    for _ in range(FITS):
        codes = codes_for(scale, shift)
        centred = codes - codes.mean(-1, keepdim=True)
        scale = (centred * groups).sum(-1, keepdim=True) / centred.square().sum(-1, keepdim=True).clamp(
            min=0.5
        )
        shift = mean - scale * codes.mean(-1, keepdim=True)
    scale, shift = scale.bfloat16(), shift.bfloat16()
    halves = codes_for(scale, shift).to(torch.uint8).view(*x.shape[:-1], x.shape[-1] // 16, 2, 8)
    return _row((halves[..., 0, :] | halves[..., 1, :] << 4).flatten(-2), scale, shift)


def _row(codes: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    return torch.cat([codes, torch.cat([scale, shift], -1).bfloat16().flatten(-2).view(torch.uint8)], -1)


def _decode(cache: KVCache, rows: torch.Tensor) -> torch.Tensor:
    code_bytes = cache.head_size * BITS[cache.format] // 8
    codes, numbers = rows[..., :code_bytes], rows[..., code_bytes:].contiguous().view(torch.bfloat16).float()
    if cache.format == "int4":
        eights = codes.unflatten(-1, (-1, 8))
        steps = torch.cat([eights & 15, eights >> 4], -1).flatten(-2).float()
    else:
        steps = codes.view(torch.float8_e4m3fn).float()
    scale, shift = numbers[..., ::2, None], numbers[..., 1::2, None]
    return torch.addcmul(shift, steps.unflatten(-1, (scale.shape[-2], -1)), scale).flatten(-2)
