"""The residual connection."""

from typing import NamedTuple

import torch

from ...op_builder.all_ops import DecodeBuilder
from ..runtime import DTYPE_CODES, address, aligned, launch
from .norm import has_kernel


class Residual(NamedTuple):
    """What a result is added to, and with what factor."""

    values: torch.Tensor  # [tokens, width], contiguous
    scale: float = 1.0
    gate: torch.Tensor | None = None  # fp32 [tokens, 1], whose sigmoid is a factor too

    def fields(self) -> tuple[int, int, float]:
        return self.values.data_ptr(), address(self.gate), self.scale

    def add(self, result: torch.Tensor) -> torch.Tensor:
        if not has_kernel(result) or result.dtype != self.values.dtype or result.shape[1] % 8:
            return self.reference(result)
        own, result = self._replace(values=aligned(self.values)), aligned(result)
        out = torch.empty_like(result)
        fields = own.fields(), result.data_ptr(), out.data_ptr(), DTYPE_CODES[out.dtype], *out.shape
        launch(DecodeBuilder, "add_residual", out.device, fields)
        return out

    def reference(self, result: torch.Tensor) -> torch.Tensor:
        if self.gate is not None:
            result = result * self.gate.sigmoid().to(result.dtype)
        return torch.add(self.values, result, alpha=self.scale)
