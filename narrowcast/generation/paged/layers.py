"""A copy of a model that runs packed tokens over the pools.

Its cache stores nothing. Attention is an opaque op that appends and attends, so compiled layers see neither
the pool nor a length. A recurrent mixer gets a view of its rows of the state pool.
"""

import copy
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map
from transformers import AttentionInterface, AttentionMaskInterface, Cache

from ...integrations.transformers import generation as hf
from ...ops.attention import AttentionInputs
from .. import compiler
from ..decode_copy import decoder_layers, make_decode_copy
from ..fused import FusedRotary, Fusion, attend
from .batch import ForwardBatch
from .layout import Layout, empty_mask, keep_latents, output_size
from .pool import StatePool, view_of_rows

PAGED = "narrowcast_paged"

current_batch: ContextVar[ForwardBatch] = ContextVar("current_batch")


class PassThroughCache:
    """What the model gets for a cache. A decoder layer gets one with only its own state."""

    is_compileable = False

    def __init__(
        self,
        offsets: torch.Tensor,
        skipped: frozenset[int],
        state: Cache | None = None,  # of a decode step's rows, or in a prefill of all
        chunks: torch.Tensor | None = None,  # of a prefill
    ) -> None:
        self.offsets, self.skipped, self.state, self.chunks = offsets, skipped, state, chunks

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return keys, values

    def get_seq_length(self, layer_idx: int = 0) -> torch.Tensor | int:
        """A length for each token, so that adding its place in the pass gives its position."""
        # Reading the index would make each layer that asks compile anew.
        return 0 if self.skipped and layer_idx in self.skipped else self.offsets

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return 0, 0


class RecurrentMixer(nn.Module):
    """Unpacks the tokens for a mixer: a batch of single tokens, or one prompt after another."""

    def __init__(self, mixer: nn.Module) -> None:
        super().__init__()
        self.mixer = mixer
        vars(mixer)["layer_idx"] = 0  # its cache has no other layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        cache = next(given for given in (*args, *kwargs.values()) if isinstance(given, PassThroughCache))
        assert cache.state is not None
        packed = (1, len(cache.offsets))

        def run(state: Cache, select: Callable[[torch.Tensor], torch.Tensor]) -> Any:
            def unpack(given: Any) -> Any:
                if isinstance(given, torch.Tensor) and given.shape[:2] == packed:
                    return select(given)
                return state if given is cache else given

            return self.mixer(*map(unpack, args), **{name: unpack(given) for name, given in kwargs.items()})

        if cache.chunks is None:
            return tree_map(_swap, run(cache.state, _swap))
        results, first = [], 0
        for request, start, end in current_batch.get().spans:
            state = view_of_rows(cache.state.layers[0], slice(request.row, request.row + 1), start == 0)
            results.append(run(state, partial(torch.narrow, dim=1, start=first, length=end - start)))
            first += end - start
        return tree_map(lambda *parts: torch.cat(parts, 1), *results)


def _swap(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(0, 1)


class RopeTable(nn.Module):
    """A rotary embedding whose frequencies change past `limit` tokens, looked up.

    Each sequence gets those of its own length. transformers reads the batch's longest on the host.
    """

    def __init__(self, rotary: nn.Module, limit: int, tokens: int, like: torch.Tensor) -> None:
        super().__init__()
        self.limit = limit
        lengths = [limit, tokens] if tokens > limit else [min(tokens, limit)]
        parts = [copy.deepcopy(rotary)(like, torch.arange(n, device=like.device)[None]) for n in lengths]
        self.cos, self.sin = (torch.cat(side, 1)[0] for side in zip(*parts, strict=True))

    def forward(self, x: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows = position_ids + self.limit * (current_batch.get().seq_lens > self.limit)
        return self.cos[rows], self.sin[rows]


def make_paged_copy(
    model: Any, layout: Layout, states: StatePool, fusion: Fusion, max_tokens: int, compiled: bool
) -> Any:
    result = make_decode_copy(model, PAGED)
    keep_latents(result)
    hf.skip_padding_check(result)
    state_index = {}
    for name, index in layout.mixers.items():
        result.set_submodule(name, mixer := RecurrentMixer(result.get_submodule(name)))
        state_index[mixer] = index
    for name, module in list(result.named_modules()):
        if rescaling := hf.rope_rescaling(module):
            like = torch.empty(0, dtype=model.dtype, device=model.device)
            result.set_submodule(name, RopeTable(module, rescaling[1], max_tokens, like))
    names = {module: name for name, module in result.named_modules()}
    for layer in decoder_layers(result):
        own = {state_index[module] for module in layer.modules() if module in state_index}
        if len(own) > 1:
            raise NotImplementedError(f"{type(layer).__name__} has the states of several layers")
        run: Any = partial(compiler.run_compiled_layer, whole=not own) if compiled else compiler.run_layer
        run = fusion.or_else(names[layer], run)
        vars(layer)["forward"] = partial(_with_its_own_state, run, layer, states, next(iter(own), None))
    for holder in {
        names[layer].rsplit(".", 2)[0] for layer in decoder_layers(result) if names[layer].count(".") > 1
    }:
        if isinstance(norm := getattr(result.get_submodule(holder), "norm", None), nn.Module):
            vars(norm)["forward"] = fusion.last_norm(norm)
        if FusedRotary.may_replace(rotary := getattr(result.get_submodule(holder), "rotary_emb", None)):
            vars(rotary)["forward"] = FusedRotary(rotary)
    return result


def _with_its_own_state(
    run: Any, layer: nn.Module, pool: StatePool, index: int | None, /, *args: Any, **kwargs: Any
) -> Any:
    def narrow(given: Any) -> Any:
        if index is None or not isinstance(given, PassThroughCache):
            return given
        chunks = current_batch.get().chunks
        state = pool.view(index, slice(len(given.offsets) if chunks is None else None))
        return PassThroughCache(given.offsets, given.skipped, state, chunks)

    return run(layer, [narrow(given) for given in args], {name: narrow(v) for name, v in kwargs.items()})


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sinks: torch.Tensor | None, size: int
) -> torch.Tensor:
    return attend(AttentionInputs(query, key, value, sinks)).contiguous()


_opaque_attend = torch.library.custom_op("narrowcast::paged_attention", _attend, mutates_args=())
_opaque_attend.register_fake(lambda query, key, value, sinks, size: query.new_empty(*query.shape[:2], size))


def _attention(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **others: Any
) -> tuple[torch.Tensor, None]:
    run = _opaque_attend if torch.compiler.is_dynamo_compiling() else _attend
    query, key, by_token = (t[0].transpose(0, 1).to(query.dtype) for t in (query, key, value))
    return run(query, key, by_token, others.get("s_aux"), output_size(module, value))[None], None


AttentionInterface.register(PAGED, _attention)
AttentionMaskInterface.register(PAGED, lambda device, **_: empty_mask(device))
