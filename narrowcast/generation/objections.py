"""Why a call, or a model, cannot be decoded exactly by replaying one step."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, GenerationMixin

from ..module_inject.layers import QuantizedExperts
from ..module_inject.sharding import is_sharded
from ..ops import runtime
from ..ops.gemm import Method, Problem, choose
from .cache import caches_only_keys_and_values
from .twin import decoder_layers

ARGUMENTS = (
    *("inputs", "input_ids", "attention_mask", "position_ids", "logits_to_keep", "tokenizer", "streamer"),
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "synced_gpus"),
)
SETTINGS = ("cache_implementation", "guidance_scale", "token_healing")
STOCK_METHODS = (
    "generate",
    "_sample",
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
)
# Their hooks do nothing that a replayed step needs.
IDLE_HOOKS = ("deepspeed.runtime.engine", "transformers.utils.output_capturing")


def to_call(config: Any, arguments: Mapping[str, Any]) -> Iterator[str]:
    """`arguments` are those that are no part of the generation `config`."""
    mode = config.get_generation_mode(arguments.get("assistant_model")).value
    if mode not in ("greedy_search", "sample"):
        yield f"the call asks for {mode.replace('_', ' ')}"
    given = [name for name, value in arguments.items() if value is not None and name not in ARGUMENTS]
    for name in (*given, *(name for name in SETTINGS if getattr(config, name))):
        yield f"{name} is set"
    if not config.use_cache:
        yield "use_cache is off"
    if arguments.get("synced_gpus"):
        yield "synced_gpus is set"
    if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        yield "autocast is on"


def to_model(model: Any) -> Iterator[str]:
    parameters = list(model.parameters())
    if is_sharded(*parameters):
        yield "ZeRO-3 fetches the weights during each step"
    if len({parameter.device for parameter in parameters}) > 1:
        yield "the weights are on several devices"
    if model.config.is_encoder_decoder:
        yield "the model is an encoder-decoder"
    if not all(getattr(module, "is_causal", True) for module in model.modules()):
        yield "the model's attention is not causal"
    if not caches_only_keys_and_values(model):
        yield "the model caches more than keys and values"
    layers = DynamicCache(config=model.config).layers
    if not model._supports_attention_backend or len(layers) != len(decoder_layers(model)):
        yield "the model is not a stack of layers with one standard attention each"
    for name in STOCK_METHODS:
        if getattr(getattr(model, name), "__func__", None) is not getattr(GenerationMixin, name):
            yield f"the model has its own {name}"
    if nn.modules.module._global_forward_pre_hooks or nn.modules.module._global_forward_hooks:
        yield "there is a global forward hook, which a replay would skip"
    for name, module in model.named_modules():
        yield from (f"{name or 'the model'} {objection}" for objection in _to_module(module))


def to_kernels(model: Any, batch: int) -> Iterator[str]:
    if model.device.type != "cuda":
        return
    top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", 1)
    looping = ("reference",) if runtime.is_hopper(model.device) else ("reference", "dequantize_matmul")
    for path, layer in model.named_modules():
        if isinstance(layer, QuantizedExperts):
            for name, held in layer.storage.items():
                rows = batch * (top_k if getattr(layer, "is_routed", True) else held.shape[0])
                problem = Problem.of(layer.quantized(name), model.dtype, Method(held.scheme.activations))
                kernel = choose(problem._replace(device=model.device), rows, held.scheme.kernel).name
                if kernel in looping:
                    yield f"{path}.{name} runs on {kernel} at batch {batch}, which loops on the host"


def _to_module(module: nn.Module) -> Iterator[str]:
    settings = vars(module)
    if module.training:
        yield "is in training mode"
    if type(module).__module__.startswith("deepspeed.moe"):
        yield "is a deepspeed.moe layer, which routes on the host"
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    if "forward" in settings or any(getattr(hook, "__module__", None) not in IDLE_HOOKS for hook in hooks):
        yield "has a hook, which a replay would skip"
    if any(kind in str(settings.get("rope_type")) for kind in ("dynamic", "longrope")):
        yield "rescales its frequencies on the host"
