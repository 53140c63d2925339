"""What the 4-bit formats share: codes that lie two to a byte, low nibble first, and their scales."""

from collections.abc import Iterable, Sequence

import torch

from ...module_inject.config import Scheme
from ...ops.quant import GroupSize, get_format, int4, nvfp4, pack, parse_group_size, scales_shape
from ..reader import USE_ORIGINAL, Checkpoint
from .base import CHUNK_ROWS, CodesAndScales, Unsupported

IN_WORD = 8  # codes in an int32
HALF_FLOATS = {"F16": "fp16", "BF16": "bf16"}  # as int4's scales, they leave room for the zero point
NVFP4 = Scheme(weights="nvfp4", group_size=nvfp4.GROUP_SIZE)


def split(packed: torch.Tensor) -> torch.Tensor:
    """The nibbles of bytes or of words, along the last axis."""
    pairs = packed.contiguous().view(-1).view(torch.uint8)
    return torch.stack([pairs & 0xF, pairs >> 4], -1).view(*packed.shape[:-1], -1)


def join(codes: torch.Tensor) -> torch.Tensor:
    """The bytes that `split` would cut into `codes`."""
    return (codes[..., ::2] | codes[..., 1::2] << 4).byte().contiguous()


def repack(packed: torch.Tensor) -> torch.Tensor:
    """The same codes in our bit order."""
    chunks = packed.flatten(0, -2).split(CHUNK_ROWS)
    return torch.cat([pack(split(chunk), get_format("fp4")) for chunk in chunks]).view(*packed.shape[:-1], -1)


def check_bits(method: str, bits: object) -> None:
    if bits != 4:
        raise Unsupported(f"{method} in {bits} bits, where our integers have 4")


def group_size_of(size: object) -> GroupSize:
    try:
        return "row" if size == -1 else parse_group_size(size)
    except ValueError:
        raise Unsupported(f"groups of {size!r}") from None


def int4_scheme(
    shape: Sequence[int],
    groups: int,
    stated: Iterable[GroupSize],
    scales_type: str = "",
    has_zeros: bool = True,
) -> Scheme:
    """The first of the `stated` group sizes that gives a row so many `groups`, or else the first of all.

    It is compact if words would take 5% more than the file, or if that costs the kernels no conversion.
    """
    size = min(stated, key=lambda size: scales_shape(shape, size)[-1] != groups)
    scheme = Scheme(weights="int4", group_size=size)
    if scales_type not in HALF_FLOATS or not isinstance(size, int) or groups == 1:
        return scheme
    if size < 64 if has_zeros else size < 128 or scales_type == "BF16":
        return scheme.model_copy(update={"compact": HALF_FLOATS[scales_type], "symmetric": not has_zeros})
    return scheme


def int4_scales(scheme: Scheme, scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    """`scales` and `zeros` [..., out, groups], as `scheme` stores them."""
    words = int4.join(scales, zeros).contiguous()
    return int4.compact(words, scales.dtype, scheme.symmetric) if scheme.compact else words


def activation_order(checkpoint: Checkpoint, key: str, scheme: Scheme, inputs: int) -> torch.Tensor | None:
    """The inputs sorted by their group, which the tensor `key` gives. None if they are in order already."""
    if key not in checkpoint.headers:
        return None
    checkpoint.expect(key, ["I32", "I64"], [inputs])
    size = scheme.group_size if isinstance(scheme.group_size, int) else inputs
    g_idx, in_order = checkpoint.as_stored(key).long(), torch.arange(inputs, device="cpu") // size
    if g_idx.equal(in_order):
        return None
    if len(outside := g_idx[(g_idx < 0) | (g_idx > in_order[-1])]):
        raise ValueError(
            f"{key} in {checkpoint.name} names the group {outside[0]}, but they go from 0 to {in_order[-1]}; "
            "repair the checkpoint"
        )
    groups, perm = g_idx.sort(stable=True)
    if not groups.equal(in_order):
        raise ValueError(
            f"{key} in {checkpoint.name} does not put {size} inputs in each group; {USE_ORIGINAL}"
        )
    return perm.int()


def as_int4(
    words: torch.Tensor, scales: torch.Tensor, inputs: int, perm: torch.Tensor | None
) -> CodesAndScales:
    """Our int4, from int32 `words` [..., out, in / 8], and what `int4_scales` gives."""
    chunks = (split(chunk)[:, :inputs] for chunk in words.flatten(0, -2).split(CHUNK_ROWS))
    codes = torch.cat(
        [pack(chunk if perm is None else chunk[:, perm], get_format("int4")) for chunk in chunks]
    )
    stored = codes.view(*words.shape[:-1], -1), scales
    return stored if perm is None else (*stored, perm.expand(*words.shape[:-2], -1).contiguous())


def expect_global_scale(checkpoint: Checkpoint, key: str, experts: Sequence[int]) -> None:
    """There is one for the tensor, or one for each of its `experts`."""
    checkpoint.expect(key, ["F32", *HALF_FLOATS])
    if checkpoint.shape_of(key).numel() not in (1, *experts):
        checkpoint.expect(key, [checkpoint.type_of(key)], experts or [1])


def read_nvfp4(checkpoint: Checkpoint, *keys: str, divides: bool, transposed: bool = False) -> CodesAndScales:
    """`keys` are those of the codes, the scales and the global scale."""
    codes, scales, global_scale = map(checkpoint.as_stored, keys)
    # Its sign is ours to use. Zero is the multiplier of a matrix of zeros.
    if not (global_scale.isfinite() & (global_scale > 0 if divides else global_scale >= 0)).all():
        raise ValueError(f"{keys[2]} in {checkpoint.name} is not a positive number; repair the checkpoint")
    codes, scales = (codes.mT, scales.mT) if transposed else (codes, scales)
    global_scale = global_scale.float().view(-1, *[1] * (codes.ndim - 1))
    return repack(codes), nvfp4.join(scales.contiguous(), -global_scale if divides else global_scale)
