"""Finds what a model caches, by watching a few tokens pass through a copy of it.

Layers are recognised by what they do. Attention must get the keys that it cached, or copies of their heads,
and a mask that transformers built; a recurrent mixer is any module that reads a state from the cache.
"""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from ...integrations.patching import assigned
from ...integrations.transformers import generation as hf
from ...ops.attention import AttentionParams
from ..attention import check_keywords
from ..decode_copy import make_decode_copy

PROBE = "narrowcast_probe"
PROBE_TOKENS = 3
MAX_WINDOW = 2**20


class KVSpec(NamedTuple):
    """What a layer caches of a token."""

    heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    window: int | None


class AttentionCall(NamedTuple):
    module: str
    cache_index: int
    appends: bool  # or it shares an earlier layer's keys
    is_latent: bool
    params: AttentionParams


@dataclass
class Layout:
    attentions: list[AttentionCall] = field(default_factory=list)  # in the order of a forward pass
    # By index in transformers' cache. A call that gets copies of heads caches those, under a negative index.
    kv: dict[int, KVSpec] = field(default_factory=dict)
    states: dict[int, Any] = field(default_factory=dict)  # one sequence's layer of that cache, by index
    skipped: frozenset[int] = frozenset()  # layers that text leaves empty, such as cross-attention to images
    mixers: dict[str, int] = field(default_factory=dict)  # the index of each one's state
    vocabulary: int = 0  # of the logits
    needs_mask: bool = False  # or it would make one of the cache's length, as OPT does; attention ignores it
    splits_prompts: bool = True  # whether every mixer goes on from its state in a pass of several tokens
    rescale_at: int | None = None  # the length past which RoPE's frequencies change
    rescales_once: bool = True  # as long RoPE does; dynamic RoPE changes them with each token


def is_latent(module: nn.Module) -> bool:
    return hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj")


def keep_latents(model: nn.Module) -> None:
    """Has a copy's latent attention pass on what it caches, in place of each head's keys and values."""
    for module in filter(is_latent, model.modules()):
        vars(module)["expand_kv"] = _as_they_are


def _as_they_are(latent: torch.Tensor, rotary: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return latent, rotary


def output_size(module: nn.Module, value: torch.Tensor) -> int:
    return int(module.v_head_dim if is_latent(module) else value.shape[3])  # type: ignore[arg-type]


def empty_mask(device: torch.device) -> torch.Tensor:
    """Stands for a mask, which attention does not need. A model that computes with it fails."""
    return torch.empty(1, 1, 0, 0, dtype=torch.bool, device=device)


def find_layout(model: Any) -> Layout:
    """Raises NotImplementedError, or the model's own error, if its layers do anything else."""
    tokens = torch.arange(PROBE_TOKENS, device=model.device)[None]
    if not hf.steps_plainly(model, tokens):
        raise NotImplementedError("the model prepares inputs of its own for each step")
    layers = frozenset(hf.kv_layers(model))
    for needs_mask in (False, True):
        with suppress(Exception):  # most models fill every layer, and need only the first pass
            if (probe := _watch(model, tokens, frozenset(), needs_mask)).cached.keys() >= layers:
                return probe.finish()
    # This pass is told that all layers are empty, as in the model's own prefill, to see which stay so.
    skipped = layers.difference(_watch(model, tokens, layers).cached)
    return _watch(model, tokens, skipped).finish()


def _watch(model: Any, tokens: torch.Tensor, skipped: frozenset[int], needs_mask: bool = False) -> "_Probe":
    copy = make_decode_copy(model, PROBE)
    keep_latents(copy)
    probe = _Probe(copy, hf.applies_soft_cap(model), Layout(skipped=skipped, needs_mask=needs_mask))
    inputs = {hf.CACHE_KEY: probe.cache} | ({"attention_mask": torch.ones_like(tokens)} if needs_mask else {})
    before = _plain_tensors(copy)
    with assigned(_probe, probe):
        output = copy(input_ids=tokens, position_ids=tokens, use_cache=True, return_dict=True, **inputs)
    probe.layout.vocabulary = output.logits.shape[-1]
    for (module, name), tensor in _plain_tensors(copy).items():
        if tensor is not before.get((module, name)) and tensor.shape[:1] == tokens.shape[:1]:
            raise NotImplementedError(f"{type(module).__name__} keeps its {name} outside the cache")
    return probe


def _plain_tensors(model: Any) -> dict[tuple[Any, str], torch.Tensor]:
    """Those that are neither parameters nor buffers. One with a row for each sequence is a state."""
    held = ((module, *item) for module in model.modules() for item in vars(module).items())
    return {(module, name): x for module, name, x in held if torch.is_tensor(x) and x.is_floating_point()}


def _copies_heads(given: torch.Tensor, cached: torch.Tensor) -> bool:
    """Whether each head that is given is one of the cached ones. Both are [1, heads, tokens, size]."""
    if given.shape[2:] != cached.shape[2:]:
        return False
    return bool((given[0, :, None] == cached[0]).flatten(2).all(2).any(1).all())


class _WatchedLayers(list[Any]):
    """A cache's layers. It reports each use of one."""

    on_use: Callable[[int], None]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int):
            self.on_use(index)
        return super().__getitem__(index)


