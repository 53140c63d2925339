"""RoPE's cosines and sines in three launches. transformers' nine are half a percent of a decode step."""

from typing import Any

import torch

Tables = tuple[torch.Tensor, torch.Tensor]  # each [1, tokens, width]
ATTRIBUTES = ("inv_freq", "attention_scaling", "max_seq_len_cached")
PROBE_TOKENS = 16


class FusedRotary:
    """The forward pass of a model's rotary embedding. It is probed when it is first called."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._copies: int | None = None  # of the frequencies in a row, or 0 if it computes something else

    @staticmethod
    def may_replace(module: Any) -> bool:
        return all(hasattr(module, name) for name in ATTRIBUTES)

    def __call__(self, x: torch.Tensor, position_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # Multimodal RoPE gets the positions of text once for each axis, as a view.
        is_text = position_ids.numel() == position_ids.shape[-1] or position_ids.stride(0) == 0
        if is_text and not args and not kwargs:
            if self._copies is None:
                self._copies = self._probe(x, position_ids)
            if self._copies:
                return self._tables(position_ids[0].flatten(), self._copies, x.dtype)
        return self._stock(x, position_ids, *args, **kwargs)

    def _stock(self, *args: Any, **kwargs: Any) -> Any:
        return type(self._module).forward(self._module, *args, **kwargs)

    def _tables(self, positions: torch.Tensor, copies: int, dtype: torch.dtype) -> Tables:
        frequencies, scale = self._module.inv_freq.float().expand(copies, -1), self._module.attention_scaling
        angles = (positions[:, None, None] * frequencies).reshape(1, len(positions), -1)
        cos, sin = (torch.empty_like(angles, dtype=dtype) for _ in range(2))
        for function, table in ((torch.cos, cos), (torch.sin, sin)):
            if scale == 1:
                function(angles, out=table)
            else:
                torch.mul(function(angles), scale, out=table)
        return cos, sin

    def _probe(self, x: torch.Tensor, like: torch.Tensor) -> int:
        last, tolerance = self._module.max_seq_len_cached - 1, torch.finfo(x.dtype).eps
        positions = torch.linspace(0, last, PROBE_TOKENS, device=like.device).to(like.dtype)
        expected = self._stock(x, positions.expand(*like.shape[:-1], -1))
        for copies in (1, 2) if isinstance(expected, tuple) and len(expected) == 2 else ():
            pairs = zip(self._tables(positions, copies, x.dtype), expected, strict=True)
            if all(
                (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
                and torch.allclose(ours, theirs, tolerance, tolerance)
                for ours, theirs in pairs
            ):
                return copies
        return 0
