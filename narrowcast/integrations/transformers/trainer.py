"""Makes the Trainer save whole adapters, resume with every weight, and keep packed weights from vLLM."""

import os
from typing import Any

from transformers import PreTrainedModel
from transformers.trainer import Trainer

from ...module_inject.config import BLOCK, ConfigError, parse_block
from ...module_inject.frozen import has_adapters
from ...module_inject.layers import is_injected, quantized_layers
from ..patching import Stock, wrap
from ..peft import is_split_over_ranks


@wrap(Trainer, "__init__")
def _construct(stock: Stock, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    """TRL's trainers start vLLM after this. Its asynchronous ones always do, and have no `use_vllm`."""
    stock(trainer, *args, **kwargs)
    if getattr(trainer.args, "use_vllm", hasattr(trainer.args, "vllm_server_base_url")) and _packs(trainer):
        raise ConfigError(
            "TRL would send vLLM this model's packed weights, which vLLM cannot read; set use_vllm=False, "
            f'or train a 16-bit checkpoint, with "training": "fp8" or without the {BLOCK} block'
        )


def _packs(trainer: Any) -> bool:
    """Whether the model is packed, or will be when its engine starts."""
    plugin = trainer.accelerator.state.deepspeed_plugin
    block = parse_block(plugin.deepspeed_config) if plugin and BLOCK in plugin.deepspeed_config else None
    will_pack = block is not None and block.changes_weights and block.training != "fp8"
    return will_pack or bool(quantized_layers(trainer.model))


@wrap(Trainer, "save_model", when=lambda trainer: is_split_over_ranks(trainer.model))
def _save_model(stock: Stock, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Gathers first. The Trainer would gather only ZeRO-3's trainable parameters, and save on rank 0."""
    from ..peft.saving import gathered_ahead  # PEFT is optional

    with gathered_ahead(trainer.model):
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