class _Probe:
    def __init__(self, model: Any, caps: bool, layout: Layout) -> None:
        self.layout, self.model, self.caps = layout, model, caps
        self.cache: Any = DynamicCache(config=model.config)
        self.layers = list(self.cache.layers)
        self.cache.layers = _WatchedLayers(self.layers)
        self.cache.layers.on_use = self._note_state
        lengths = torch.zeros(PROBE_TOKENS, dtype=torch.int64, device=model.device)
        vars(self.cache).update(
            update=self._update,
            get_seq_length=lambda layer_idx=0: 0 if layer_idx in layout.skipped else lengths,
            get_query_offset=lambda *_, **__: 0,
            get_mask_sizes=lambda *_, **__: (2 * MAX_WINDOW + 1, 0),
        )
        self.names = {module: name for name, module in model.named_modules()}
        self.stack: list[tuple[nn.Module, Any, Any]] = []
        self.cached: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.attended: set[int] = set()
        self.masks: list[tuple[torch.Tensor, tuple[int | None, bool]]] = []
        self.mixer_calls: dict[type, tuple[int, Callable[[], Any]]] = {}
        for module in model.modules():
            module.register_forward_pre_hook(lambda *call: self.stack.append(call), with_kwargs=True)
            module.register_forward_hook(self._leave)

    def _leave(self, *_: Any) -> None:
        self.stack.pop()

    def _update(self, keys: torch.Tensor, values: torch.Tensor, index: int, *_: Any, **__: Any) -> Any:
        if index in self.cached or keys.shape[::2] != (1, PROBE_TOKENS):
            raise NotImplementedError(f"{self._caller} caches in a way of its own")
        # Noise, since the real ones may be zeros, which look the same after most computations.
        generator = torch.Generator().manual_seed(index)
        keys, values = (torch.randn(t.shape, generator=generator, device="cpu").to(t) for t in (keys, values))
        self.cached[index] = keys, values
        return keys, values

    def _note_state(self, index: int) -> None:
        module, args, kwargs = self.stack[-1]
        if not hf.holds_state(self.layers[index]):
            raise NotImplementedError(f"{self._caller} reads the cache itself")
        if self.layout.mixers.setdefault(self.names[module], index) != index:
            raise NotImplementedError(f"{self._caller} reads the states of several layers")
        self.mixer_calls[type(module)] = index, partial(module, *args, **kwargs)

    @property
    def _caller(self) -> str:
        return type(self.stack[-1][0]).__name__

    def note_mask(self, mask_function: Any, device: Any, local_size: int | None = None, **_: Any) -> Any:
        """Tells a sliding window from a chunk, and refuses any other mask, by trying it at the edges."""
        size = local_size or MAX_WINDOW
        edges = torch.tensor([0, 1, 2, size - 1, size, size + 1, 2 * size], device=device)
        zero = edges[:1]
        given = mask_function(zero, zero, edges[:, None], edges)
        for chunked in (False, True):
            if torch.equal(given, AttentionParams(1, local_size, chunked).visible(edges, edges)):
                self.masks.append((empty_mask(device), (local_size, chunked)))
                return self.masks[-1][0]
        raise NotImplementedError("the model's attention is not causal")

    def note_attention(
        self,
        module: nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Any,
        **given: Any,
    ) -> torch.Tensor:
        name = type(module).__name__
        check_keywords(module, given, "softcap")
        source, index = self._find_cached(key, value)
        self.attended.add(source)
        storage = attention_mask.untyped_storage() if isinstance(attention_mask, torch.Tensor) else None
        kinds = (kind for mask, kind in self.masks if mask.untyped_storage() is storage)
        window, chunked = next(kinds, (0, False))
        kept = getattr(self.layers[source], "sliding_window", None)
        if window == 0 or (kept and kept != window):
            raise NotImplementedError(f"{name} has a mask of its own")
        if is_latent(module) and getattr(module.kv_b_proj, "bias", None) is not None:
            raise NotImplementedError(f"{name} adds a bias to its keys")
        scale = query.shape[3] ** -0.5 if given.get("scaling") is None else float(given["scaling"])
        params = AttentionParams(scale, window, chunked, given.get("softcap") if self.caps else None)
        appends = index not in self.layout.kv
        self.layout.attentions.append(
            AttentionCall(self.names[module], index, appends, is_latent(module), params)
        )
        self.layout.kv[index] = KVSpec(key.shape[1], key.shape[3], value.shape[3], query.dtype, kept)
        return query.new_zeros(1, PROBE_TOKENS, query.shape[1], output_size(module, value))

    def _find_cached(self, key: torch.Tensor, value: torch.Tensor) -> tuple[int, int]:
        """The index in transformers' cache of what attention was given, and its index in the pool."""
        for index, (keys, values) in self.cached.items():
            if keys.is_set_to(key) and values.is_set_to(value):
                return index, index
        for index, (keys, values) in reversed(self.cached.items()):
            if _copies_heads(key, keys) and _copies_heads(value, values):
                return index, -1 - len(self.layout.attentions)
        raise NotImplementedError(f"{self._caller} computes with what it has cached")

    def finish(self) -> Layout:
        layout = self.layout
        if self.cached.keys() != self.attended:
            raise NotImplementedError("the model does not use transformers' attention interface")
        for name in layout.mixers:
            inside = (f"{other}." for other in (*layout.mixers, *(call.module for call in layout.attentions)))
            if sum(not name or other.startswith(f"{name}.") for other in inside) > 1:
                raise NotImplementedError(
                    f"{type(self.model.get_submodule(name)).__name__} keeps a state of its own"
                )
        layout.states = {index: self.layers[index] for index in layout.mixers.values()}
        if not layout.states and (not layout.kv or hf.is_stateful(self.model)):
            raise NotImplementedError("the model keeps its state outside transformers' cache")
        layout.splits_prompts = all(self._goes_on(*call) for call in list(self.mixer_calls.values()))
        for kind, limit in filter(None, map(hf.rope_rescaling, self.model.modules())):
            layout.rescale_at, layout.rescales_once = limit, kind == "longrope"
        return layout

    def _goes_on(self, index: int, call: Callable[[], Any]) -> bool:
        """Whether a mixer reads its recurrent state in a pass of several tokens. Mamba-1 does not."""
        outputs = []
        for value in (0, 1000):
            for states in hf.states_of(self.layers[index]):
                states.zero_()
            for states in (recurrent := hf.recurrent_states_of(self.layers[index])):
                states.fill_(value)
            outputs.append(tree_leaves(call()))
        if any(output.shape[:2] != (1, PROBE_TOKENS) for output in outputs[0]):
            raise NotImplementedError("a recurrent layer does not return [batch, tokens, ...]")
        return not recurrent or not all(map(torch.equal, *outputs))


_probe: ContextVar[_Probe] = ContextVar("probe")

AttentionInterface.register(
    PROBE, lambda *args, **kwargs: (_probe.get().note_attention(*args, **kwargs), None)
)
AttentionMaskInterface.register(PROBE, lambda **arguments: _probe.get().note_mask(**arguments))
