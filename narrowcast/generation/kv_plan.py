"""Which cache each of a model's layers gets under `kv_cache`, and whether attention can read it packed."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import DynamicCache

from ..integrations.peft import base_model
from ..integrations.transformers import has_transformers_generate
from ..integrations.transformers.generation import CACHE_KEY, kv_layers
from ..module_inject.config import ConfigError
from ..module_inject.layers import GroupedLinear, LinearLike
from ..module_inject.quantizers import Stop
from ..module_inject.sharding import whole_shape
from ..ops.attention import BITS, HEAD_SIZES, TILE_TOKENS, Tile
from . import support
from .attention import CHECKED
from .decode_copy import decoder_layers, make_decode_copy
from .hf_cache import QuantizedCache, QuantizedCacheLayer


@dataclass(frozen=True)
class KVLayerPlan:
    format: str
    window: int | None
    heads: int
    key_size: int
    value_size: int

    @property
    def head_size(self) -> int | None:
        """The size of a head in the quantized cache, or None for a layer that stays in 16 bits."""
        size = next((size for size in HEAD_SIZES if size >= max(self.key_size, self.value_size)), None)
        return size if size and self._packed_bytes(size) < self._whole_bytes else None

    @property
    def _whole_bytes(self) -> int:
        return 2 * self.heads * (self.key_size + self.value_size)

    def _packed_bytes(self, head_size: int) -> int:
        return self.heads * Tile(BITS[self.format], head_size).nbytes // TILE_TOKENS

    def __str__(self) -> str:
        kind = f"a window of {self.window}" if self.window else "full attention"
        sizes = " and ".join(map(str, dict.fromkeys((self.key_size, self.value_size))))
        if self.head_size is None:
            wide = max(self.key_size, self.value_size) > HEAD_SIZES[-1]
            why = "are too wide for the kernels" if wide else "would be no smaller once padded"
            return f"{kind}: 16 bits, {self._whole_bytes} B a token in each, since heads of {sizes} {why}"
        packed = f"{self._packed_bytes(self.head_size)} B a token in each ({self._whole_bytes} B in 16 bits)"
        padding = f", with heads of {sizes} padded to {self.head_size}" * (sizes != str(self.head_size))
        return f"{kind}: {self.format}, {packed}{padding}"


@dataclass(frozen=True)
class KVPlan:
    layers: dict[int, KVLayerPlan]  # by index in transformers' cache; a recurrent layer has none
    config: Any  # the model's
    why_dequantized: str | None = None  # for each new token; None if attention reads the packed cache

    @property
    def quantizes(self) -> bool:
        return any(layer.head_size for layer in self.layers.values())

    def new_cache(self) -> QuantizedCache:
        layers = DynamicCache(config=self.config).layers
        for index, layer in self.layers.items():
            if layer.head_size:
                layers[index] = QuantizedCacheLayer(layer.format, layer.head_size, layer.window)
        return QuantizedCache(layers)

    def report_lines(self) -> Iterator[str]:
        for layer, count in Counter(self.layers.values()).items():
            yield f"KV cache of {count} layer{'s' * (count > 1)} with {layer}"
        if self.quantizes and self.why_dequantized:
            yield f"The KV cache is dequantized for each token, because {self.why_dequantized}"


def plan_kv_cache(given: Any, format: str) -> KVPlan:
    """Plans each layer's cache. It reads no weights, so the model may be sharded or on the meta device."""
    model = base_model(given)
    reason: str | None = "the model has no generate from transformers"
    if not has_transformers_generate(model) or (reason := next(support.unsupported_cache(model), "")):
        raise ConfigError(f'"kv_cache" cannot be used, because {reason}; remove it')
    config = model.config.get_text_config(decoder=True)
    stock = kv_layers(model)
    attentions = filter(_is_attention, model.get_decoder().modules())
    by_index = {module.layer_idx: module for module in attentions if module.layer_idx in stock}
    layers = {
        index: KVLayerPlan(
            format, getattr(layer, "sliding_window", None), *_sizes(by_index.get(index), config)
        )
        for index, layer in stock.items()
    }
    plan = KVPlan(layers, model.config)
    if not all(layer.head_size for layer in layers.values()):
        return replace(plan, why_dequantized="some layers stay in 16 bits")
    reason = _try_packed(model, plan.new_cache(), set(map(type, by_index.values()))) if by_index else None
    if not by_index or (reason and not model.is_backend_compatible()):
        reason = "the model does not use transformers' attention interface"
    return replace(plan, why_dequantized=reason)


def _is_attention(module: Any) -> bool:
    return getattr(module, "layer_idx", None) is not None and "Attention" in type(module).__name__


def _sizes(attention: nn.Module | None, config: Any) -> tuple[int, int, int]:
    """The number of cached heads, and the sizes of a key and a value."""

    def first(*names: str) -> int:
        found = (getattr(source, name, None) for source in (attention, config) for name in names)
        return next((value for value in found if isinstance(value, int) and value > 0), 0)

    if latent := first("kv_lora_rank"):  # cached in place of the keys, with their rotary part as the values
        return 1, latent, first("qk_rope_head_dim")
    size = first("head_dim", "head_size") or config.hidden_size // config.num_attention_heads
    projected = getattr(getattr(attention, "k_proj", None), "out_features", 0)
    heads = projected // size or first("num_key_value_heads", "num_kv_heads") or config.num_attention_heads
    return heads, size, first("v_head_dim") or size


def _try_packed(model: Any, cache: QuantizedCache, attentions: set[type]) -> str | None:
    """Why a token fails over the packed cache, which is no tensor and can only be passed on to attention.

    It runs on the CPU, through a copy without weights in which each layer stops after its attention.
    """
    probe, cache.is_read_packed = make_decode_copy(model, CHECKED), True
    for layer in decoder_layers(probe):
        vars(layer)["forward"] = partial(_run_until_attended, layer, attentions)
    for module in probe.modules():
        _drop_weights(module)
        if type(module) in attentions:
            module.register_forward_hook(_stop_layer)
    try:
        with torch.no_grad(), torch.device("cpu"), suppress(Stop):
            probe(input_ids=torch.zeros(1, 1, dtype=torch.int64), use_cache=True, **{CACHE_KEY: cache})
    except Exception as error:
        computes = "PackedKV" in str(error)
        name = min(kind.__name__ for kind in attentions)
        return f"{name} computes with what it has cached" if computes else support.describe_failure(error)
    return None


def _stop_layer(*_: Any) -> NoReturn:
    raise Stop


def _run_until_attended(layer: nn.Module, attentions: set[type], /, *args: Any, **kwargs: Any) -> Any:
    if attentions.intersection(map(type, layer.modules())):
        with suppress(Stop):
            return type(layer).forward(layer, *args, **kwargs)
    return args[0] if args else kwargs["hidden_states"]


def _drop_weights(module: nn.Module) -> None:
    """Gives a module of the probe copy zeros that take no memory in place of its tensors."""
    state = vars(module)
    state.update(training=False, _parameters=dict(module._parameters.items()))
    for held in (state, state["_parameters"], state["_buffers"]):
        for name, tensor in held.items():
            if isinstance(tensor, torch.Tensor):
                dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
                held[name] = torch.zeros((), dtype=dtype, device="cpu").expand(whole_shape(tensor))
    if isinstance(module, nn.Linear):
        state["forward"] = lambda x: x.new_zeros(*x.shape[:-1], module.out_features)
    elif isinstance(module, LinearLike | GroupedLinear):
        state["forward"] = lambda x, *_, **__: x.new_zeros(*x.shape[:-1], module.storage["weight"].shape[-2])
