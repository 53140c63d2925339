"""A fused decoder layer: a mixer and a feed-forward block, each between norms, and added to the residual."""

from typing import Any

import torch

from ...ops.decode import Residual, rms_norm
from .feed_forward import Mlp, Moe
from .mixers import Attention, DeltaNet
from .structure import Call, Parts, Variant, optional, required

# The norms before and after the mixer, and those before and after the feed-forward block.
PRE_NORMS = "input", "", "post_attention", ""
SANDWICH_NORMS = (
    ("input", "post_attention", "pre_feedforward", "post_feedforward"),  # as Gemma names them
    ("input", "post_self_attn", "post_attention", "post_mlp"),  # as GLM-4 does
)


class FusedLayer:
    """It reads the tensors of `layer`. It raises NotImplementedError if that has other modules."""

    def __init__(self, layer: Any, variant: Variant, dtype: torch.dtype) -> None:
        parts = Parts(variant, dtype)
        mixer = required(layer, "self_attn", "linear_attn")
        block = required(layer, "mlp", "block_sparse_moe", "feed_forward")
        halves: list[Any] = [
            (DeltaNet if mixer is optional(layer, "linear_attn") else Attention)(mixer, parts),
            (Moe if hasattr(block, "experts") else Mlp)(block, parts),
        ]
        names = next((each for each in SANDWICH_NORMS if hasattr(layer, f"{each[-1]}_layernorm")), PRE_NORMS)
        norms = [parts.norm(optional(layer, f"{name}_layernorm")) for name in names]
        self.halves = list(zip(norms[::2], halves, norms[1::2], strict=True))
        self.scale, self.slower = optional(layer, "residual_multiplier", default=1.0), parts.slower

    def __call__(self, hidden_states: torch.Tensor, call: Call) -> torch.Tensor:
        x = hidden_states[0].contiguous()
        for before, half, after in self.halves:
            residual = Residual(x, self.scale)
            if after is None:
                x = half(x, before, residual, call)
            else:
                x = residual.add(rms_norm(half(x, before, None, call), after))
        return x[None]
