"""What a checkpoint format provides: a way to find its quantized weights, and perhaps one to write them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from ...module_inject.config import Scheme
from ...module_inject.layers import QuantizedExperts
from ...module_inject.planning import Site
from ...ops import QuantizedTensor
from ...ops.quant import FORMATS, nvfp4
from ..reader import Checkpoint

Tensors = dict[str, torch.Tensor]
CodesAndScales = tuple[torch.Tensor, ...]  # and then the perm, of a weight in activation order
Weights = Mapping[str, tuple[Scheme, torch.Size]]  # a model's quantized ones, by name

CHUNK_ROWS = 1024  # bounds the temporaries of repacking


class Unsupported(Exception):
    """What a checkpoint has that we cannot hold exactly."""


class StoredWeight(NamedTuple):
    """A weight that a checkpoint holds quantized."""

    keys: tuple[str, ...]  # of the tensors that hold it
    scheme: Scheme
    shape: torch.Size  # [out, in] or [experts, out, in]
    codes_and_scales: Callable[[], CodesAndScales]  # reads them, in our layout
    may_be_transposed: bool = False  # it lies as the unquantized checkpoint's would, whichever way that is

    def read(self) -> QuantizedTensor:
        codes, scales, *perm = self.codes_and_scales()
        q = QuantizedTensor(codes, scales, self.scheme.weights, self.shape, self.scheme.group_size, *perm)
        values = (
            nvfp4.group_scales(scales, self.shape[-1])
            if q.format == "nvfp4"
            else scales[..., : q.groups_in_row]
        )
        if not values.isfinite().all():
            raise ValueError(f"a scale of {self.keys[0]} holds a NaN or an infinity; repair the checkpoint")
        reserved = len(
            getattr(FORMATS[self.scheme.weights], "reserved", ())
        )  # only formats of 8 bits have any
        if reserved and codes.numel() and (codes & 0x7F).max() >= 0x80 - reserved:
            raise ValueError(f"{self.keys[0]} in the checkpoint holds a NaN or an infinity; repair it")
        if perm and (perm[0].sort().values != torch.arange(self.shape[-1], device="cpu")).any():
            raise ValueError(
                f"the activation order of {self.keys[0]} is no permutation; repair the checkpoint"
            )
        return q


# Yields each quantized weight, by the key that it would have unquantized.
Finder = Callable[[Checkpoint], Iterator[tuple[str, StoredWeight]]]


class Encoder(Protocol):
    """Turns a model's state dict into the checkpoint's tensors, a module at a time."""

    def __init__(self, model: Any, weights: Weights) -> None:
        """Refuses a model that the format cannot hold. It may be on the meta device."""

    def quantization_config(self) -> dict[str, Any]: ...

    def encode(self, tensors: Tensors) -> Tensors: ...


def has_plain_experts(site: Site) -> bool:
    """Whether each of its experts amounts to three Linear layers without biases: gate, up and down."""
    module = site.module
    is_gated = issubclass(site.kind, QuantizedExperts) and site.attribute in ("gate_up_proj", "down_proj")
    return (
        is_gated
        and hasattr(module, "gate_up_proj")
        and getattr(module, "is_concatenated", True)
        and not hasattr(module, "gate_up_proj_bias")
    )
