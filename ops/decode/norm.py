"""RMSNorm."""

from typing import NamedTuple

import torch

from ...op_builder.all_ops import DecodeBuilder
from ..runtime import DTYPE_CODES, launch


class Norm(NamedTuple):
    """x / rms(x) x (weight + offset), along the last axis. The weight has the dtype of x."""

    weight: torch.Tensor
    epsilon: float
    offset: float = 0.0

    def reference(self, x: torch.Tensor) -> torch.Tensor:
        x = x.float()
        return (
            x
            * (x.square().mean(-1, keepdim=True) + self.epsilon).rsqrt()
            * (self.weight.float() + self.offset)
        )


def norm_fields(norm: Norm | None) -> tuple[int, float, float]:
    return (norm.weight.data_ptr(), norm.epsilon, norm.offset) if norm else (0, 0, 0)


def norm_arguments(x: torch.Tensor, out: torch.Tensor, norm: Norm | None) -> tuple[object, ...]:
    """RmsNorm in csrc/decode/decode.h."""
    return x.data_ptr(), x.stride(0), out.data_ptr(), DTYPE_CODES[x.dtype], *x.shape, norm_fields(norm)


def has_kernel(x: torch.Tensor) -> bool:
    return x.is_cuda and x.itemsize == 2


def rms_norm(x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    """Of `x` [tokens, width], whose rows may lie apart."""
    if norm is None:
        return x
    if x.shape[1] % 8 or x.stride(0) % 8:
        raise NotImplementedError("the norm's kernel needs a width in multiples of 8")
    if not has_kernel(x):
        return norm.reference(x).to(x.dtype)
    out = x.new_empty(x.shape)
    launch(DecodeBuilder, "rms_norm", x.device, norm_arguments(x, out, norm))
    return out
