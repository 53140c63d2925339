"""The reasons why a call or a model cannot use a replayed step, or the quantized KV cache."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import torch
from torch import nn

from ..integrations.deepspeed.gathering import is_whole
from ..integrations.deepspeed.moe import has_experts_elsewhere, moe_layers
from ..integrations.peft import base_model
from ..integrations.transformers import generation as hf
from ..module_inject.layers import QuantizedExperts
from ..module_inject.parallel import expert_parallel_group
from ..module_inject.sharding import is_sharded
from ..module_inject.walk import all_modules, all_parameters
from ..ops import runtime
from ..ops.gemm import Problem, choose
from .hf_cache import QuantizedCache

ARGUMENTS = (
    *("inputs", "input_ids", "attention_mask", "position_ids", "logits_to_keep", "tokenizer", "streamer"),
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "synced_gpus"),
)
NEVER_MEDIA = (
    *("past_key_values", "cache", "inputs_embeds", "custom_generate", "assistant_model", "adapter_names"),
    *("negative_prompt_ids", "cross_attention_states"),
)
SIZED_ON_THE_HOST = "expert_parallel sizes its messages on the host"
GRAPH_MODES = ("greedy_search", "sample")
KV_CACHE_MODES = (*GRAPH_MODES, "beam_search", "beam_sample")


class UnsupportedError(Exception):
    """Why a call must run in transformers' loop."""


def unsupported_call(model: Any, config: Any, arguments: Mapping[str, Any]) -> Iterator[str]:
    """Why a call cannot replay a step. `arguments` are those that are no part of the generation `config`."""
    tried = "prepare_inputs_for_generation"  # by the pool's probe
    yield from (f"the model has its own {name}" for name in hf.overridden_methods(model) if name != tried)
    yield from _unsupported_config(config, arguments, GRAPH_MODES, "token_healing")
    given = [name for name, value in arguments.items() if value is not None and name not in ARGUMENTS]
    has_towers = model.config.get_text_config() is not model.config  # whose inputs only the prefill reads
    yield from (
        f"{name} is set"
        for name in given
        if not has_towers or name in NEVER_MEDIA or name.startswith("output_")
    )
    if arguments.get("synced_gpus"):
        yield "synced_gpus is set"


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
    """Why a quantized cache cannot take the place of the model's."""
    if model.config.is_encoder_decoder:
        yield "the model is an encoder-decoder"
    if not hf.kv_layers(model):
        yield "the model has no layers that cache only keys and values"


def needs_all_ranks(model: Any) -> Iterator[str]:
    """Why ranks with prompts of their own must make each forward pass together."""
    if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        yield from _exchanges(model)
    if expert_parallel_group(model):
        yield "the experts are on other ranks"


def _exchanges(model: Any) -> Iterator[str]:
    if is_sharded(*(parameters := all_parameters(model))) and not all(map(is_whole, parameters)):
        yield "ZeRO-3 fetches the weights during each step, as they are offloaded or do not fit"
    if not any(kind.__module__.startswith("deepspeed.") for kind in set(map(type, all_modules(model)))):
        return
    yield from (f"{name} is a deepspeed.moe layer, which routes on the host" for name in moe_layers(model))
    if has_experts_elsewhere(model):
        yield "DeepSpeed sends tokens to the experts of other ranks"


def unsupported_context() -> str | None:
    """Why no model can replay a step now."""
    if nn.modules.module._global_forward_pre_hooks or nn.modules.module._global_forward_hooks:
        return "there is a global forward hook, which a replay would skip"
    if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    return None


def unsupported_model(given: Any) -> str | None:
    """Why no call of this model can replay a step. It may be a PEFT model."""
    return next(_unsupported_model(given), None)


def _unsupported_model(given: Any) -> Iterator[str]:
    model = base_model(given)
    # While a PEFT model generates, the one inside it has the outer one's method.
    outer = getattr(model.prepare_inputs_for_generation, "__self__", None) if given is model else given
    adapter = getattr(outer, "active_peft_config", None)
    yield from _exchanges(model)
    if len({parameter.device for parameter in all_parameters(model)}) > 1:
        yield "the weights are on several devices"
    if model.config.is_encoder_decoder:
        yield "the model is an encoder-decoder"
    if not hf.takes_standard_cache(model):
        yield "the model has a cache of its own"
    if not getattr(model.config.get_text_config(), "is_causal", True):
        yield "the model's attention is not causal"
    if getattr(adapter, "is_prompt_learning", False) or getattr(adapter, "alora_invocation_tokens", None):
        yield "the adapter sets itself up for each call"
    if any(map(_unsupported_module, all_modules(model))):
        for name, module in model.named_modules():
            if reason := _unsupported_module(module):
                yield f"{name or 'the model'} {reason}"


def media_inputs(inputs: Mapping[str, Any]) -> list[str]:
    """The names of a model's inputs other than its text, such as images."""
    known = (*ARGUMENTS, "use_cache", hf.CACHE_KEY)
    return [name for name, value in inputs.items() if value is not None and name not in known]


def max_positions(model: Any) -> int | None:
    """The most tokens of a model that looks its positions up in a table. On a GPU, more end the process."""
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or 0
    if limit < 1 or getattr(config, "rope_parameters", None):
        return None
    words = model.get_input_embeddings()
    tables = [m.num_embeddings for m in all_modules(model) if isinstance(m, nn.Embedding) and m is not words]
    tables += [len(buffer) for buffer in model.buffers() if buffer.ndim == 2]  # such as GPT-J's sines
    return limit if any(rows >= limit for rows in tables) else None


def unsupported_kernels(model: Any, *batches: int) -> Iterator[str]:
    """Why a step cannot be captured at these batch sizes."""
    if expert_parallel_group(model):
        yield SIZED_ON_THE_HOST
    if model.device.type != "cuda":
        return
    top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", 1)
    looping = ("reference",) if runtime.is_hopper(model.device) else ("reference", "dequantize_matmul")
    for (path, layer), batch in product(model.named_modules(), batches):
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


def describe_failure(error: Exception) -> str:
    if type(error) is NotImplementedError and str(error):  # as our attention and our probe say why
        return str(error)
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


def _unsupported_module(module: nn.Module) -> str | None:
    settings = vars(module)
    if module.training:
        return "is in training mode"
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    if "forward" in settings or (hooks and not all(map(_is_idle, hooks))):
        return "has a hook, which a replay would skip"
    kinds = settings.get("rope_type")
    if isinstance(kinds, dict) and any(kind in str(kinds) for kind in ("dynamic", "longrope")):
        return "rescales its frequencies on the host"
    return None


def _is_idle(hook: Any) -> bool:
    return getattr(hook, "__module__", "") in hf.IDLE_HOOKS
