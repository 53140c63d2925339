"""The second half of a fused layer: a gated MLP, or a mixture of experts."""

from collections.abc import Callable
from typing import Any

import torch

from ...ops import decode
from ...ops.decode import Norm, Residual, Router
from ...ops.gemm import GatedActivation
from .projection import MAX_TOKENS
from .structure import Call, Parts, optional, required
from .weights import ExpertMatrices, base_of, read_experts, read_linear

MAX_ROUTER_TOKENS = 256  # its weight is so small that the decode GEMM is the faster for longer


class Mlp:
    def __init__(self, module: Any, parts: Parts) -> None:
        names = ("gate_up_proj",) if hasattr(module, "gate_up_proj") else ("gate_proj", "up_proj")
        self.up, self.down = parts.projection(module, *names), parts.projection(module, "down_proj")
        self.activation = GatedActivation(parts.variant.activation)

    def __call__(
        self, x: torch.Tensor, norm: Norm | None, residual: Residual | None, call: Call
    ) -> torch.Tensor:
        return self.down.added(self.up.activated(x, norm, self.activation), residual)


class Moe:
    def __init__(self, module: Any, parts: Parts) -> None:
        self.experts, gate = module.experts, required(module, "gate", "router")
        required(base_of(gate), "weight")
        try:
            self.logits = read_linear(gate, parts.dtype, is_router=True)[0]
        except NotImplementedError as error:
            raise NotImplementedError(f"for its router, the decode GEMM {error}") from None
        if not isinstance(self.logits.values, torch.Tensor):
            raise NotImplementedError("the router is quantized")
        self.router = _router(base_of(gate), module, *parts.variant.routing)
        self.matrices: ExpertMatrices | None = None
        try:
            self.matrices = read_experts(self.experts, parts.dtype)
        except NotImplementedError as error:
            parts.note(module, ("experts",), f"the decode GEMM {error}")
        shared = optional(module, "shared_expert", "shared_experts")
        self.shared = None if shared is None else Mlp(shared, parts)
        is_gated = optional(module, "shared_expert_gate") is not None
        self.shared_gate = parts.projection(module, "shared_expert_gate") if is_gated else None

    def __call__(
        self, x: torch.Tensor, norm: Norm | None, residual: Residual | None, call: Call
    ) -> torch.Tensor:
        run = self._op_for(x)
        if run is None or (run is decode.batch_experts and self.shared):
            x, norm = decode.rms_norm(x, norm), None  # so that several GEMMs do not each apply it
        if self.shared:
            residual = residual or Residual(torch.zeros_like(x))
            gated = residual._replace(gate=self._shared_gate(x, norm))
            residual = residual._replace(values=self.shared(x, norm, gated, call))
        y: torch.Tensor
        if run is None or self.matrices is None:
            ids, weights = decode.top_k(self._logits(x, norm), self.router)
            if self.matrices is None:  # other experts take the types that transformers' routers give
                ids, weights = ids.long(), weights.to(x.dtype)
            y = self.experts(x, ids, weights)
            return residual.add(y) if residual else y
        up, down, activation, group, first = self.matrices
        chosen = decode.top_k(self._logits(x, norm), self.router._replace(first_expert=first))
        if group is None:
            return run(x, up, down, activation, *chosen, norm, residual)
        y = group.all_reduce(run(x, up, down, activation, *chosen, norm))
        return residual.add(y) if residual else y

    def _op_for(self, x: torch.Tensor) -> Callable[..., torch.Tensor] | None:
        """None if the experts' own module is to be called."""
        if self._is_for_few(x):
            return decode.experts
        takes = self.matrices and decode.takes_experts(x, *self.matrices[:3], self.router.k)
        return decode.batch_experts if takes else None

    def _is_for_few(self, x: torch.Tensor) -> bool:
        """Unsorted, an expert is multiplied once for each token that chose it.

        That pays until the slots are a quarter of the experts, or with adapters as many as the experts.
        """
        count, k = self.logits.values.shape[0], self.router.k
        if self.matrices is None or k > decode.MAX_TOP_K:
            return False
        slots = count if self.matrices.up.adapter or self.matrices.down.adapter else count // 4
        if len(x) > min(max(slots // k, 1), MAX_TOKENS):
            return False
        return decode.fits(x.device, 1, max(x.shape[1], k * self.matrices.down.values.shape[2]))

    def _logits(self, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        """In fp32, as 16 bits would make ties."""
        weight, bias, adapter = self.logits
        if not decode.has_kernel(x) or (len(x) <= MAX_ROUTER_TOKENS and decode.fits(x.device, *x.shape)):
            return decode.linear(x, [self.logits], norm, dtype=torch.float32)
        assert isinstance(weight, torch.Tensor)
        x = decode.rms_norm(x, norm)
        logits = torch.mm(x, weight.T, out_dtype=torch.float32)
        if adapter:
            logits += x @ adapter.a.T @ adapter.b.T * adapter.scaling
        return logits if bias is None else logits + bias

    def _shared_gate(self, x: torch.Tensor, norm: Norm | None) -> torch.Tensor | None:
        if self.shared_gate is None:
            return None
        if self.shared_gate.takes(x):
            return decode.linear(x, self.shared_gate.launches[0], norm, dtype=torch.float32)
        return self.shared_gate(x, norm)[0].float()


def _router(gate: Any, block: Any, sigmoid: bool, normalizes: bool) -> Router:
    def setting(*names: str, default: Any = None) -> Any:
        return optional(gate, *names, default=optional(block, *names, default=default))

    if (k := setting("top_k")) is None:
        raise NotImplementedError(f"{type(gate).__name__} has no top_k")
    scale = setting("routed_scaling_factor", "router_scaling_factor", default=1.0)
    correction = setting("e_score_correction_bias")
    groups, top_groups = setting("num_group", "n_group", default=1), setting("topk_group", default=1)
    if groups > top_groups and correction is None:
        # DeepSeek-V2's rule. It so often chooses as DeepSeek-V3's does that the probe may see no difference.
        raise NotImplementedError(f"{type(gate).__name__} does not rank its groups by corrected scores")
    return Router(k, sigmoid, normalizes, scale, correction, groups, top_groups)
