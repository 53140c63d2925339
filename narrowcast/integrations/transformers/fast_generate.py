"""Gives a quantized model's own `generate` the loop of an engine's.

What it keeps between calls lies on the model, and so is freed with it.
"""

from contextlib import ExitStack
from typing import Any

from transformers.generation.utils import GenerationMixin
from transformers.modeling_utils import PreTrainedModel

from ...module_inject.layers import QuantizedLayer
from ...module_inject.modes import evaluating, has_training_noise
from ...module_inject.walk import all_modules
from ..patching import Stock, wrap
from . import GENERATOR, is_stock, parallel  # noqa: F401  Its patch must lie inside this one, to run once in each call.


def _is_ours(model: Any) -> bool:
    """A model with a `generate` of its own calls this one from within, with arguments that it has changed."""
    if is_stock.get() or getattr(model.generate, "__func__", None) is not GenerationMixin.generate:
        return False
    return any(isinstance(module, QuantizedLayer) and module.storage for module in all_modules(model))


@wrap(GenerationMixin, "generate", when=_is_ours)
def _generate(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    from ...generation import ModelGenerator

    if (generator := vars(model).get(GENERATOR)) is None:
        generator = vars(model)[GENERATOR] = ModelGenerator()
    # TRL generates in training mode, and PEFT's new adapters are in it.
    with ExitStack() as stack:
        if model.training:  # the next step needs the memory
            stack.callback(generator.free_memory)
        if not has_training_noise(model):
            stack.enter_context(evaluating(model))
        return generator.run(model, *args, **kwargs)


def _has_generated(model: Any) -> bool:
    return vars(model).get(GENERATOR) is not None


@wrap(PreTrainedModel, "train", when=_has_generated)
def _train(stock: Stock, model: Any, mode: bool = True) -> Any:
    if mode:  # a training step needs the memory
        vars(model)[GENERATOR].free_memory()
    return stock(model, mode)


@wrap(PreTrainedModel, "_apply", when=_has_generated)
def _apply(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    before = model.device
    result = stock(model, *args, **kwargs)
    if model.device != before:
        del vars(model)[GENERATOR]
    return result
