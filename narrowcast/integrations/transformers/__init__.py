"""What uses the private names of transformers. Only its modules import transformers, which is optional."""

from typing import Any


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
