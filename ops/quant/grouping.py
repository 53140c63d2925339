"""Group sizes, which say what values share a scale."""

import math
from collections.abc import Sequence
from typing import NamedTuple

GroupSize = int | str | tuple[int, int]
BLOCK = (128, 128)


def parse_group_size(given: object) -> GroupSize:
    if isinstance(given, str) and given.lower() in ("row", "tensor"):
        return given.lower()
    if type(given) is int and given > 0:
        return given
    if isinstance(given, list | tuple) and tuple(given) == BLOCK:
        return BLOCK
    raise ValueError(
        f'group_size is {given!r}, but must be a positive integer, "row", "tensor" or [128, 128]'
    )


def has_row_scales(group_size: GroupSize, columns: int) -> bool:
    return group_size == "row" or (isinstance(group_size, int) and group_size >= columns)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def scales_shape(shape: Sequence[int], group_size: GroupSize) -> tuple[int, ...]:
    """The shape of the scales, which have as many axes as the values."""
    if len(shape) < (needed := 2 if isinstance(group_size, tuple) else 1):
        raise ValueError(
            f"group_size {group_size!r} needs {needed} or more axes, but the shape is {list(shape)}"
        )
    if isinstance(group_size, tuple):
        return (*shape[:-2], ceil_div(shape[-2], group_size[0]), ceil_div(shape[-1], group_size[1]))
    if isinstance(group_size, int):
        return (*shape[:-1], ceil_div(shape[-1], group_size))
    return (*shape[:-1], 1) if group_size == "row" else (1,) * len(shape)


class Grouping(NamedTuple):
    """A tensor seen as a stack of matrices cut into rectangles, as in csrc/quantize/quantize.h."""

    rows: int  # of the whole stack
    columns: int
    matrix_rows: int
    group_rows: int
    group_columns: int

    @classmethod
    def of(cls, shape: Sequence[int], group_size: GroupSize) -> "Grouping":
        rows, columns = math.prod(shape[:-1]), shape[-1]
        if isinstance(group_size, tuple):
            return cls(rows, columns, shape[-2], *group_size)
        if isinstance(group_size, int):
            return cls(rows, columns, rows, 1, min(group_size, columns))
        return cls(rows, columns, rows, 1 if group_size == "row" else rows, columns)
