"""Runs PyTorch code on shapes alone, and counts the bytes that its tensors would take."""

import weakref
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

MAX_COMPUTED = 2**24  # values in a tensor
READS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}

T = TypeVar("T")


class Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def is_computed(self) -> bool:
        return (
            not (self.dtype.is_floating_point or self.dtype.is_complex) and self.shape.numel() <= MAX_COMPUTED
        )


class Scalar(NamedTuple):
    value: Any
    kind: type  # 1 and 1.0 are equal, but promote differently


class MemoryTracker(TorchDispatchMode):
    """Counts the tensors that are made while it is entered, for as long as they live.

    Floating-point tensors are on the meta device. Positions, masks and indexes are on the CPU, since models
    branch on them. Those that derive from a meta tensor are zero.
    """

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self.rise = 0  # the most that `live` has grown from one `mark` to the next
        self._marked: int | None = None

    def mark(self) -> None:
        self._marked = self.live

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view:
            return op(*args, **kwargs or {})
        given = list(_flatten([args, *(kwargs or {}).values()], torch.Tensor))
        result = _run(op, args, kwargs or {}, all_known=not any(tensor.is_meta for tensor in given))
        old = {tensor.untyped_storage() for tensor in given}
        for storage in {tensor.untyped_storage() for tensor in _flatten([result], torch.Tensor)} - old:
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)
        if self._marked is not None:
            self.rise = max(self.rise, self.live - self._marked)


def _run(op: Any, args: Any, kwargs: dict[str, Any], all_known: bool) -> Any:
    if op is torch.ops.aten._local_scalar_dense.default and not all_known:
        return torch.zeros((), dtype=args[0].dtype).item()
    if READS_VALUES.intersection(op.tags) and (all_known or op is torch.ops.aten.index.Tensor):
        return op(*args, **kwargs)
    if torch.Tag.inplace_view in op.tags or op is torch.ops.aten._unsafe_view.default:
        return op(*args, **kwargs)
    if op.__name__.partition(".")[0].endswith("_"):  # in place
        return op(*args, **kwargs) if all_known else args[0]

    def on(device: str) -> dict[str, Any]:
        return kwargs | {"device": torch.device(device)} if "device" in kwargs else kwargs

    layouts = _result_layouts(op, _describe(args), _describe(list(on("meta").items())))
    if all_known and all(layout.is_computed for layout in _flatten([layouts], Layout)):
        return op(*args, **on("cpu"))
    return _build(layouts, computed=True)


@lru_cache(maxsize=4096)  # layers repeat themselves, and many meta kernels are slow Python
def _result_layouts(op: Any, args: Any, kwargs: Any) -> Any:
    return _describe(op(*_build(args), **dict(_build(kwargs))))


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Layout(value.shape, value.stride(), value.dtype)
    if isinstance(value, list | tuple):
        return tuple(map(_describe, value))
    return Scalar(value, type(value))


def _build(described: Any, computed: bool = False) -> Any:
    if isinstance(described, Scalar):
        return described.value
    if not isinstance(described, Layout):
        return tuple(_build(inner, computed) for inner in described)
    shape, strides, dtype = described.shape, described.strides, described.dtype
    if computed and described.is_computed:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _flatten(values: Iterable[Any], kind: type[T]) -> Iterator[T]:
    for value in values:
        if isinstance(value, kind):
            yield value
        elif isinstance(value, list | tuple):
            yield from _flatten(value, kind)
