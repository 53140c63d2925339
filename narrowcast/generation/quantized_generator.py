"""`engine.generate` under `kv_cache`: the Generator's two loops, each over a quantized cache."""

from collections.abc import Iterator, Mapping
from typing import Any

from . import packed_attention
from .cache import CACHE_KEY
from .fixed_quantized_cache import FixedQuantizedCache
from .generator import POSITIONAL, Generator
from .kv_plan import plan_kv_cache
from .quantized_cache import QuantizedCache

MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
SETTINGS = ("cache_implementation", "guidance_scale", "output_attentions")


class QuantizedGenerator(Generator):
    ATTENTION = packed_attention.NAME
    FIXED_CACHE = FixedQuantizedCache

    def __init__(self, model: Any, format: str) -> None:
        super().__init__(model)
        self._plan = plan_kv_cache(model, format)
        self._unquantized = Generator(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "past_key_values" in kwargs:
            kwargs[CACHE_KEY] = kwargs.pop("past_key_values")
        model, named = self._base_model(), dict(zip(POSITIONAL, args, strict=False), **kwargs)
        with self._lock:
            config, _ = model._prepare_generation_config(**{"generation_config": None} | named)
            if reason := next(self._objections_to_quantizing(config, named), None):
                self._warn_once(f"generate runs without the quantized KV cache, because {reason}")
                return self._unquantized(*args, **kwargs)
            return super().__call__(*args, **kwargs)

    def _objections_to_quantizing(self, config: Any, arguments: Mapping[str, Any]) -> Iterator[str]:
        if not self._plan.quantizes:
            yield "the model's heads are too small or too wide for it"
        mode = config.get_generation_mode(arguments.get("assistant_model")).value
        if mode not in MODES:
            why = ", which crops the cache" * (mode == "assisted_generation")
            yield f"the call asks for {mode.replace('_', ' ')}{why}"
        if not isinstance(cache := arguments.get(CACHE_KEY), QuantizedCache | None):
            yield f"{CACHE_KEY} is a {type(cache).__name__}, not a cache that this generate returned"
        yield from (f"{name} is set" for name in SETTINGS if getattr(config, name))
        if arguments.get("custom_generate") is not None:
            yield "custom_generate is set"
        if not config.use_cache:
            yield "use_cache is off"
        if self._base_model().training:
            yield "the model is in training mode; call eval() first"
        if getattr(getattr(self._model, "active_peft_config", None), "is_prompt_learning", False):
            yield "prompt and prefix tuning prepare the cache themselves"

    def _empty_cache(self) -> QuantizedCache:
        return QuantizedCache(self._plan, self._base_model().config)

    def _stock_generate(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get(CACHE_KEY) is None:
            kwargs[CACHE_KEY] = self._empty_cache()
        return super()._stock_generate(*args, **kwargs)

    def _for_stock_loop(self, model: Any) -> Any:
        modules = self._base_model().named_modules()
        replaced = next((name or "the model" for name, module in modules if "forward" in vars(module)), None)
        if replaced is None:
            return packed_attention.reading_packed(model)
        # A copy would call the original, whose attention takes only tensors.
        self._warn_once(f"the KV cache is dequantized for each token, because {replaced} has its own forward")
        return model

    def _loop(self, *args: Any, **inputs: Any) -> Any:
        inputs[CACHE_KEY] = self._empty_cache()
        return super()._loop(*args, **inputs)

    def _objection(self, model: Any, batch: int, inputs: dict[str, Any]) -> str | None:
        if reason := self._plan.why_dequantized:
            return f"the KV cache is dequantized for each token: {reason}"
        return super()._objection(model, batch, inputs)
