"""The private parts of transformers' `generate` that our own loop stands on."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, GenerationMixin, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus
from transformers.generation.utils import GenerateDecoderOnlyOutput

# The cache's name among transformers' inputs and outputs. Since 5.24 the older one is only an alias.
CACHE_KEY = "cache" if "cache" in GenerateDecoderOnlyOutput.__annotations__ else "past_key_values"
LOOP_METHODS = ("generate", "_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
# The modules whose forward hooks do nothing that a replayed step needs.
IDLE_HOOKS = (
    "deepspeed.runtime.engine",
    "transformers.modeling_utils",
    "transformers.utils.output_capturing",
)
ROPE_DELTAS = "rope_deltas"  # which each call sets on a vision model, and a step with positions never reads
KV_LAYERS = {DynamicLayer, DynamicSlidingWindowLayer}


class LoopCall(NamedTuple):
    """What transformers has prepared for the loop of one `generate`."""

    input_ids: torch.Tensor
    processors: Any
    criteria: Any
    config: Any
    streamer: Any
    inputs: dict[str, Any]  # of the model

    @property
    def max_length(self) -> int:
        return int(self.criteria.max_length or torch.iinfo(torch.int64).max)


def split_arguments(model: Any, arguments: dict[str, Any]) -> Any:
    """The generation config of a call to `generate`, and the arguments that are no part of it."""
    return model._prepare_generation_config(**{"generation_config": None} | arguments)


def without_config_check(model: Any) -> Any:
    """Spares a model's copy the search for generation settings in its config, which builds a second config.

    It is for a look at arguments that `generate` will prepare again, with that check.
    """
    vars(model)["config"] = copy_config(model.config, _get_generation_parameters=dict)
    return model


def skip_padding_check(model: Any) -> None:
    """Without a mask, some models look for pad tokens in their input, and so wait for the GPU."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            vars(module)["warn_if_padding_and_no_attention_mask"] = lambda *_: None


def prefill(model: Any, call: LoopCall, cache: Any) -> Any:
    """Runs the prompt into `cache`, and returns its last logits."""
    return model._prefill(call.input_ids, call.config, call.inputs | {CACHE_KEY: cache}).logits[:, -1]


def run_stock_loop(model: Any, call: LoopCall) -> Any:
    """Decodes greedily or samples."""
    input_ids, processors, criteria, config, streamer, inputs = call
    return model._sample(input_ids, processors, criteria, config, streamer=streamer, **inputs)


def pad_token(config: Any) -> Any:
    return config._pad_token_tensor


def overridden_methods(model: Any) -> Iterator[str]:
    """The steps of transformers' loop that `model` does in its own way."""
    for name in LOOP_METHODS:
        if getattr(getattr(model, name), "__func__", None) is not getattr(GenerationMixin, name):
            yield name


def kv_layers(model: Any) -> dict[int, Any]:
    """The cache's layers of keys and values, by index. Empty, unless the others hold a state or nothing."""
    layers = DynamicCache(config=model.config).layers
    others = {type(layer).__name__ for layer in layers if type(layer) not in KV_LAYERS}
    is_known = others <= {"LinearAttentionLayer", "DummyLayer"} and takes_standard_cache(model)
    if not is_known or (is_stateful(model) and not others):
        return {}
    return {index: layer for index, layer in enumerate(layers) if type(layer) in KV_LAYERS}


def takes_standard_cache(model: Any) -> bool:
    return hasattr(model, "_supports_default_dynamic_cache") and model._supports_default_dynamic_cache()


def is_stateful(model: Any) -> bool:
    """Older transformers lets a model keep state outside its cache, and marks it so."""
    return bool(getattr(model, "_is_stateful", False))


def steps_plainly(model: Any, tokens: torch.Tensor) -> bool:
    """Whether transformers' loop would give a decode step only its token, its position and a mask."""
    given = {"attention_mask": torch.ones_like(tokens), "position_ids": tokens, "use_cache": True}
    given[CACHE_KEY] = DynamicCache(config=model.config)
    inputs = model.prepare_inputs_for_generation(tokens, next_sequence_length=1, **given)
    tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
    tensors.pop("attention_mask", None)
    is_last = all(value.shape[-1] == 1 and bool((value == tokens[0, -1]).all()) for value in tensors.values())
    return is_last and tensors.keys() == {"input_ids", "position_ids"}


