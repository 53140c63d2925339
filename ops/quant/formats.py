"""The weight formats. csrc/common/formats.cuh has the same in CUDA."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from ..runtime import suggestion
from . import nvfp4
from .grouping import GroupSize, scales_shape


@dataclass(frozen=True)
class Format:
    """A format's width and its rules for scales. One that is no `FloatFormat` is int4; see int4.py."""

    name: str
    bits: int
    default_group_size: int | str = field(default="row", kw_only=True)
    torch_dtype: torch.dtype | None = field(default=None, kw_only=True)
    # (first, step): the search's candidate i is the usual scale x 2^(first + i x step)
    search_range: tuple[float, float] = field(default=(0, 1 / 32), kw_only=True)

    @property
    def block_codes(self) -> int:
        """How many codes are stored interleaved, in a row that is a whole number of such blocks."""
        return {4: 32, 6: 64}.get(self.bits, 1)

    def row_bytes(self, columns: int) -> int:
        return (columns * self.bits + 7) // 8

    def rounds_scales(self, scales_in_row: int) -> bool:
        """Whether the scales are rounded up to bf16 numbers. int4's words have a rule of their own."""
        return isinstance(self, FloatFormat) and self.bits < 8 and scales_in_row > 1

    def scales_dtype(self, scales_in_row: int) -> torch.dtype:
        """The GEMM kernels copy scales in aligned 4-byte words, so a row of bf16 must fill whole ones."""
        in_pairs = self.rounds_scales(scales_in_row) and scales_in_row % 2 == 0
        return torch.bfloat16 if in_pairs else torch.float32

    def stored_scales(
        self, shape: Sequence[int], group_size: GroupSize
    ) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and the dtype of a quantized tensor's `scales`."""
        scales = scales_shape(shape, group_size)
        return scales, self.scales_dtype(scales[-1])

    def check_group_size(self, group_size: GroupSize) -> None:
        """Most formats take any."""

    def amax_limit(self, scales_in_row: int, dtype: torch.dtype) -> float:
        """A float format's scale is for a magnitude up to this, so values of `dtype` dequantize finitely."""
        if not self.rounds_scales(scales_in_row):
            return (1 - 2**-17) * 2.0**128
        # Room to round up. What lies above is at most 1.6% past the largest code, and still rounds to it.
        return (1 - 2**-6) * (2.0**16 if dtype == torch.float16 else 2.0**128)


@dataclass(frozen=True)
class FloatFormat(Format):
    """Sign, exponent and mantissa, with subnormals."""

    mantissa_bits: int
    reserved: tuple[float, ...] = ()  # what the top magnitudes mean, if they are not numbers

    @property
    def exponent_bits(self) -> int:
        return self.bits - 1 - self.mantissa_bits

    @property
    def lowest_exponent(self) -> int:
        """That of the smallest normal number; the subnormals share it."""
        return 2 - (1 << (self.exponent_bits - 1))

    @cached_property
    def values(self) -> tuple[float, ...]:
        """The value of each code."""
        one = 1 << self.mantissa_bits
        fields = (divmod(code, one) for code in range((1 << (self.bits - 1)) - len(self.reserved)))
        numbers = [
            math.ldexp(mantissa / one + (exponent > 0), self.lowest_exponent + max(exponent - 1, 0))
            for exponent, mantissa in fields
        ]
        return tuple(sign * value for sign in (1, -1) for value in (*numbers, *self.reserved))

    @cached_property
    def largest(self) -> float:
        return max(filter(math.isfinite, self.values))


@dataclass(frozen=True)
class Nvfp4Format(FloatFormat):
    """FP4 with two levels of scales; see nvfp4.py."""

    def scales_dtype(self, scales_in_row: int) -> torch.dtype:
        return torch.uint8

    def stored_scales(
        self, shape: Sequence[int], group_size: GroupSize
    ) -> tuple[tuple[int, ...], torch.dtype]:
        *rows, groups = scales_shape(shape, group_size)
        return (*rows, groups + -groups % 4 + 4), torch.uint8

    def check_group_size(self, group_size: GroupSize) -> None:
        if group_size != nvfp4.GROUP_SIZE:
            raise ValueError(
                f"group_size is {group_size!r}, but nvfp4 has groups of {nvfp4.GROUP_SIZE}; fp4 takes any"
            )


FORMATS = {
    format.name: format
    for format in (
        FloatFormat("fp8_e4m3", 8, 3, reserved=(math.nan,), torch_dtype=torch.float8_e4m3fn),
        FloatFormat("fp8_e5m2", 8, 2, reserved=(math.inf, *[math.nan] * 3), torch_dtype=torch.float8_e5m2),
        FloatFormat("fp6_e3m2", 6, 2),
        FloatFormat("fp6_e2m3", 6, 3, default_group_size=64, search_range=(-1 / 32, 1 / 64)),
        FloatFormat("fp4_e2m1", 4, 1, default_group_size=32, search_range=(-1 / 4, 1 / 32)),
        Nvfp4Format("nvfp4", 4, 1, default_group_size=nvfp4.GROUP_SIZE),
        FloatFormat("fp12_e4m7", 12, 7),
        Format("int4", 4, default_group_size=128, search_range=(-3 / 8, 1 / 64)),
    )
}
ALIASES = {"fp8": "fp8_e4m3", "fp6": "fp6_e3m2", "fp4": "fp4_e2m1", "fp12": "fp12_e4m7"}


def up_to_bf16(scales: torch.Tensor) -> torch.Tensor:
    """Rounds positive fp32 numbers up to bf16 numbers, which stay in fp32."""
    return ((scales.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)


def get_format(name: str) -> Format:
    lowered = str(name).lower()
    if (format := FORMATS.get(ALIASES.get(lowered, lowered))) is None:
        raise ValueError(f"there is no format {name!r}; {suggestion(lowered, [*ALIASES, *FORMATS])}")
    return format
