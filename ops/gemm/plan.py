"""What a GEMM kernel is chosen for and given, and the plan that runs it.

A GEMM multiplies x [M, K] by a weight [N, K], or each group of x's rows by one of [groups, N, K].
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ...op_builder.builder import CUDAOpBuilder
from ..quant import FORMATS, GroupSize, QuantizedTensor
from .activation_order import permute_columns
from .activations import GatedActivation
from .groups import add_bias
from .inputs import Input, InputLayout, quantize_input

MAX_ROWS = 2**30

ScaleRow = tuple[torch.dtype, int]  # a weight's `scale_row`


class Problem(NamedTuple):
    """All that the choice of a kernel depends on, but for M."""

    format: str
    group_size: GroupSize
    shape: tuple[int, ...]  # of the weight
    dtype: torch.dtype  # of the output
    device: torch.device
    activations: str
    fast_accum: bool = True
    gated: bool = False  # whether the epilogue applies an activation; known only to the choice of a tiling

    @property
    def groups(self) -> int:
        return max(self.shape[0], 1) if len(self.shape) == 3 else 1

    @property
    def bits(self) -> int:
        return FORMATS[self.format].bits


class Operands(NamedTuple):
    """The tensors of one call, already checked."""

    x: Input
    weight: QuantizedTensor
    group_sizes: torch.Tensor | None = None  # contiguous; None for a Linear layer
    bias: torch.Tensor | None = None  # [N] or [groups, N], contiguous and in the dtype of `x`
    out: torch.Tensor | None = None  # a kernel may write here, or return another tensor


@dataclass(frozen=True)
class Kernel:
    """An entry of the table in kernels/table.py."""

    unsupported_reason: Callable[[Problem], str | None]
    run: Callable[["GemmPlan", Operands], torch.Tensor]  # M, N and K are not zero
    builder: type[CUDAOpBuilder] | None = None  # if the kernel is ours
    tiling: Callable[[Problem, int], Any] | None = None  # for a given M
    max_m: Callable[[Problem], int | None] | None = None  # beyond which the next kernel is faster
    needs_fp8_activations: bool = False
    # With an epilogue, it adds each group's bias, and fuses a gated activation if N is a multiple of this.
    epilogue_multiple: int | None = None


class GemmPlan(NamedTuple):
    """How a Problem runs at one M. It is cached, and holds no tensor's address, since ZeRO-3 moves them."""

    kernel: Kernel
    input_layout: InputLayout | None  # if `x` is quantized to FP8
    activation: GatedActivation | None
    fuses_activation: bool
    tiling: Any = None
    sizes: tuple[object, ...] = ()  # GemmSizes in csrc/gemm/bindings.h
    starts_early: bool = False  # whether it may, since the kernel before it writes nothing but `x`

    def run(self, operands: Operands) -> torch.Tensor:
        """Runs the kernel, after any permuting of `x`, and in PyTorch whatever its epilogue cannot do."""
        x, weight, group_sizes, bias, _ = operands
        if weight.perm is not None:
            assert isinstance(x, torch.Tensor)
            permuted = permute_columns(x, weight.perm, group_sizes)
            operands = Operands(permuted, replace(weight, perm=None), *operands[2:])
            self = self._replace(starts_early=True)
        if self.input_layout is not None:
            operands = Operands(quantize_input(operands.x, self.input_layout), *operands[1:])
        if bias is None or group_sizes is None or self.kernel.epilogue_multiple:
            y = self.kernel.run(self, operands)
        else:
            y = add_bias(self.kernel.run(self, operands._replace(bias=None)), bias, group_sizes)
        return y if self.activation is None or self.fuses_activation else self.activation(y)
