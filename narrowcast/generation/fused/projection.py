"""Linear layers that read the same input: one launch for a few tokens, and their own GEMMs for more."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

import torch
from torch import nn

from ...module_inject.parallel import Group
from ...ops import decode
from ...ops.decode import Matrix, Norm, Residual
from ...ops.gemm import GatedActivation, activate
from .weights import packed_weight, read_linear

# Beyond the first, one early launch of the batch GEMM is faster. Beyond the second, any GEMM is.
FEW_TOKENS, MAX_TOKENS = 8, 16


class Projection:
    def __init__(self, modules: Sequence[nn.Module], dtype: torch.dtype) -> None:
        self.modules = modules
        self.launches: list[list[Matrix]] = []
        self.group: Group | None = None  # whose ranks' results add up
        self.packed = [weight for module in modules if (weight := packed_weight(module))]
        self.why_called: str | None = None  # even for a few tokens
        try:
            matrices, (self.group, *_) = zip(*(read_linear(m, dtype) for m in modules), strict=True)
            self.launches = [list(alike) for _, alike in groupby(matrices, attrgetter("kind"))]
        except NotImplementedError as error:
            self.why_called = f"the decode GEMM {error}"

    def takes(self, x: torch.Tensor) -> bool:
        fits = len(x) <= MAX_TOKENS and bool(self.launches) and decode.fits(x.device, *x.shape)
        return fits and (len(x) <= FEW_TOKENS or not self._takes_batch(x))

    def __call__(self, x: torch.Tensor, norm: Norm | None) -> list[torch.Tensor]:
        """Each layer's output for the normed `x`."""
        if not self.takes(x):
            return self._for_many(decode.rms_norm(x, norm))
        outputs: list[torch.Tensor] = []
        for matrices in self.launches:
            widths = [matrix.values.shape[0] for matrix in matrices]
            outputs += decode.linear(x, matrices, norm).split_with_sizes(widths, 1)
        return outputs

    def activated(self, x: torch.Tensor, norm: Norm | None, activation: GatedActivation) -> torch.Tensor:
        """For a gate and an up projection, as two layers or as one."""
        if self.takes(x) and len(self.launches) == 1:
            return decode.linear(x, self.launches[0], norm, activation)
        outputs = self(x, norm)
        return activation.of(*outputs) if len(outputs) > 1 else activate(outputs[0], activation)

    def added(self, x: torch.Tensor, residual: Residual | None) -> torch.Tensor:
        """The output of a single layer, added to the residual."""
        if not self.takes(x):
            has_gate = residual is not None and residual.gate is not None
            if self.group is None and not has_gate and self._takes_batch(x):
                return decode.batch_linear(x, self.launches[0], residual)[0]
            (y,) = self._for_many(x)
        elif self.group is None:
            return decode.linear(x, self.launches[0], residual=residual)
        else:
            y = self.group.all_reduce(decode.linear(x, self.launches[0]))
        return residual.add(y) if residual else y

    def _takes_batch(self, x: torch.Tensor) -> bool:
        return bool(self.launches) and all(decode.takes_batch(x, matrices) for matrices in self.launches)

    def _for_many(self, x: torch.Tensor) -> list[torch.Tensor]:
        if self._takes_batch(x):
            outputs = [y for matrices in self.launches for y in decode.batch_linear(x, matrices)]
            return [self.group.all_reduce(y) for y in outputs] if self.group else outputs
        if len(self.packed) < len(self.modules):
            return [module(x) for module in self.modules]
        # Layers that take the same FP8 form of the input share it.
        layouts = {weight.plan(x, len(x)).input_layout for weight in self.packed}
        shared = self.packed[0].prepare_input(x, len(x)) if len(layouts) == 1 else x
        pairs = zip(self.packed, self.modules, strict=True)
        return [weight.matmul(shared, bias=module._parameters.get("bias")) for weight, module in pairs]
