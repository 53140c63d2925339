"""Makes Llama 4's MoE block send a token through its chosen experts alone.

transformers' sends every token through every expert, scaled by a score that is mostly zero.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn

from ..sharding import is_sharded
from .base import MixedIn, mix_in
from .experts import BatchedExperts

PROBE_TOKENS = 5


class SparseBlock(MixedIn):
    router: nn.Module
    experts: nn.Module
    shared_expert: nn.Module
    top_k: int

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        return self.shared_expert(x) + self.experts(x, ids, weights), logits


def make_sparse(model: nn.Module) -> None:
    for block in model.modules():
        experts = block._modules.get("experts")
        if (
            isinstance(experts, BatchedExperts)
            and not isinstance(block, SparseBlock)
            and not is_sharded(*block.parameters())
            and _is_sparse(block, experts)
        ):
            mix_in(block, SparseBlock)
            experts.is_routed = True


def _toy_experts(count: int, x: torch.Tensor, ids: Any = None, weights: Any = None) -> Any:
    """Cheap, different from each other, and not linear. Like real ones, they map zero to zero."""
    if ids is None:
        expert = torch.arange(count, device=x.device).repeat_interleave(len(x) // count)
        return x.sin() * (expert[:, None] + 1)
    return ((x[:, None] * weights[..., None]).sin() * (ids[..., None] + 1)).sum(1)


def _is_sparse(block: nn.Module, experts: BatchedExperts) -> bool:
    """Whether SparseBlock's forward equals the block's own, around toy experts."""
    layer = experts.as_experts()
    count, _, hidden = layer.up.shape
    count = getattr(experts, "num_experts", count)  # this rank may hold only some
    has_bias = layer.up_bias is not None or layer.down_bias is not None
    if has_bias or experts.fused_activation is None or "forward" in vars(block):
        return False
    toy: Any = copy.copy(block)
    vars(toy).update(experts=partial(_toy_experts, count), shared_expert=torch.tanh)
    x = torch.randn(1, PROBE_TOKENS, hidden, generator=torch.Generator().manual_seed(0), device="cpu")
    try:
        x = x.to(next(p for p in toy.router.parameters() if p.is_floating_point()))
        with torch.no_grad():
            expected, given = toy.forward(x), SparseBlock.forward(toy, x)
        torch.testing.assert_close(given, expected, rtol=0.02, atol=0.02 * count)
    except Exception:  # whatever it is, it is another kind of block
        return False
    return set(block._modules) == {"router", "experts", "shared_expert"}
