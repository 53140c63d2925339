"""What injection did, as data and as a table."""

import io
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import takewhile

import torch
from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text
from torch import nn

from ...ops.gemm import KERNELS
from ..layers import (
    CODES,
    PERM,
    SCALES,
    BatchedExperts,
    QuantizedExperts,
    QuantizedLayer,
    Storage,
    UnfusedExperts,
)
from ..sharding import whole_shape
from .plan import Plan, Step

MAX_UNFOLDED_ROWS = 40
LONGEST_INLINE_NOTE = 32


@dataclass(frozen=True)
class Row:
    name: str
    bytes_before: int
    bytes_after: int
    scheme: str | None = None  # None for a weight that was left alone
    activations: str | None = None
    kernel: str | None = None  # for many rows; the note names any other for few
    relative_error: float | None = None
    note: str = ""  # why the weight was left alone, or why it has no faster kernel


@dataclass(frozen=True)
class Calibration:
    tokens: int
    matrices: int  # a Linear layer has one, and a weight of experts one for each
    uncalibrated: dict[str, int]  # how many of a weight's matrices were rounded to nearest, if any
    min_tokens: int

    def __str__(self) -> str:
        count = sum(self.uncalibrated.values())
        return (
            f"calibrated on {self.tokens} tokens; {count} of {self.matrices} matrices "
            f"were rounded to nearest, for want of {self.min_tokens} tokens or of usable inputs"
        )


@dataclass(frozen=True, repr=False)
class Report:
    """What injection did, which prints as a table. The totals count all parameters, the small ones too."""

    layers: tuple[Row, ...]
    bytes_before: int
    bytes_after: int
    device: torch.device
    kv_cache: tuple[str, ...] = ()  # a line for each kind of layer
    calibration: Calibration | None = None
    split: tuple[str, ...] = ()  # how the model is split over ranks; the sizes are then one rank's

    def __rich__(self) -> Group:
        before, after = self.bytes_before, self.bytes_after
        change = f"{size_text(before)} -> {size_text(after)} ({after / before:.1%})"
        title = Text(f"narrowcast on {self.device}: {change}")
        table = Table(
            "layer", "scheme", "activations", "kernel", title=title, title_justify="left", box=box.MARKDOWN
        )
        measured = any(row.relative_error is not None for row in self.layers)  # a forecast has no errors
        for heading in ("before", "after", *["error"] * measured):
            table.add_column(heading, justify="right")
        table.add_column("note")
        long_notes = dict.fromkeys(row.note for row in self.layers if len(row.note) > LONGEST_INLINE_NOTE)
        marks = {note: f"({number})" for number, note in enumerate(long_notes, 1)}
        for row in self.layers if len(self.layers) <= MAX_UNFOLDED_ROWS else _fold(self.layers):
            error = None if row.relative_error is None else f"{row.relative_error:.2%}"
            sizes = size_text(row.bytes_before), size_text(row.bytes_after)
            cells = (row.name, row.scheme, row.activations, row.kernel, *sizes, *[error] * measured)
            table.add_row(*(Text(cell or "-") for cell in cells), Text(marks.get(row.note, row.note)))
        footnotes = (f"{mark} {note}" for note, mark in marks.items())
        calibration = [str(self.calibration)] if self.calibration else []
        return Group(table, *map(Text, (*footnotes, *calibration, *self.kv_cache, *self.split)))

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=1000, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines() if line.strip())


def make_report(plan: Plan) -> Report:
    """The report of a plan that has been carried out."""
    tensors: dict[str, torch.Tensor] = {}  # the parameters under all their names, and the experts on the host
    for path, module in plan.model.named_modules(remove_duplicate=False):
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        for name, tensor in (
            own | (module.host_tensors() if isinstance(module, QuantizedLayer) else {})
        ).items():
            tensors[f"{path}.{name}".removeprefix(".")] = tensor
    sizes = {name: whole_bytes(tensor) for name, tensor in tensors.items()}
    rows = {
        name: Row(name, sizes[name], sizes[name], note=plan.left_alone[name])
        for name in plan.left_alone.keys() & sizes
    }
    for step in plan.steps:
        if step.site.storage:
            rows[step.site.name + CODES] = _packed_row(step, step.site.storage, sizes)
        else:
            rows[step.site.name] = step_row(step, sizes[step.site.name], sizes[step.site.name])
    after = sum(map(whole_bytes, set(tensors.values())))
    saved = sum(row.bytes_before - row.bytes_after for row in rows.values())
    return Report(tuple(rows[name] for name in sizes if name in rows), after + saved, after, plan.device)


def whole_bytes(parameter: torch.Tensor) -> int:
    """A parameter's full size, whether or not ZeRO-3 holds it in shards."""
    return whole_shape(parameter).numel() * parameter.element_size()


def step_row(step: Step, before: int, after: int) -> Row:
    """All that the plan alone says of a weight."""
    (*earlier, last), layer = step.kernels, step.site.module
    notes = [f"trained, and quantized {step.trained}"] if step.trained else []
    for choice in earlier:
        what = "activations are unquantized" if choice.name == last.name else f"{choice.name} runs"
        notes.append(f"{what} up to {choice.most_rows} rows")
    used = {choice.name for choice in earlier}
    faster = takewhile(lambda name: name != last.name, KERNELS)
    notes += [f"{name} {last.passed_over[name]}" for name in faster if name not in used]
    if step.trained and isinstance(layer, BatchedExperts) and not layer.is_routed:
        notes.append("its block does its own routing")
    return Row(
        step.site.name, before, after, str(step.scheme), last.activations, last.name, note="; ".join(notes)
    )


def _packed_row(step: Step, held: Storage, sizes: dict[str, int]) -> Row:
    site, *tied = step.sites
    after = sum(sizes.get(site.name + suffix, 0) for suffix in (CODES, SCALES, PERM))
    row = step_row(step, held.shape.numel() * held.dtype.itemsize, after)
    notes = [row.note, *_why_not_fused(site.module), *(f"tied to {other.name}" for other in tied)]
    if on_host := getattr(site.module, "on_host", None):
        notes.insert(0, f"in host memory, with {on_host.slots} of {on_host.experts} experts cached")
    return replace(row, relative_error=held.relative_error, note="; ".join(filter(None, notes)))


def _why_not_fused(layer: nn.Module) -> list[str]:
    if not isinstance(layer, QuantizedExperts):
        return []
    if isinstance(layer, UnfusedExperts):
        return [f"not fused: {layer.unfused_reason}"]
    if isinstance(layer, BatchedExperts) and not layer.is_routed:
        return ["not fused: its block does its own routing"]
    if layer.fused_activation is None:
        return ["not fused: the kernels do not have its gate"]
    return [] if len(layer.storage) == 2 else ["not fused: its other weight is unquantized"]


def _fold(rows: tuple[Row, ...]) -> list[Row]:
    """Joins rows that differ only by the numbers in their names: bytes add up, and the error is the worst."""
    alike = defaultdict(list)
    for row in rows:
        name = re.sub(r"(?<![^.])\d+(?![^.])", "*", row.name)
        alike[replace(row, name=name, bytes_before=0, bytes_after=0, relative_error=None)].append(row)
    return [
        replace(
            shared,
            name=group[0].name if len(group) == 1 else f"{shared.name} ({len(group)})",
            bytes_before=sum(row.bytes_before for row in group),
            bytes_after=sum(row.bytes_after for row in group),
            relative_error=max(
                (row.relative_error for row in group if row.relative_error is not None), default=None
            ),
        )
        for shared, group in alike.items()
    ]


def size_text(count: int) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.2f} {unit}"
    return f"{count} B"
