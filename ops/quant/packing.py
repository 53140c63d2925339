"""The order of the bits in a row of codes. docs/formats.md draws it."""

import math

import torch
import torch.nn.functional as F

from .formats import Format

# A run of 32 codes is interleaved into 8 strands of 4. Word q of 16 bytes is then what lane q of a
# tensor-core quad multiplies.
STRANDS, STRAND_CODES = 8, 4


def is_in_blocks(format: Format, columns: int) -> bool:
    """Whether a row is stored in interleaved blocks. Other rows are a plain little-endian bit stream."""
    return format.block_codes > 1 and columns % format.block_codes == 0


def pack(codes: torch.Tensor, format: Format) -> torch.Tensor:
    """Integer [rows, columns] to uint8 [rows, bytes per row]."""
    rows, columns = codes.shape
    if not is_in_blocks(format, columns):
        return _regroup(codes.int(), format.bits, 8, format.row_bytes(columns)).byte()
    runs = codes.int().reshape(-1, format.block_codes // (STRANDS * STRAND_CODES), STRAND_CODES, STRANDS)
    strands = (runs << _shifts(format, codes.device)).sum(-2, dtype=torch.int32)  # [blocks, runs, strands]
    blocks = torch.stack([strands, strands >> 8], dim=-1).byte().flatten(1)
    if format.bits == 6:
        blocks = torch.cat([blocks, (strands >> 16).byte().mT.flatten(1)], dim=1)
    return blocks.view(rows, format.row_bytes(columns))


def unpack(packed: torch.Tensor, format: Format, columns: int) -> torch.Tensor:
    """uint8 [rows, bytes per row] to int32 [rows, columns]."""
    if not is_in_blocks(format, columns):
        return _regroup(packed.int(), 8, format.bits, columns)
    blocks = packed.int().reshape(-1, format.row_bytes(format.block_codes) // (2 * STRANDS), STRANDS, 2)
    halves = blocks[:, :2]
    strands = halves[..., 0] | halves[..., 1] << 8  # [blocks, runs, strands]
    if format.bits == 6:
        strands |= blocks[:, 2].mT << 16
    codes = strands.contiguous()[:, :, None] >> _shifts(format, packed.device)
    return codes.bitwise_and_((1 << format.bits) - 1).view(len(packed), columns)


def cut_into_runs(x: torch.Tensor, length: int) -> torch.Tensor:
    """Cuts the last axis into runs, filling up the last one with zeros."""
    padding = -x.shape[-1] % length
    return torch.unflatten(F.pad(x, (0, padding)) if padding else x, -1, (-1, length))


def _shifts(format: Format, device: torch.device) -> torch.Tensor:
    return torch.arange(STRAND_CODES, dtype=torch.int32, device=device)[:, None] * format.bits


def _regroup(fields: torch.Tensor, old_bits: int, new_bits: int, count: int) -> torch.Tensor:
    """Reads each row as a little-endian bit stream, and cuts `count` fields of another width from it."""
    if old_bits == new_bits:
        return fields
    word_bits = math.lcm(old_bits, new_bits)
    old_parts = cut_into_runs(fields, word_bits // old_bits).unbind(-1)
    words = sum(part << (i * old_bits) for i, part in enumerate(old_parts))
    parts = [
        torch.as_tensor(words >> shift) & ((1 << new_bits) - 1) for shift in range(0, word_bits, new_bits)
    ]
    return torch.stack(parts, dim=-1).flatten(1)[:, :count]
