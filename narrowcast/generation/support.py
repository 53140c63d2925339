"""The reasons why a call or a model cannot use a replayed step, or the quantized KV cache."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache

from ..integrations.deepspeed.moe import moe_layers
from ..integrations.peft import base_model
from ..integrations.transformers import generation as hf
from ..module_inject.layers import QuantizedExperts
from ..module_inject.parallel import expert_parallel_group
from ..module_inject.sharding import is_sharded
from ..ops import runtime
from ..ops.gemm import Problem, choose
from .decode_copy import decoder_layers
from .hf_cache import QuantizedCache

ARGUMENTS = (
    *("inputs", "input_ids", "attention_mask", "position_ids", "logits_to_keep", "tokenizer", "streamer"),
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "synced_gpus"),
)
GRAPH_MODES = ("greedy_search", "sample")
KV_CACHE_MODES = (*GRAPH_MODES, "beam_search", "beam_sample")


def unsupported_call(config: Any, arguments: Mapping[str, Any]) -> Iterator[str]:
    """Why a call cannot replay a step. `arguments` are those that are no part of the generation `config`."""
    yield from _unsupported_config(config, arguments, GRAPH_MODES, "token_healing")
    given = [name for name, value in arguments.items() if value is not None and name not in ARGUMENTS]
    yield from (f"{name} is set" for name in given)
    if arguments.get("synced_gpus"):
        yield "synced_gpus is set"
    if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        yield "autocast is on"


def unsupported_by_kv_cache(model: Any, config: Any, arguments: Mapping[str, Any]) -> Iterator[str]:
    """Why a call cannot use the quantized cache. `model` may be a PEFT model."""
    yield from _unsupported_config(config, arguments, KV_CACHE_MODES, "output_attentions")
    if not isinstance(cache := arguments.get(hf.CACHE_KEY), QuantizedCache | None):
        yield f"{hf.CACHE_KEY} is a {type(cache).__name__}, not a cache that this generate returned"
    if arguments.get("custom_generate") is not None:
        yield "custom_generate is set"
    if base_model(model).training:
        yield "the model is in training mode; call eval() first"
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        yield "prompt and prefix tuning prepare the cache themselves"


def unsupported_cache(model: Any) -> Iterator[str]:
    """Why none of our caches can take the place of the model's."""
    if model.config.is_encoder_decoder:
        yield "the model is an encoder-decoder"
    if not hf.caches_only_keys_and_values(model):
        yield "the model caches more than keys and values"


def unsupported_model(model: Any) -> Iterator[str]:
    """Why no call of this model can replay a step."""
    parameters = list(model.parameters())
    if is_sharded(*parameters):
        yield "ZeRO-3 fetches the weights during each step"
    if expert_parallel_group(model):
        yield "expert_parallel sizes its messages on the host"
    if len({parameter.device for parameter in parameters}) > 1:
        yield "the weights are on several devices"
    yield from unsupported_cache(model)
    if not all(getattr(module, "is_causal", True) for module in model.modules()):
        yield "the model's attention is not causal"
    layers = DynamicCache(config=model.config).layers
    if not model.is_backend_compatible() or len(layers) != len(decoder_layers(model)):
        yield "the model is not a stack of layers with one standard attention each"
    yield from (f"the model has its own {name}" for name in hf.overridden_methods(model))
    if nn.modules.module._global_forward_pre_hooks or nn.modules.module._global_forward_hooks:
        yield "there is a global forward hook, which a replay would skip"
    yield from (f"{name} is a deepspeed.moe layer, which routes on the host" for name in moe_layers(model))
    for name, module in model.named_modules():
        yield from (f"{name or 'the model'} {reason}" for reason in _unsupported_module(module))


def unsupported_step(model: Any, batch: int, inputs: Mapping[str, Any]) -> Iterator[str]:
    """Why a step cannot be captured at this batch size, given what transformers would pass to the model."""
    positions = inputs.get("position_ids")
    if "attention_mask" not in inputs or positions is None or positions.ndim != 2:
        yield "the model does not take a mask and one position for each token"
    if model.device.type != "cuda":
        return
    top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", 1)
    looping = ("reference",) if runtime.is_hopper(model.device) else ("reference", "dequantize_matmul")
    for path, layer in model.named_modules():
        if isinstance(layer, QuantizedExperts):
            for name, held in layer.storage.items():
                rows = batch * (top_k if getattr(layer, "is_routed", True) else held.shape[0])
                q, scheme = layer.quantized(name), held.scheme
                problem = Problem(
                    q.format, q.group_size, q.shape, model.dtype, model.device, scheme.activations
                )
                kernel = choose(problem, rows, scheme.kernel).name
                if kernel in looping:
                    yield f"{path}.{name} runs on {kernel} at batch {batch}, which loops on the host"


def describe_trial(error: Exception) -> str:
    summary = " ".join(str(error).split())[:400]
    return f"a trial step raised {type(error).__name__}: {summary}"


def _unsupported_config(
    config: Any, arguments: Mapping[str, Any], modes: tuple[str, ...], setting: str
) -> Iterator[str]:
    if (mode := config.get_generation_mode(arguments.get("assistant_model")).value) not in modes:
        why = ", which crops the cache" * (mode == "assisted_generation")
        yield f"the call asks for {mode.replace('_', ' ')}{why}"
    for name in ("cache_implementation", "guidance_scale", setting):
        if getattr(config, name):
            yield f"{name} is set"
    if not config.use_cache:
        yield "use_cache is off"


def _unsupported_module(module: nn.Module) -> Iterator[str]:
    settings = vars(module)
    if module.training:
        yield "is in training mode"
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    if "forward" in settings or any(getattr(hook, "__module__", "") not in hf.IDLE_HOOKS for hook in hooks):
        yield "has a hook, which a replay would skip"
    if any(kind in str(settings.get("rope_type")) for kind in ("dynamic", "longrope")):
        yield "rescales its frequencies on the host"
