"""What uses the private names of transformers. Only its modules import transformers, which is optional."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from ..patching import assigned

GENERATOR = "narrowcast_generator"  # on a quantized model: what its `generate` keeps between calls
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"  # on a layer that checkpoints

is_stock = ContextVar("is_stock", default=False)


class EngineConfig(dict[str, Any]):
    """An engine's `config`. DeepSpeed reads its own there by key, and a pipeline the model's by attribute."""

    def __init__(self, deepspeed_config: dict[str, Any], model: Any) -> None:
        super().__init__(deepspeed_config)
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model.config, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # DeepSpeed writes it into checkpoints


def has_transformers_generate(model: object) -> bool:
    """Whether it is a transformers model that generates, or a wrapper that passes attributes on to one."""
    return hasattr(model, "_prepare_generation_config")


def stock_generate() -> AbstractContextManager[None]:
    """Inside it, a quantized model's `generate` is transformers' own."""
    return assigned(is_stock, True)
