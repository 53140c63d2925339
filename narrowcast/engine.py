"""Starts DeepSpeed engines on a quantized model."""

import copy
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from difflib import get_close_matches
from typing import Any, NoReturn

import torch
from torch import nn

from . import ops
from .injection import inject_model
from .integrations.deepspeed.moe import check_packed_experts
from .integrations.patching import assigned
from .integrations.ranks import start_alone_if_not_launched
from .integrations.script import report_engine
from .integrations.transformers import EngineConfig, has_transformers_generate
from .module_inject.config import BLOCK, ConfigError, parse_block
from .module_inject.expert_marks import mark_adapters
from .module_inject.frozen import check_has_adapters, has_adapters, needs_adapters
from .module_inject.layers import TrainedLayer, is_injected, quantized_layers
from .module_inject.modes import evaluating
from .module_inject.parallel import tensor_parallel_group
from .module_inject.planning import planned_steps
from .module_inject.settings import (
    PRECISIONS,
    ConfigSource,
    Settings,
    read_deepspeed_config,
    setting,
    without_auto,
)

TRAINING_KEYS = ("optimizer", "scheduler", "train_batch_size", "gradient_accumulation_steps")
MISSPELT = 0.8  # how like the block's name a key must be to count as an attempt at it

_is_prepared = ContextVar("is_prepared", default=False)  # while `start` calls DeepSpeed


def settings_among(given: dict[str, Any]) -> Settings:
    """The settings in `given`, which are the arguments of `deepspeed.initialize` by name."""
    from_command_line = getattr(given.get("args"), "deepspeed_config", None)
    sources: list[Any] = [given.get("config"), given.get("config_params"), from_command_line]
    config, *others = map(read_deepspeed_config, list(filter(None, sources)) or sources[:1])
    if any(other != config for other in others):
        raise ConfigError("there are two different configs; give only one of config, config_params and args")
    return Settings(config, parse_block(config))


def start(given: dict[str, Any], settings: Settings) -> tuple[Any, Any, Any, Any]:
    """Checks, injects, and calls `deepspeed.initialize` with the arguments `given`."""
    import deepspeed

    # DeepSpeed gets the config as it was read here, and refuses to be given it twice.
    if getattr(given.get("args"), "deepspeed_config", None) is not None:
        given["args"] = copy.copy(given["args"])
        given["args"].deepspeed_config = None
    given["config"] = settings.deepspeed
    _prepare(given, settings)
    with assigned(_is_prepared, True):
        engine, optimizer, loader, scheduler = deepspeed.initialize(**given)
    _finish(engine, given, settings)
    return engine, optimizer, loader, scheduler


def construct(stock: Callable[..., None], engine: Any, given: dict[str, Any]) -> None:
    """Runs `stock`, the constructor of an engine that anyone may have started, and honours its block."""
    if _is_prepared.get():
        return stock(engine, **given)
    if (settings := _engines_settings(given.get("config"), given["model"])) is None:
        report_engine(None)
        return stock(engine, **given)
    _prepare(given, settings)
    stock(engine, **given)
    _finish(engine, given, settings)
    add_generate(engine, given["model"], settings)


def _engines_settings(config: Any, model: nn.Module) -> Settings | None:
    """None for an engine that does not concern us. A packed model needs no block."""
    if not isinstance(config, dict):  # which deepspeed.initialize makes of any config
        return None
    if BLOCK in config or get_close_matches(BLOCK, [str(key).lower() for key in config], cutoff=MISSPELT):
        return Settings.parse(config)
    if quantized_layers(model):
        return Settings.parse(config | {BLOCK: {} if needs_adapters(model) else {"training": "frozen"}})
    return None


def _trains(given: dict[str, Any], settings: Settings) -> bool:
    return given.get("optimizer") is not None or "optimizer" in settings.deepspeed


def _prepare(given: dict[str, Any], settings: Settings) -> None:
    """Checks, injects, and takes what is frozen out of the optimizer or the parameters in `given`."""
    from .integrations.deepspeed.config import check_engine_config

    model, optimizer = given["model"], given.get("optimizer")
    block, trains = settings.block, _trains(given, settings)
    if trains and (tensor_parallel_group(model) or (settings.parallelism and settings.parallelism.is_tensor)):
        raise ConfigError("tensor_parallel is for inference; to train, use expert_parallel or ZeRO")
    if trains and block.training is None and (block.changes_weights or quantized_layers(model)):
        check_has_adapters(model)
    if trains and not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(
            "there is an optimizer, but no parameter requires a gradient; "
            "unfreeze some, or load the adapter with is_trainable=True"
        )
    mark_adapters(model)  # which stock PEFT may have added
    if trains:
        check_packed_experts(model, settings)
    if isinstance(optimizer, torch.optim.Optimizer):
        _check_scheduled_groups(optimizer, model, settings)
    start_alone_if_not_launched()
    check_engine_config(settings.deepspeed, given)

    before = {id(parameter) for parameter in model.parameters()}
    report_engine(inject_model(model, settings))
    replaced = before - {id(parameter) for parameter in model.parameters()}
    if isinstance(optimizer, torch.optim.Optimizer):
        groups = optimizer.param_groups  # one that was empty stays, since a scheduler may count on it
        groups[:] = [group for group in groups if not group["params"] or _trainable([group], replaced)]
    elif trains:
        given["model_parameters"] = _trainable(given.get("model_parameters") or model.parameters(), replaced)


