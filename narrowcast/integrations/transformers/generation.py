"""The private parts of transformers' `generate` that our own loop stands on."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation.utils import GenerateDecoderOnlyOutput

# The cache's name among transformers' inputs and outputs. Since 5.24 the older one is only an alias.
CACHE_KEY = "cache" if "cache" in GenerateDecoderOnlyOutput.__annotations__ else "past_key_values"
LOOP_METHODS = ("generate", "_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
# The modules whose forward hooks do nothing that a replayed step needs.
IDLE_HOOKS = ("deepspeed.runtime.engine", "transformers.utils.output_capturing")


def split_arguments(model: Any, arguments: dict[str, Any]) -> Any:
    """The generation config of a call to `generate`, and the arguments that are no part of it."""
    return model._prepare_generation_config(**{"generation_config": None} | arguments)


def prefill(model: Any, input_ids: torch.Tensor, config: Any, inputs: dict[str, Any]) -> Any:
    """Runs the prompt into the cache in `inputs`, and returns its last logits."""
    return model._prefill(input_ids, config, inputs).logits[:, -1]


def run_stock_loop(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Decodes greedily or samples, given what `generate` gives a custom loop."""
    return model._sample(*args, **kwargs)


def pad_token(config: Any) -> Any:
    return config._pad_token_tensor


def overridden_methods(model: Any) -> Iterator[str]:
    """The steps of transformers' loop that `model` does in its own way."""
    for name in LOOP_METHODS:
        if getattr(getattr(model, name), "__func__", None) is not getattr(GenerationMixin, name):
            yield name


def caches_only_keys_and_values(model: Any) -> bool:
    kinds = {type(layer) for layer in DynamicCache(config=model.config).layers}
    is_plain = kinds <= {DynamicLayer, DynamicSlidingWindowLayer} and model._supports_default_dynamic_cache()
    # Older transformers lets a model keep state outside its cache, and marks it so.
    return is_plain and not getattr(model, "_is_stateful", False)


def set_attention(config: Any, name: str) -> None:
    vars(config)["_attn_implementation_internal"] = name


def avoid_grouped_mm(config: Any) -> None:
    """Makes 16-bit experts use batched_mm, as transformers does while it decodes on a GPU."""
    if vars(config).get("_experts_implementation_internal") == "grouped_mm":
        vars(config)["_experts_implementation_internal"] = "batched_mm"
