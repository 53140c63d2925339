"""One call of attention over the pool: it appends the pass's keys and values, and attends."""

from itertools import accumulate
from typing import Any

import torch

from ...ops.attention import AttentionInputs, PackedPrompts, prefill_attention
from .batch import ForwardBatch, to_device
from .layout import AttentionCall
from .pool import QuantizedLayer, UnquantizedLayer


class Attention:
    def __init__(
        self, call: AttentionCall, cache: UnquantizedLayer | QuantizedLayer, is_shared: bool
    ) -> None:
        """A later layer attends to the same keys if `is_shared`."""
        self.call, self.cache, self.is_shared = call, cache, is_shared

    def refresh(self) -> None:
        """Catches up with weights that have changed in place."""

    def __call__(self, batch: ForwardBatch, inputs: AttentionInputs) -> torch.Tensor:
        if not batch.spans:
            return self._decode(batch, inputs)
        query, key, value, sinks, _ = inputs.with_rope_applied()
        if "prompts" not in batch.shared:
            bounds = [0, *accumulate(end - start for _, start, end in batch.spans)]
            on_device = to_device(bounds, query.device, torch.int32)
            batch.shared["prompts"] = PackedPrompts(bounds, on_device, batch.spans[0].start)
        seen = self._append(batch, key, value) if self.call.appends else batch.shared[self.call.cache_index]
        if self.is_shared:  # a ring no longer has all of it
            batch.shared[self.call.cache_index] = seen
        return prefill_attention(
            query, *self._expand(*seen), batch.shared["prompts"], sinks, self.call.params
        )

    def _append(self, batch: ForwardBatch, key: torch.Tensor, value: torch.Tensor) -> Any:
        """Returns the past that the pass can see, followed by its own keys and values as they were given."""
        (request, start, _), seen = batch.spans[0], [key, value]
        if (first := max(self.call.params.first_visible(start), 0)) < start:
            seen = list(map(torch.cat, zip(self.cache.read(request.row, first, start), seen, strict=True)))
        self.cache.write(batch, key, value)
        return seen

    def _expand(self, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return keys, values

    def _decode(self, batch: ForwardBatch, inputs: AttentionInputs) -> torch.Tensor:
        return self.cache.decode(batch, inputs, self.call)


class LatentAttention(Attention):
    """Attention to a compressed cache. A prefill expands it; a decode step projects the query instead."""

    def __init__(self, call: AttentionCall, cache: UnquantizedLayer | QuantizedLayer, module: Any) -> None:
        super().__init__(call, cache, is_shared=False)
        self.module = module
        self.projection = self._read_projection()  # [heads, key dim without RoPE + value dim, latent]

    def refresh(self) -> None:
        self.projection.copy_(self._read_projection())

    def _read_projection(self) -> torch.Tensor:
        """Multiplies the identity, so that packed weights and adapters are read alike."""
        spec, module = self.cache.spec, self.module
        identity = torch.eye(spec.key_size, dtype=spec.dtype, device=self.cache.paged[0].device)
        weight: torch.Tensor = module.kv_b_proj(identity).T
        return weight.contiguous().view(-1, module.qk_nope_head_dim + module.v_head_dim, spec.key_size)

    def _expand(self, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = type(self.module).expand_kv(
            self.module, *(t.transpose(0, 1)[None] for t in (keys, values))
        )
        return keys[0].transpose(0, 1), values[0].transpose(0, 1)

    def _decode(self, batch: ForwardBatch, inputs: AttentionInputs) -> torch.Tensor:
        query, plain = inputs.query, self.module.qk_nope_head_dim
        absorbed = query[..., :plain].transpose(0, 1) @ self.projection[:, :plain]
        query = torch.cat([absorbed.transpose(0, 1), query[..., plain:]], -1)
        latents = super()._decode(batch, inputs._replace(query=query))
        return (latents.transpose(0, 1) @ self.projection[:, plain:].mT).transpose(0, 1)
