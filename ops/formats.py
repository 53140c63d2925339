"""The narrow floating-point formats. Their twin in CUDA is csrc/common/formats.cuh."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from .checks import suggestion


@dataclass(frozen=True)
class Format:
    """Sign, exponent and mantissa, with subnormals."""

    name: str
    exponent_bits: int
    mantissa_bits: int
    default_group_size: int | str = "row"
    reserved: tuple[float, ...] = ()  # what the top magnitudes mean, if they are not numbers
    torch_dtype: torch.dtype | None = None

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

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

    def row_bytes(self, columns: int) -> int:
        return (columns * self.bits + 7) // 8


FORMATS = {
    format.name: format
    for format in (
        Format("fp8_e4m3", 4, 3, reserved=(math.nan,), torch_dtype=torch.float8_e4m3fn),
        Format("fp8_e5m2", 5, 2, reserved=(math.inf, *[math.nan] * 3), torch_dtype=torch.float8_e5m2),
        Format("fp6_e3m2", 3, 2),
        Format("fp6_e2m3", 2, 3, default_group_size=64),
        Format("fp4_e2m1", 2, 1, default_group_size=32),
        Format("fp12_e4m7", 4, 7),
    )
}
ALIASES = {"fp8": "fp8_e4m3", "fp6": "fp6_e3m2", "fp4": "fp4_e2m1", "fp12": "fp12_e4m7"}


def get_format(name: str) -> Format:
    lowered = str(name).lower()
    if (format := FORMATS.get(ALIASES.get(lowered, lowered))) is None:
        raise ValueError(f"there is no format {name!r}; {suggestion(lowered, [*ALIASES, *FORMATS])}")
    return format
