"""What uses the private names of transformers. Only its modules import transformers, which is optional."""


def has_transformers_generate(model: object) -> bool:
    """Whether it is a transformers model that generates, or a wrapper that passes attributes on to one."""
    return hasattr(model, "_prepare_generation_config")
