"""Makes the Trainer save whole adapters, and resume with every weight."""

import os
from typing import Any

from transformers import PreTrainedModel
from transformers.trainer import Trainer

from ...module_inject.frozen import has_adapters
from ...module_inject.layers import is_injected
from ..patching import Stock, wrap
from ..peft import is_split_over_ranks


@wrap(Trainer, "save_model", when=lambda trainer: is_split_over_ranks(trainer.model))
def _save_model(stock: Stock, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Gathers first. The Trainer would gather only ZeRO-3's trainable parameters, and save on rank 0."""
    from ..peft.saving import gathered_ahead  # PEFT is optional

    with gathered_ahead(trainer.model, "Trainer.save_model"):
        return stock(trainer, *args, **kwargs)


@wrap(Trainer, "_load_from_checkpoint")
def _resume(stock: Stock, trainer: Any, resume_from_checkpoint: str, model: Any = None) -> Any:
    if model is None and _loads_by_name(trainer):
        return _load_weights(trainer.model, resume_from_checkpoint)
    return stock(trainer, resume_from_checkpoint, model)


@wrap(Trainer, "_load_best_model")
def _load_best_model(stock: Stock, trainer: Any) -> Any:
    if _loads_by_name(trainer):
        return _load_weights(trainer.model, trainer.state.best_model_checkpoint)
    return stock(trainer)


def _loads_by_name(trainer: Any) -> bool:
    """Whether the Trainer would match the file's names to the model's, though saving splits the experts."""
    model, is_distributed = trainer.model, trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
    return (
        isinstance(model, PreTrainedModel)
        and is_injected(model)
        and not (is_distributed or has_adapters(model))
    )


def _load_weights(model: Any, directory: str) -> None:
    saved, keys = type(model).from_pretrained(
        os.path.abspath(directory), dtype=model.dtype, output_loading_info=True
    )
    if missing := sorted(set(keys["missing_keys"]) - set(model._keys_to_ignore_on_save or ())):
        raise ValueError(f"{directory} has no {missing[0]}; resume from a checkpoint of this model")
    model.load_state_dict(saved.state_dict())
