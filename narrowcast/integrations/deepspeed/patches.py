"""Makes DeepSpeed's engine honour the block and handle an injected model, whoever starts it."""

import inspect
import weakref
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from deepspeed.inference.config import DeepSpeedInferenceConfig
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.keep_in_fp32 import tensors_to_keep_in_fp32
from deepspeed.utils import z3_leaf_module
from torch import nn

from ...engine import construct
from ...module_inject.config import BLOCK, ConfigError
from ...module_inject.expert_marks import mark_adapters
from ...module_inject.layers import check_tags, is_injected, quantized_layers
from ...module_inject.parallel import parallel_group
from ..patching import Stock, wrap
from ..ranks import check_all_ranks_call
from .moe import check_loaded_for_these_ranks

_training_engines: weakref.WeakSet[Any] = weakref.WeakSet()  # a model's hooks keep its engine alive


def training_engine(model: nn.Module) -> Any:
    """The engine that is training `model`, or None."""
    engines = (engine for engine in _training_engines if not vars(engine).get("_destroyed"))
    return next((engine for engine in engines if engine.module is model), None)


def _is_ours(engine: Any) -> bool:
    has_block = isinstance(engine.config, dict) and BLOCK in engine.config  # another's may be a path
    return has_block or is_injected(engine.module)


def _trains(engine: Any) -> bool:
    return engine.client_optimizer is not None or engine.optimizer_name() is not None


# Constructors are wrapped, since a script may have taken `initialize` out of DeepSpeed before importing us.
@wrap(DeepSpeedEngine, "__init__")
def _construct_engine(stock: Stock, engine: Any, /, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(stock).bind(engine, *args, **kwargs).arguments
    del given["self"]
    construct(partial(_construct_stock_engine, stock), engine, given)


def _construct_stock_engine(stock: Stock, engine: Any, /, **given: Any) -> None:
    if quantized_layers(given["model"]):  # which AutoTP and AutoEP cannot split
        given["config_class"].tensor_parallel_config.autotp_size = 0
        given["config_class"].expert_parallel_config.enabled = False
    stock(engine, **given)


@wrap(DeepSpeedInferenceConfig, "__init__")
def _construct_inference_config(stock: Stock, /, *args: Any, **keys: Any) -> None:
    if BLOCK in keys:
        raise ConfigError(
            f"deepspeed.init_inference cannot run a {BLOCK} block; "
            "call narrowcast.init_inference(model, config=config)"
        )
    stock(*args, **keys)


@wrap(DeepSpeedEngine, "_configure_distributed_model")
def _configure_model(stock: Stock, engine: Any, model: nn.Module) -> None:
    if is_injected(model):
        mark_adapters(model)  # however they were added
    stock(engine, model)
    check_loaded_for_these_ranks(model)
    if _trains(engine):
        _training_engines.discard(training_engine(model) or engine)
        _training_engines.add(engine)
        if engine.zero_optimization_partition_weights() and _is_ours(engine):
            for leaf in filter(z3_leaf_module, model.modules()):
                if any(parameter.requires_grad for parameter in leaf.parameters()):
                    leaf.register_forward_pre_hook(_require_input_gradient)


def _require_input_gradient(leaf: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Makes one input need a gradient, or ZeRO-3 would reduce the leaf's gradients before they exist."""
    floats = [i for i, x in enumerate(inputs) if isinstance(x, torch.Tensor) and x.is_floating_point()]
    if not floats or not torch.is_grad_enabled() or any(inputs[i].requires_grad for i in floats):
        return inputs
    return tuple(x.detach().requires_grad_() if i == floats[0] else x for i, x in enumerate(inputs))


@wrap(DeepSpeedEngine, "_cast_module_mixed_precision", when=_is_ours)
def _cast(
    stock: Stock,
    engine: Any,
    dtype: torch.dtype,
    buffer_dtype: torch.dtype | None,
    is_sharded: bool,
    pattern: Any = None,
    keeps_parameters: bool = False,
) -> None:
    """Leaves in fp32 the routers that DeepSpeed's optimizers, which need one dtype, do not hold."""
    trains = _trains(engine)
    named = tensors_to_keep_in_fp32(engine.module, pattern) if pattern else ()
    listed = [tensor for _, tensor, is_buffer in named if not is_buffer]
    kept = [parameter for parameter in listed if not (trains and parameter.requires_grad)]
    keeps_parameters |= len(kept) == len(listed)
    if not trains and not engine.zero_optimization():  # the caller's own optimizer may hold the adapters
        kept += [p for name, p in engine.module.named_parameters() if p.requires_grad and ".lora_" in name]
    values = [(parameter, parameter.data) for parameter in kept if parameter.dtype == torch.float32]
    stock(engine, dtype, buffer_dtype, is_sharded, pattern, keeps_parameters)
    for parameter, value in values:
        parameter.data = value


@wrap(DeepSpeedEngine, "_configure_bf16_optimizer", when=_is_ours)
def _configure_bf16_optimizer(stock: Stock, engine: Any, optimizer: Any) -> Any:
    """Makes none for inference, where DeepSpeed's dummy fails with expert groups and in `save_checkpoint`."""
    return None if optimizer is None else stock(engine, optimizer)


@wrap(DeepSpeedEngine, "_load_universal_checkpoint_buffers", when=_is_ours)
def _load_universal_buffers(stock: Stock, engine: Any, checkpoint: dict[str, Any]) -> Any:
    """Checks the packed layers' tags and skips them. They are listed as buffers only to be saved."""
    model = engine.module
    check_tags(model, checkpoint.get("module") or {})
    buffers = dict(model.named_buffers(remove_duplicate=False))
    names = [name for name in engine._get_buffer_names() if name in buffers]
    return stock(SimpleNamespace(module=model, _get_buffer_names=lambda: names), checkpoint)


def _save(name: str, stock: Stock, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if engine.checkpoint_engine is None:
        raise RuntimeError(f"under ZeRO-3, {name} needs an optimizer; call the model's save_pretrained")
    if name == "save_16bit_model" and parallel_group(engine.module):
        raise RuntimeError("this rank holds only a part of the model; call its save_pretrained on every rank")
    if name == "save_checkpoint" or engine.zero_optimization_partition_weights():
        check_all_ranks_call(name)
    return stock(engine, *args, **kwargs)


for _name in ("save_checkpoint", "save_16bit_model"):
    wrap(DeepSpeedEngine, _name, when=_is_ours)(partial(_save, _name))
