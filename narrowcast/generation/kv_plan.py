"""Which cache each of a model's layers gets under `kv_cache`, and whether attention can read it packed."""

import ast
import inspect
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import DynamicCache, GenerationMixin

from ..module_inject.config import ConfigError
from ..ops.attention import BITS, HEAD_SIZES, TILE_TOKENS, Tile
from .attention import IGNORED
from .cache import caches_only_keys_and_values

KERNEL_KEYWORDS = ("attention_mask", "scaling", "s_aux", "output_attentions", *IGNORED)


@dataclass(frozen=True)
class LayerPlan:
    format: str
    window: int | None
    heads: int
    key_size: int
    value_size: int

    @property
    def head_size(self) -> int | None:
        """In the quantized cache. None for a layer that stays in 16 bits."""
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
    layers: tuple[LayerPlan, ...]
    why_dequantized: str | None  # for each new token; None if attention reads the packed cache

    @property
    def quantizes(self) -> bool:
        return any(layer.head_size for layer in self.layers)

    def report_lines(self) -> Iterator[str]:
        for layer, count in Counter(self.layers).items():
            yield f"KV cache of {count} layer{'s' * (count > 1)} with {layer}"
        if self.quantizes and self.why_dequantized:
            yield f"The KV cache is dequantized for each token, because {self.why_dequantized}"


def plan_kv_cache(given: Any, format: str) -> KVPlan:
    """Reads no weights, so the model may be sharded or on the meta device."""
    model = given.get_base_model() if hasattr(given, "get_base_model") else given
    if reason := _refusal(model):
        raise ConfigError(f'"kv_cache" cannot be used, because {reason}; remove it')
    config = model.config.get_text_config(decoder=True)
    attentions = [module for module in model.get_decoder().modules() if _is_attention(module)]
    by_index = {module.layer_idx: module for module in attentions}
    layers = tuple(
        LayerPlan(format, getattr(stock, "sliding_window", None), *_sizes(by_index.get(index), config))
        for index, stock in enumerate(DynamicCache(config=model.config).layers)
    )
    if not model._supports_attention_backend or not attentions:
        return KVPlan(layers, "the model does not use transformers' attention interface")
    if not all(layer.head_size for layer in layers):
        return KVPlan(layers, "some layers stay in 16 bits")
    kinds = {type(module): module for module in attentions}.values()
    return KVPlan(layers, next((reason for module in kinds for reason in _beyond_the_kernel(module)), None))


def _refusal(model: Any) -> str | None:
    if GenerationMixin not in type(model).__mro__:
        return "the model has no generate from transformers"
    if model.config.is_encoder_decoder:
        return "the model is an encoder-decoder"
    return None if caches_only_keys_and_values(model) else "the model caches more than keys and values"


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


def _beyond_the_kernel(attention: nn.Module) -> Iterator[str]:
    """The packed cache is no tensor, so `forward` may only pass it from the cache to the attention function.

    No flag of a model says whether it does, and a trial would need the weights, so this reads its source.
    """
    name = type(attention).__name__
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(type(attention).forward)))))
    except (OSError, TypeError, SyntaxError):
        yield f"the source of {name} cannot be read"
        return
    updates = [n for n in nodes if isinstance(n, ast.Assign) and _callee(n.value).endswith(".update")]
    calls = [n for n in nodes if isinstance(n, ast.Call) and _callee(n) == "attention_interface"]
    if len(updates) != 1 or len(calls) != 1:
        yield f"{name} does not make one update of the cache and one call of the attention interface"
        return
    (update,), (call,) = updates, calls
    names = [node for node in nodes if isinstance(node, ast.Name)]
    cached = {node.id for node in ast.walk(update.targets[0]) if isinstance(node, ast.Name)}
    uses = {node for node in names if node.id in cached and node.lineno > (update.end_lineno or 0)}
    if uses != set(call.args[2:4]):
        yield f"{name} computes with what it has cached"
    mask = [*call.args[4:5], *(keyword.value for keyword in call.keywords if keyword.arg == "attention_mask")]
    assigned = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    if [ast.unparse(node) for node in mask] != ["attention_mask"] or "attention_mask" in assigned:
        yield f"{name} has a mask of its own"
    for keyword in call.keywords:
        is_unset = getattr(attention, ast.unparse(keyword.value).removeprefix("self."), True) is None
        if keyword.arg not in (None, *KERNEL_KEYWORDS) and not is_unset:
            yield f"{name} takes {keyword.arg}"


def _callee(node: ast.AST) -> str:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""
