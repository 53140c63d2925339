"""The quantized tensor."""

import math
from dataclasses import dataclass, replace

import torch

from ..runtime import FLOAT_DTYPES, check_tensor
from .formats import get_format
from .grouping import BLOCK, GroupSize, parse_group_size, scales_shape


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """value = code x scale. Made by `quantize` or `from_codes`.

    `codes` is contiguous uint8, `[..., bytes per row]`. `scales` is contiguous, with as many axes,
    in fp32 or bf16 as `Format.scales_dtype` says.
    In int4, value = (code - zero) x scale, and `scales` holds both; `int4.split` parts them, once
    `int4.as_words` has widened any that are compact.
    In nvfp4, `scales` is the bytes of both levels of scales; `nvfp4.split` parts them.

    A weight in GPTQ's activation order has a `perm`, int32 `[in]` or `[experts, in]`: its column `j` of codes
    multiplies input `perm[j]`. The ops undo that, so its values are still those of the original columns.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    format: str
    shape: torch.Size
    group_size: GroupSize
    perm: torch.Tensor | None = None

    @classmethod
    def from_codes(
        cls, codes: torch.Tensor, scales: torch.Tensor, format: str, group_size: GroupSize | None = None
    ) -> "QuantizedTensor":
        """Wraps a caller's FP8 codes. Contiguous codes and fp32 scales are not copied.

        `group_size` is read from the shape of `scales` where that leaves no doubt.
        """
        spec = get_format(format)
        if spec.torch_dtype is None:
            raise ValueError(
                f"from_codes takes FP8 only, since the bit order of {format} is private; use quantize"
            )
        check_tensor("codes", codes, (spec.torch_dtype, torch.uint8))
        check_tensor("scales", scales, FLOAT_DTYPES, codes.device)
        group_size = (
            _infer_group_size(codes.shape, scales) if group_size is None else parse_group_size(group_size)
        )
        needed = scales_shape(codes.shape, group_size)
        if not _same_but_for_unit_axes(scales, needed):
            raise ValueError(
                f"codes of shape {list(codes.shape)} with group_size {group_size!r} need scales of shape "
                f"{list(needed)}, not {list(scales.shape)}"
            )
        scales = scales.detach().float().contiguous().view(needed)
        return cls(codes.detach().view(torch.uint8).contiguous(), scales, spec.name, codes.shape, group_size)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def groups_in_row(self) -> int:
        return scales_shape(self.shape, self.group_size)[-1]

    @property
    def scale_row(self) -> tuple[torch.dtype, int]:
        """The type and the length of a row of `scales`, which tell a format's layouts apart."""
        return self.scales.dtype, self.scales.shape[-1]

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes + (0 if self.perm is None else self.perm.nbytes)

    def to(self, device: torch.device | str) -> "QuantizedTensor":
        device = torch.device(device)  # a dtype would corrupt the codes
        perm = None if self.perm is None else self.perm.to(device)
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device), perm=perm)

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.format}/{self.group_size}, {list(self.shape)}, {self.device})"


def _same_but_for_unit_axes(scales: torch.Tensor, shape: tuple[int, ...]) -> bool:
    if scales.ndim == len(shape):  # [1, n] for [n, 1] would be scales of columns
        return scales.shape == shape
    return [size for size in scales.shape if size != 1] == [size for size in shape if size != 1]


def _infer_group_size(shape: torch.Size, scales: torch.Tensor) -> GroupSize:
    candidates: list[GroupSize] = ["row", "tensor", *([BLOCK] if len(shape) > 1 else [])]
    if scales.numel() and (even := math.prod(shape) / scales.numel()) >= 1 and math.log2(even).is_integer():
        candidates.append(int(even))
    for candidate in candidates:
        if _same_but_for_unit_axes(scales, scales_shape(shape, candidate)):
            return candidate
    raise ValueError(
        f"cannot tell how scales {list(scales.shape)} cover codes {list(shape)}; pass group_size"
    )