def _finish(engine: Any, given: dict[str, Any], settings: Settings) -> None:
    for layer in quantized_layers(given["model"]):  # DeepSpeed casts parameters without telling their modules
        layer.read_dtype = settings.dtype or layer.read_dtype
    if not _trains(given, settings):
        engine.step = _refuse_step  # DeepSpeed's stops at an assertion


def start_inference(model: nn.Module, settings: Settings) -> Any:
    engine = _running_engine(model, settings) or start({"model": model}, settings)[0]
    if needs_adapters(model) and not has_adapters(model):  # so nothing can train it
        model.requires_grad_(False)
    if any(parameter.requires_grad for parameter in model.parameters()):
        engine = Evaluator(engine)
    else:
        engine.eval()
    if hasattr(model, "config"):
        engine.config = EngineConfig(engine.config, model)
    return engine


class Evaluator(nn.Module):
    """The inference engine of a model that can be trained."""

    def __init__(self, engine: Any) -> None:
        super().__init__()
        self.module, self.step = engine.module, _refuse_step
        vars(self)["_engine"] = engine  # as a child, it would put each parameter in the state dict twice

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with evaluating(self.module):
            return self._engine(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "_engine" not in vars(self):
                raise
            return getattr(self._engine, name)


def _running_engine(model: nn.Module, settings: Settings) -> Any:
    """The engine that is training `model`, if it suits `settings`. A second would double its hooks."""
    from .integrations.deepspeed.patches import training_engine

    if (engine := training_engine(model)) is None:
        return None
    is_sharded_alike = (settings.stage == 3) == (engine.zero_optimization_stage() == 3)
    if not is_sharded_alike or settings.dtype not in (None, engine.get_data_types()[0]):
        return None
    if settings.block.training == "fp8":
        return engine if is_injected(model) else None
    if _weights_to_pack(model, settings):
        return None
    inject_model(model, settings)
    return engine


def _weights_to_pack(model: nn.Module, settings: Settings) -> list[nn.Parameter]:
    """The parameters that `inject` would replace."""
    steps = planned_steps(model, settings)
    return [step.site.parameter for step in steps if not (step.trained or step.site.storage)]


def _check_scheduled_groups(optimizer: torch.optim.Optimizer, model: nn.Module, settings: Settings) -> None:
    if "initial_lr" not in optimizer.param_groups[0]:
        return
    replaced = {id(parameter) for parameter in _weights_to_pack(model, settings)}
    if any(group["params"] and not _trainable(group["params"], replaced) for group in optimizer.param_groups):
        raise ValueError(
            "a parameter group holds only quantized or frozen weights, and a scheduler counts on it; "
            "call narrowcast.inject before making the optimizer, and leave those out"
        )


def _refuse_step(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        'this engine has no optimizer; to train, call narrowcast.initialize with one, or with "optimizer" '
        "in the config"
    )


def add_generate(engine: Any, model: Any, settings: Settings) -> None:
    """Gives `engine` a `generate`, and for a transformers model a `generate_batch`."""
    if not hasattr(model, "generate"):
        return

    def evaluated(run: Callable[..., Any], **defaults: Any) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with evaluating(model):
                result = run(*args, **(defaults | kwargs))
            ops.check_errors()
            return result

        return call

    run = model.generate
    if has_transformers_generate(model):
        from .generation import Generator  # imports transformers, which is optional

        trains = engine.step is not _refuse_step
        run = engine.generator = Generator(model, settings.block.kv_cache, keeps_memory=not trains)
        engine.generate_batch = evaluated(run.generate_batch)
    # Under ZeRO-3, a rank that has finished must keep running, or the others wait for its shards.
    sharded = engine.zero_optimization_stage() == 3 and engine.world_size > 1
    engine.generate = evaluated(run, **{"synced_gpus": True} if sharded else {})


def settings_for_inference(source: ConfigSource, model: nn.Module) -> Settings:
    """Drops the Trainer's "auto" values and what concerns only training, so that one config serves both."""
    config = read_deepspeed_config(source)
    block, dtypes = parse_block(config), {parameter.dtype for parameter in model.parameters()}
    result = without_auto({key: value for key, value in config.items() if key not in (*TRAINING_KEYS, BLOCK)})
    for key, dtype in PRECISIONS.items():
        if setting(config, f"{key}.enabled") == "auto":
            result[key]["enabled"] = dtype in dtypes
    if setting(config, "zero_optimization.stage") != 3:
        result.pop("zero_optimization", None)  # stages 1 and 2 shard nothing that inference has
    # A model that is being trained keeps its weights. So does one for AutoEP, which needs them.
    is_trained = any(isinstance(module, TrainedLayer) for module in model.modules())
    if block.training == "fp8" and not is_trained and not setting(config, "expert_parallel.enabled"):
        block = block.model_copy(update={"training": None})
    return Settings({"train_micro_batch_size_per_gpu": 1, **result, BLOCK: config[BLOCK]}, block)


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
