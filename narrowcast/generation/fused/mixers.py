"""The first half of a fused layer: attention, or a Gated DeltaNet."""

from typing import Any

import torch

from ...integrations.transformers import generation as hf
from ...ops import decode
from ...ops.attention import AttentionInputs
from ...ops.decode import DeltaGates, Norm, Residual, Rope, Rotary
from .structure import Call, Parts, attend, optional, required
from .weights import shape_of


class Attention:
    def __init__(self, module: Any, parts: Parts) -> None:
        names = ("qkv_proj",) if hasattr(module, "qkv_proj") else ("q_proj", "k_proj", "v_proj")
        self.qkv, self.output = parts.projection(module, *names), parts.projection(module, "o_proj")
        self.size, self.width = required(module, "head_dim"), shape_of(module.o_proj)[1]
        self.sinks, self.rope = optional(module, "sinks"), parts.variant.rope
        norms = parts.norm(optional(module, "q_norm")), parts.norm(optional(module, "k_norm"))
        # A norm covers one head, or all of them together.
        is_by_head = all(norm is None or len(norm.weight) == self.size for norm in norms)
        self.head_norms = norms if is_by_head else (None, None)
        self.whole_norms = (None, None) if is_by_head else norms

    def __call__(
        self, x: torch.Tensor, norm: Norm | None, residual: Residual | None, call: Call
    ) -> torch.Tensor:
        outputs, tokens, size = self.qkv(x, norm), len(x), self.size
        if len(outputs) == 1:
            kv_width = (outputs[0].shape[1] - self.width) // 2
            outputs = list(outputs[0].split_with_sizes([self.width, kv_width, kv_width], 1))
        query, key = map(decode.rms_norm, outputs, self.whole_norms)
        gate = None
        if query.shape[1] == 2 * self.width:  # each head is followed by the gate of its output
            query, gate = query.view(tokens, -1, 2, size).unbind(2)
        query, key, value = (each.view(tokens, -1, size) for each in (query, key, outputs[2]))
        rope = Rope(size, self.head_norms, self._rotary(call))
        attended = attend(AttentionInputs(query, key, value, self.sinks, rope))
        attended = attended if gate is None else attended * gate.sigmoid()
        return self.output.added(attended.reshape(tokens, -1), residual)

    def _rotary(self, call: Call) -> Rotary | None:
        turned, interleaved = self.rope
        if not turned or call.position_embeddings is None:
            return None
        cos, sin = call.position_embeddings
        return Rotary(cos[0], sin[0], turned * cos.shape[2], interleaved)


class DeltaNet:
    def __init__(self, module: Any, parts: Parts) -> None:
        self.mixer = mixer = required(module, "mixer")  # the model's own, in a RecurrentMixer
        self.is_interleaved = hasattr(mixer, "in_proj_qkvz")  # by key head, as in Qwen3-Next
        names = ("qkvz", "ba") if self.is_interleaved else ("qkv", "z", "b", "a")
        self.inputs = parts.projection(mixer, *(f"in_proj_{name}" for name in names))
        self.output = parts.projection(mixer, "out_proj")
        self.conv = required(required(mixer, "conv1d"), "weight")[:, 0]
        self.constants = required(mixer, "A_log"), required(mixer, "dt_bias")
        norm = parts.norm(required(mixer, "norm"))
        assert norm is not None
        self.norm = norm._replace(offset=0.0)

    def __call__(
        self, x: torch.Tensor, norm: Norm | None, residual: Residual | None, call: Call
    ) -> torch.Tensor:
        (window, state), chunks = hf.states_of(call.cache.state.layers[0]), call.cache.chunks
        if (window.dtype, self.conv.dtype, state.dtype) != (x.dtype, x.dtype, torch.float32):
            raise NotImplementedError(f"the kernels need the convolution in {x.dtype}, and the state in fp32")
        inputs = self.inputs(x, norm)
        qkv, z, b, a = self._deinterleave(*inputs) if self.is_interleaved else inputs
        qkv = decode.conv_update(qkv, window, self.conv, chunks)
        y = decode.delta_rule(qkv, state, DeltaGates(z, b, a, *self.constants), self.norm, chunks)
        return self.output.added(y, residual)

    def _deinterleave(self, qkvz: torch.Tensor, ba: torch.Tensor) -> list[torch.Tensor]:
        parts = self.mixer.fix_query_key_value_ordering(qkvz[None], ba[None])
        query, key, value, *gates = (part[0].flatten(1) for part in parts)
        return [torch.cat([query, key, value], 1), *gates]
