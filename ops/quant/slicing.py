"""Cuts a tensor into equal shards and joins them again. A quantized one keeps every value."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from . import int4, nvfp4
from .formats import FORMATS
from .grouping import GroupSize, scales_shape
from .packing import is_in_blocks, pack, unpack
from .tensor import QuantizedTensor


@dataclass(frozen=True)
class Slicing:
    """`count` equal shards along `axis`.

    An axis may consist of `sections`, such as the gate's rows and the up projection's. Each is cut alike.
    """

    axis: int
    count: int
    sections: int = 1

    def shard_shape(self, whole: Sequence[int]) -> torch.Size:
        return torch.Size(size // self.count if i == self.axis else size for i, size in enumerate(whole))

    def whole_shape(self, shard: Sequence[int]) -> torch.Size:
        return torch.Size(size * self.count if i == self.axis else size for i, size in enumerate(shard))

    def unsupported_reason(
        self, shape: Sequence[int], group_size: GroupSize | None = None, act_order: bool = False
    ) -> str | None:
        """Why a tensor of `shape`, with a scale for each `group_size` if it is quantized, cannot be cut."""
        length = shape[self.axis] // self.sections
        if shape[self.axis] % (self.sections * self.count):
            return f"{length} does not divide by {self.count}"
        if act_order and self.axis == len(shape) - 1:
            return "its inputs are in activation order"
        if group_size is None or self._shards_per_scale(shape, group_size):
            return None
        return f"{length} / {self.count} is no multiple of the {self._extent(shape, group_size)} in a group"

    def take(self, tensor: torch.Tensor, index: int) -> torch.Tensor:
        """A copy of the shard `index`."""
        shard = torch.unflatten(tensor, self.axis, (self.sections, self.count, -1)).select(
            self.axis + 1, index
        )
        return shard.clone(memory_format=torch.contiguous_format).flatten(self.axis, self.axis + 1)

    def join(self, shards: Sequence[torch.Tensor]) -> torch.Tensor:
        in_sections = [shard.unflatten(self.axis, (self.sections, -1)) for shard in shards]
        return torch.stack(in_sections, self.axis + 1).flatten(self.axis, self.axis + 2)

    def take_quantized(self, q: QuantizedTensor, index: int) -> QuantizedTensor:
        if reason := self.unsupported_reason(q.shape, q.group_size, q.perm is not None):
            raise ValueError(f"{q} cannot be cut along axis {self.axis}: {reason}")
        if self._cuts_bytes(q.shape, q.format):
            codes = self.take(q.codes, index)
        else:
            codes = _packed(self.take(_unpacked(q), index), q.format)
        sharing = self._shards_per_scale(q.shape, q.group_size)
        scales = self._stored(self._of_scales(sharing).take(self._scales(q), index // sharing), q)
        perm = self.take(q.perm, index) if q.perm is not None and self.axis < q.perm.ndim - 1 else q.perm
        return replace(q, codes=codes, scales=scales, shape=self.shard_shape(q.shape), perm=perm)

    def join_quantized(self, shards: Sequence[QuantizedTensor]) -> QuantizedTensor:
        """The tensor from which `take_quantized` made `shards`."""
        first, shape = shards[0], self.whole_shape(shards[0].shape)
        if self._cuts_bytes(shape, first.format):
            codes = self.join([q.codes for q in shards])
        else:
            codes = _packed(self.join([_unpacked(q) for q in shards]), first.format)
        sharing = self._shards_per_scale(shape, first.group_size)
        scales = self._stored(
            self._of_scales(sharing).join([self._scales(q) for q in shards[::sharing]]), first
        )
        perms = [q.perm for q in shards if q.perm is not None and self.axis < q.perm.ndim - 1]
        return replace(
            first, codes=codes, scales=scales, shape=shape, perm=self.join(perms) if perms else first.perm
        )

    def _extent(self, shape: Sequence[int], group_size: GroupSize) -> int:
        """How many values along the axis share a scale."""
        if isinstance(group_size, str):
            return shape[self.axis] if group_size == "tensor" or self.axis == len(shape) - 1 else 1
        last = group_size if isinstance(group_size, tuple) else (group_size,)
        return ((1,) * (len(shape) - len(last)) + last)[self.axis]

    def _shards_per_scale(self, shape: Sequence[int], group_size: GroupSize) -> int:
        """How many neighbouring shards have the same scales, or 0 if a group would straddle two unevenly."""
        if scales_shape(shape, group_size)[self.axis] == 1:
            return self.count
        length, extent = shape[self.axis] // (self.sections * self.count), self._extent(shape, group_size)
        if length % extent == 0:
            return 1
        lies_in_a_group = self.sections == 1 and extent % length == 0 and shape[self.axis] % extent == 0
        return extent // length if lies_in_a_group else 0

    def _of_scales(self, sharing: int) -> "Slicing":
        return self if sharing == 1 else Slicing(self.axis, self.count // sharing)

    def _scales(self, q: QuantizedTensor) -> torch.Tensor:
        """The scales to cut, one for each group. A row of NVFP4's or of compact INT4's holds more."""
        if self.axis < len(q.shape) - 1 or q.format not in ("nvfp4", "int4"):
            return q.scales
        if q.format == "int4":
            return int4.as_words(q.scales, q.groups_in_row)
        return nvfp4.split(q.scales, q.shape[-1])[0].view(torch.uint8)

    def _stored(self, scales: torch.Tensor, source: QuantizedTensor) -> torch.Tensor:
        """What was made of the `_scales` of `source`, as its format stores so many."""
        if self.axis < len(source.shape) - 1:
            return scales
        if source.format == "nvfp4":
            return nvfp4.join(scales, nvfp4.split(source.scales, source.shape[-1])[1])
        if source.format == "int4" and source.scales.itemsize == 2:
            return int4.compact(
                scales, source.scales.dtype, int4.is_symmetric(source.scales, source.groups_in_row)
            )
        return scales.to(FORMATS[source.format].scales_dtype(scales.shape[-1]))

    def _cuts_bytes(self, shape: Sequence[int], format: str) -> bool:
        """Whether a shard's codes are a slice of the bytes. A row's bit order depends on its length."""
        if self.axis < len(shape) - 1:
            return True
        spec, length = FORMATS[format], shape[-1] // (self.sections * self.count)
        return is_in_blocks(spec, length) or (
            not is_in_blocks(spec, shape[-1]) and length * spec.bits % 8 == 0
        )


def _unpacked(q: QuantizedTensor) -> torch.Tensor:
    return unpack(q.codes.flatten(0, -2), FORMATS[q.format], q.shape[-1]).reshape(q.shape)


def _packed(codes: torch.Tensor, format: str) -> torch.Tensor:
    return pack(codes.flatten(0, -2), FORMATS[format]).contiguous().view(*codes.shape[:-1], -1)
