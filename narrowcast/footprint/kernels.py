"""Proxies of the GPU's kernels. Each allocates and keeps what the real one does, and computes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from ..module_inject.planning import Step
from ..ops.gemm import KERNELS, KernelChoice, LowRank
from ..ops.gemm.kernels import convert_matmul
from ..ops.gemm.kernels.dequantize_matmul import BUFFER_BYTES, GRADIENT_BUFFER_BYTES
from ..ops.runtime import needs_gradient


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shape: Any, scratch: Any, kept: Any, keeps_output: bool, *inputs: Any) -> Any:
        ctx.inputs, ctx.scratch = [(tensor.shape, tensor.dtype) for tensor in inputs], scratch[1]
        _buffer, output = buffer(scratch[0]), torch.empty(shape, dtype=inputs[0].dtype, device="meta")
        ctx.save_for_backward(*kept, *[output] * keeps_output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _kept, _buffer = ctx.saved_tensors, buffer(ctx.scratch)  # under checkpointing, that recomputes them
        needed = zip(ctx.inputs, ctx.needs_input_grad[4:], strict=True)
        gradients = (gradient.new_empty(shape, dtype=dtype) if n else None for (shape, dtype), n in needed)
        return None, None, None, None, *gradients


def kernel(
    shape: Sequence[int],
    *inputs: torch.Tensor,
    kept: Sequence[torch.Tensor] = (),
    keeps_output: bool = False,
    scratch: tuple[int, int] = (0, 0),  # bytes, in the forward and in the backward pass
) -> torch.Tensor:
    output: torch.Tensor = _Kernel.apply(shape, scratch, kept, keeps_output, *inputs)
    return output


def buffer(size: int) -> torch.Tensor:
    return torch.empty(size // 2, dtype=torch.float16, device="meta")  # the tracker would fill integers


@dataclass
class PlannedWeight:
    """A weight [N, K] or [experts, N, K], as the plan will leave it."""

    values: nn.Parameter
    shape: torch.Size
    step: Step | None  # None if it stays as it is
    on_hopper: bool
    adapter: LowRank | None = None  # of experts

    @property
    def is_packed(self) -> bool:
        return self.step is not None and not self.step.trained

    def choice(self, m: int) -> KernelChoice:
        assert self.step is not None
        return next(choice for choice in self.step.kernels if m <= (choice.most_rows or m))

    def converted_bytes(self, m: int) -> int:
        return convert_matmul.chunk_size(self.shape)[1] if self.choice(m).name == "convert_matmul" else 0

    def packed_scratch(self, m: int, itemsize: int) -> tuple[int, int]:
        """The bytes that a GEMM of `m` rows takes for a moment, and those that its input's gradient takes."""
        choice, dequantized = self.choice(m), self.shape.numel() * itemsize
        forward = m * self.shape[-1] * (choice.activations == "fp8") + self.converted_bytes(m)
        forward += min(dequantized, BUFFER_BYTES) * (choice.name == "dequantize_matmul")
        backward = min(dequantized, GRADIENT_BUFFER_BYTES if len(self.shape) == 3 else BUFFER_BYTES)
        return forward, 0 if self.on_hopper else backward

    def gemm(self, x: torch.Tensor) -> torch.Tensor:
        n, k, size = self.shape[-2], x.shape[-1], self.shape.numel()
        m, shape, trains = x.numel() // k, (*x.shape[:-1], n), self.values.requires_grad
        inputs, kept, scratch = [x, self.values], [x] * trains, (0, 0)
        if self.is_packed:
            scratch = self.packed_scratch(m, x.itemsize)
        elif self.step:  # trained in FP8
            kept, scratch = [buffer(m * k * trains)], (m * k + size, m * n + max(m * n, size))
        if self.adapter:  # the kernels take copies of the factors
            factors = [factor.to(x.dtype, copy=True) for factor in self.adapter]
            inputs += factors
            kept += [x, *factors, x.new_empty(m, factors[0].shape[1])]
        return kernel(shape, *inputs, kept=kept, scratch=scratch)


def run_experts(weights: list[PlannedWeight], x: torch.Tensor, routing: torch.Tensor) -> torch.Tensor:
    """The steps of `ops.moe.run_experts`. `routing` has a weight for each slot."""
    *ups, down = weights
    m, k, is_frozen = routing.numel(), x.shape[-1], all(w.is_packed and not w.adapter for w in weights)
    if is_frozen and needs_gradient(x, routing):  # only the inputs are kept
        # The activation's output and its gradient live throughout the backward pass, and the gradient of its
        # input lies first beside that input, and then beside the gradient of the rows.
        hidden_bytes, scratch = m * down.shape[-1] * x.itemsize, max(ups[0].packed_scratch(m, x.itemsize))
        peak = 4 * hidden_bytes + max(2 * hidden_bytes, m * k * x.itemsize + scratch)
        carrier = kernel(x.shape, x, routing, kept=[x, routing], scratch=(0, peak))
        return carrier + run_experts(weights, x.detach(), routing.detach())
    choice = ups[0].choice(m) if is_frozen and len(ups) == 1 else None
    if choice and KERNELS[choice.name].epilogue_multiple:
        rows = m * k * (1 if choice.activations == "fp8" else x.itemsize)
        hidden = kernel((m, down.shape[-1]), x, scratch=(rows + ups[0].converted_bytes(m), 0))
    else:
        gate_up = [up.gemm(kernel((m, k), x)) for up in ups]
        hidden = kernel((m, down.shape[-1]), *gate_up, kept=gate_up)
        del gate_up
    outputs = down.gemm(hidden)
    del hidden
    return kernel(x.shape, outputs, routing, kept=[outputs, routing])


class FusedAttention(TorchFunctionMode):
    """Attention that forms no scores, as on a GPU. PyTorch's would on the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_attend if func is F.scaled_dot_product_attention else func)(*args, **kwargs or {})


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *_: Any,
    **__: Any,
) -> torch.Tensor:
    kept = [query, key, value] + ([] if attn_mask is None else [attn_mask.to(query.dtype)])
    batch, heads, tokens, _size = query.shape
    shape = batch, tokens, heads, value.shape[-1]  # the order in which the kernels write it
    scratch = 0, 4 * query.numel()  # the query's gradient is summed in fp32
    return kernel(shape, query, key, value, kept=kept, keeps_output=True, scratch=scratch).transpose(1, 2)