def applies_soft_cap(model: Any) -> bool:
    """Whether the model's own attention caps its scores if asked to. transformers' SDPA does not."""
    return bool(model.config.get_text_config()._attn_implementation != "sdpa")


def rope_rescaling(module: Any) -> tuple[str, int] | None:
    """The kind of a rotary embedding whose frequencies change past some length, and that length."""
    if (kind := vars(module).get("rope_type")) == "longrope":
        return kind, module.config.rope_parameters["original_max_position_embeddings"]
    return (kind, module.original_max_seq_len) if isinstance(kind, str) and "dynamic" in kind else None


def holds_state(layer: Any) -> bool:
    """Whether a layer of the cache has convolution or recurrent states."""
    return isinstance(layer, LinearAttentionLayer)


def recurrent_states_of(layer: Any) -> list[torch.Tensor]:
    return [states for states in layer.recurrent_states.values() if states is not None]


def states_of(layer: Any) -> list[torch.Tensor]:
    return [states for states in layer.conv_states.values() if states is not None] + recurrent_states_of(
        layer
    )


def with_states(
    layer: Any, change: Callable[[torch.Tensor], torch.Tensor], is_first_pass: bool = False
) -> Any:
    """A copy of a cache's layer, with each state changed. A first pass overwrites them without reading."""
    result = copy.copy(layer)
    vars(result).update(
        (name, copy.copy(value)) for name, value in vars(layer).items() if isinstance(value, dict)
    )
    for states in (result.conv_states, result.recurrent_states):
        states.update({index: change(tensor) for index, tensor in states.items() if tensor is not None})
    if is_first_pass:
        result.has_previous_state = dict.fromkeys(layer.has_previous_state, False)
    return result


def with_length(layer: Any, length: int) -> Any:
    if hasattr(layer, "cumulative_length_linear"):  # newer transformers counts a recurrent layer's tokens
        layer.cumulative_length_linear = torch.full_like(layer.cumulative_length_linear, length)
    return layer


def eos_tokens(config: Any) -> list[int]:
    return [] if config.eos_token_id is None else torch.as_tensor(config.eos_token_id).view(-1).tolist()


def copy_config(config: Any, **changes: Any) -> Any:
    result = copy.copy(config)
    vars(result).update(changes)
    return result


def neutral_options(defaults: Any) -> dict[str, Any]:
    """Keywords that undo a model's generation config, all but its special tokens and how it is run."""
    kept = ("bos_token_id", "eos_token_id", "pad_token_id", "max_new_tokens", "transformers_version")
    how = ("disable_compile", "prefill_chunk_size")
    neutral = defaults._get_default_generation_params()
    return {
        key: neutral.get(key) for key in defaults.to_diff_dict() if key not in (*kept, *how) and key[0] != "_"
    }


def logits_processors(model: Any, config: Any, prompt: torch.Tensor, max_length: int) -> Any:
    """Those of one request, but for the ones that keep it from ending early."""
    config = copy_config(config, max_length=max_length, min_length=0, min_new_tokens=None)
    model._prepare_special_tokens(config, True, device=prompt.device)
    return model._get_logits_processor(config, prompt.shape[1], prompt, device=prompt.device)


def finished_request(name: str, tokens: list[int], logprobs: list[float]) -> GenerationOutput:
    """A result of `generate_batch`. The new tokens are the last ones, which have `logprobs`."""
    prompt, new = tokens[: -len(logprobs)], tokens[-len(logprobs) :]
    return GenerationOutput(name, prompt, new, logprobs, status=RequestStatus.FINISHED)


def set_attention(config: Any, name: str) -> None:
    vars(config)["_attn_implementation_internal"] = name


def avoid_grouped_mm(config: Any) -> None:
    """Makes 16-bit experts use batched_mm, as transformers does while it decodes on a GPU."""
    if vars(config).get("_experts_implementation_internal") == "grouped_mm":
        vars(config)["_experts_implementation_internal"] = "batched_mm"
