"""Starts DeepSpeed engines on a quantized model."""

import copy
import inspect
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import nn

from . import ops
from .expert_parallelism import check_packed_experts
from .injection import PRECISIONS, engine_dtype, inject, quantized_layers, setting
from .module_inject.config import BLOCK, ConfigSource, parse_block, read_deepspeed_config, without_auto
from .module_inject.expert_marks import mark_adapters
from .module_inject.frozen import check_has_adapters
from .module_inject.trained_layers import TrainedLayer
from .ranks import check_launched

TRAINING_KEYS = ("optimizer", "scheduler", "train_batch_size", "gradient_accumulation_steps")


def initialize(*args: Any, **kwargs: Any) -> tuple[Any, Any, Any, Any]:
    """`deepspeed.initialize`, with its arguments and its results, after `inject`."""
    import deepspeed  # slow to import, and the ops do not need it

    given = inspect.signature(deepspeed.initialize).bind(*args, **kwargs).arguments
    model, optimizer = given.get("model"), given.get("optimizer")
    if model is None:
        raise TypeError("initialize needs a model")
    from_command_line = getattr(given.get("args"), "deepspeed_config", None)
    source: Any = given.get("config") or given.get("config_params") or from_command_line
    config = read_deepspeed_config(source)
    trains = optimizer is not None or "optimizer" in config
    block = parse_block(config)
    if trains and block.training is None and (block.changes_weights or quantized_layers(model)):
        check_has_adapters(model)
    if trains and not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(
            "there is an optimizer, but no parameter requires a gradient; "
            "unfreeze some, or load the adapter with is_trainable=True"
        )
    mark_adapters(model)  # which stock PEFT may have added
    if trains:
        check_packed_experts(model, config)
    check_launched()

    before = {id(parameter) for parameter in model.parameters()}
    inject(model, config)
    replaced = before - {id(parameter) for parameter in model.parameters()}
    if isinstance(optimizer, torch.optim.Optimizer):
        groups = _trainable(optimizer.param_groups, replaced)
        if len(groups) < len(optimizer.param_groups) and "initial_lr" in optimizer.param_groups[0]:
            raise ValueError(
                "a parameter group held only quantized or frozen weights, and a scheduler counts on it; "
                "call narrowcast.inject before making the optimizer, and leave those out"
            )
        optimizer.param_groups[:] = groups
    elif trains:
        given["model_parameters"] = _trainable(given.get("model_parameters") or model.parameters(), replaced)
    # DeepSpeed gets the config as it was read here, and refuses to be given it twice.
    if from_command_line is not None:
        given["args"] = copy.copy(given["args"])
        given["args"].deepspeed_config = None
    given["config"] = config
    engine, optimizer, loader, scheduler = deepspeed.initialize(**given)
    for layer in quantized_layers(model):  # DeepSpeed casts parameters without telling their modules
        layer.read_dtype = engine_dtype(config) or layer.read_dtype
    if not trains:
        engine.step = _refuse_step  # in bf16, DeepSpeed's stops at an assertion with no message
    if hasattr(model, "generate"):
        _add_generate(engine, _generator(model, block.kv_cache) if block.kv_cache else model.generate)
    return engine, optimizer, loader, scheduler


def init_inference(model: nn.Module, config: ConfigSource) -> Any:
    """Injects, and starts the ZeRO inference engine: callable, with `.module` and `.generate()`."""
    config = _for_inference(read_deepspeed_config(config), model)
    engine, *_ = initialize(model=model, config=config)
    engine.eval()
    model.requires_grad_(False)
    if hasattr(model, "generate") and parse_block(config).kv_cache is None:
        _add_generate(engine, _generator(model, kv_cache=None))
    return engine


def _refuse_step(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        'this engine has no optimizer; to train, call narrowcast.initialize with one, or with "optimizer" '
        "in the config"
    )


def _generator(model: Any, kv_cache: str | None) -> Any:
    if not hasattr(model, "_prepare_generation_config"):
        return model.generate
    # These import transformers, which is optional.
    from .generation.generator import Generator
    from .generation.quantized_generator import QuantizedGenerator

    return QuantizedGenerator(model, kv_cache) if kv_cache else Generator(model)


def _add_generate(engine: Any, run: Any) -> None:
    # Under ZeRO-3, a rank that has finished must keep running, or the others wait for its shards.
    sharded = engine.zero_optimization_stage() == 3 and engine.world_size > 1
    defaults = {"synced_gpus": True} if sharded else {}

    def generate(*args: Any, **kwargs: Any) -> Any:
        result = run(*args, **(defaults | kwargs))
        ops.check_errors()
        return result

    engine.generate = generate


def _for_inference(config: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Drops the Trainer's "auto" values and what concerns only training, so that one config serves both."""
    dtypes = {parameter.dtype for parameter in model.parameters()}
    result = without_auto({key: value for key, value in config.items() if key not in (*TRAINING_KEYS, BLOCK)})
    for key, dtype in PRECISIONS.items():
        if setting(config, f"{key}.enabled") == "auto":
            result[key]["enabled"] = dtype in dtypes
    if setting(config, "zero_optimization.stage") != 3:
        result.pop("zero_optimization", None)  # stages 1 and 2 shard nothing that inference has
    if BLOCK in config:
        result[BLOCK] = config[BLOCK]  # its "auto"s are its own
        block = parse_block(config)
        # A model that is being trained keeps its weights. So does one for AutoEP, which needs them.
        is_trained = any(isinstance(module, TrainedLayer) for module in model.modules())
        if block.training == "fp8" and not is_trained and not setting(config, "expert_parallel.enabled"):
            result[BLOCK] = {**config[BLOCK], "training": None, "weights": block.weights}
    return {"train_micro_batch_size_per_gpu": 1, **result}


def _trainable(parameters: Iterable[Any], replaced: set[int]) -> list[Any]:
    """Parameters or groups of them, without the frozen ones and the originals of packed weights."""
    result = []
    for item in parameters:
        if isinstance(item, dict):
            members = item["params"]
            item["params"] = _trainable([members] if isinstance(members, torch.Tensor) else members, replaced)
            if item["params"]:
                result.append(item)
        elif item.requires_grad and id(item) not in replaced:
            result.append(item)
    return result
