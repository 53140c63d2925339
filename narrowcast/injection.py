"""`inject`: quantizes a model, and prepares it for the DeepSpeed engine that its config describes."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .module_inject.apply import Supply, already_loaded, quantize_model
from .module_inject.config import (
    BLOCK,
    Config,
    ConfigError,
    ConfigSource,
    offload_device,
    parse_block,
    read_deepspeed_config,
)
from .module_inject.layers import QuantizedLayer, TrainedLayer
from .module_inject.planning import Report, Step, Target, make_plan, storage_of, unwrapped
from .module_inject.sharding import is_sharded
from .ranks import check_all_ranks_call, check_launched
from .zero import (
    Sharder,
    check_libaio,
    check_nvme,
    check_sharded,
    mark_moe_blocks_as_leaves,
    put_a_float_first,
)

PRECISIONS = {"bf16": torch.bfloat16, "bfloat16": torch.bfloat16, "fp16": torch.float16}

TP_SIZES = (
    "tensor_parallel.autotp_size",
    "tensor_parallel.tp_size",
    "tensor_parallel.tp.tp_size",
    "tp.tp_size",
    "mp_size",
)
# Keys of `deepspeed.init_inference` that change its results, and that our engines would pass over.
OTHER_ENGINES_KEYS = {
    "dtype": 'enable "bf16" or "fp16"',
    "quant": f'name a format in the "{BLOCK}" block',
    "zero": 'write "zero_optimization"',
    **dict.fromkeys(("moe", "ep_size"), "build the model with deepspeed.moe's ep_size"),
    **dict.fromkeys(("replace_with_kernel_inject", "kernel_inject", "injection_policy"), "remove it"),
}

# A DeepSpeed setting, the values of it that cannot work, and why.
Conflict = tuple[str, Callable[[Any], bool], str]
CONFLICTS: tuple[Conflict, ...] = (
    ("quantization.subchannel.enabled", bool, "both would claim the same layers"),
    *((key, lambda size: size not in (0, 1), "AutoTP cannot split our layers") for key in TP_SIZES),
    ("hybrid_engine.enabled", bool, "its kernels read the weights in 16 bits"),
    ("weight_quantization", bool, "it would quantize the weights twice"),
    ("zero_optimization.zero_quantized_weights", bool, "it would quantize the weights twice"),
    ("zero_optimization.zero_quantized_nontrainable_weights", bool, "it would quantize the weights twice"),
)
PACKED_CONFLICT: Conflict = (
    "expert_parallel.enabled",
    bool,
    'AutoEP cannot split packed experts (ZeRO-3 and deepspeed.moe can), and needs "training": "fp8"',
)
ZENFLOW_CONFLICT: Conflict = (
    "zero_optimization.zenflow",
    lambda _: True,
    "it changes the weights between optimizer steps",
)
OWN_PRODUCTS = "AutoEP then allows only its own products"
AUTO_EP_CONFLICTS: tuple[Conflict, ...] = (
    ("expert_parallel.gate_up_impl", lambda name: name == "fused", OWN_PRODUCTS),
    ("expert_parallel.row_weighting_impl", lambda name: name == "activation", OWN_PRODUCTS),
    ("expert_parallel.overlap_weight_grad", bool, OWN_PRODUCTS),
    ("expert_parallel.deferred_dw_flush_period", lambda period: period != 1, OWN_PRODUCTS),
)


def inject(model: nn.Module, config: ConfigSource) -> Report:
    """Quantizes `model` in place, as the `narrowcast` block of the DeepSpeed `config` says.

    On an error in the config or the weights, the model is unchanged. Weights that are already quantized
    stay as they are. With `"training": "fp8"` no weight changes: the layers round them as they multiply.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    with unwrapped(model) as bare:
        return inject_from(bare, read_deepspeed_config(config), already_loaded)


def inject_from(model: nn.Module, config: Mapping[str, Any], supply: Supply) -> Report:
    block, target = checked_block(config), target_of(model, config)
    stage = setting(config, "zero_optimization.stage")
    if is_sharded(*model.parameters()):
        if not quantized_layers(model) and block.training != "fp8" and block.changes_weights:
            raise ConfigError(
                "ZeRO-3 has already sharded this model; load it with narrowcast.from_pretrained, "
                "or build it outside zero.Init and inject before the engine starts"
            )
        check_sharded(model, stage, target.dtype, offload_device(config))
    elif offload_device(config) == "nvme":
        check_libaio()
        check_launched()
        check_all_ranks_call("inject")

    kv_cache = describe_kv_cache(model, block)  # first, since it may refuse the model
    report = replace(quantize_model(model, block, target, supply), kv_cache=kv_cache)
    for layer in quantized_layers(model):
        layer.needs_adapters &= block.training is None
    if stage == 3:
        put_a_float_first(model, target.dtype or torch.float32)
        mark_moe_blocks_as_leaves(model)
        # The engine would shard with a swapper of its own.
        if offload_device(config) == "nvme" and not is_sharded(*model.parameters()):
            Sharder(model, config, target.dtype)(model)
    for module in model.modules():
        _adapt_transformers_model(module, report)
    return report


def planned_steps(model: nn.Module, config: Mapping[str, Any]) -> list[Step]:
    with unwrapped(model) as bare:
        return make_plan(bare, checked_block(config), target_of(bare, config)).steps


def weights_to_pack(model: nn.Module, config: Mapping[str, Any]) -> list[nn.Parameter]:
    """The parameters that `inject` would replace."""
    sites = [step.sites[0] for step in planned_steps(model, config) if not step.trained]
    return [site.module.get_parameter(site.attribute) for site in sites if storage_of(site) is None]


def checked_block(config: Mapping[str, Any]) -> Config:
    block = parse_block(config)
    _refuse_conflicts(config, block)
    if offload_device(config) == "nvme":
        check_nvme(config, trains=block.training is not None)
    return block


def describe_kv_cache(model: nn.Module, block: Config) -> tuple[str, ...]:
    if block.kv_cache is None:
        return ()
    from .generation import plan_kv_cache  # imports transformers, which is optional

    return tuple(plan_kv_cache(model, block.kv_cache).report_lines())


def target_of(model: nn.Module, config: Mapping[str, Any]) -> Target:
    enabled = {key: setting(config, f"{key}.enabled") for key in (*PRECISIONS, "torch_autocast")}
    experts = setting(config, "expert_parallel.expert_pattern") or "experts"
    return Target(
        _running_device(model),
        engine_dtype(config),
        may_autocast=bool(enabled["torch_autocast"]) or "auto" in enabled.values(),
        sharded=setting(config, "zero_optimization.stage") == 3,
        auto_ep_experts=experts if setting(config, "expert_parallel.enabled") else None,
    )


def quantized_layers(model: nn.Module) -> list[QuantizedLayer]:
    """Those that hold packed weights."""
    return [module for module in model.modules() if isinstance(module, QuantizedLayer) and module.storage]


def is_injected(model: nn.Module) -> bool:
    """Whether any of its layers is ours: packed, or trained in FP8."""
    return any(isinstance(module, QuantizedLayer | TrainedLayer) for module in model.modules())


def engine_dtype(config: Mapping[str, Any]) -> torch.dtype | None:
    """The dtype to which DeepSpeed will cast the model, if any."""
    return next(
        (dtype for key, dtype in PRECISIONS.items() if setting(config, f"{key}.enabled") is True), None
    )


def setting(config: Mapping[str, Any], path: str) -> Any:
    value: Any = config
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _refuse_conflicts(config: Mapping[str, Any], block: Config) -> None:
    for key, advice in OTHER_ENGINES_KEYS.items():
        if config.get(key):
            raise ConfigError(
                f"only deepspeed.init_inference reads {key!r}, so it would be ignored; {advice}"
            )
    known = [*CONFLICTS, ZENFLOW_CONFLICT if block.training == "fp8" else PACKED_CONFLICT]
    known += AUTO_EP_CONFLICTS if setting(config, "expert_parallel.enabled") else ()
    for path, conflicts, reason in known:
        if (value := setting(config, path)) is not None and conflicts(value):
            raise ConfigError(f"narrowcast cannot be combined with {path} = {value!r}: {reason}; remove one")


def _running_device(model: nn.Module) -> torch.device:
    """The GPU that the model is on, or else the device to which DeepSpeed will move it."""
    if on_gpu := next((p.device for p in model.parameters() if p.is_cuda), None):
        return on_gpu
    if not torch.cuda.is_available() or os.environ.get("DS_ACCELERATOR") == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))


def _adapt_transformers_model(module: nn.Module, report: Report) -> None:
    if not hasattr(type(module), "post_init") or not quantized_layers(module):
        return
    # With a static cache, transformers would capture a graph, in which the reference cannot read group sizes.
    loops = report.device.type == "cuda" and any(row.kernel == "reference" for row in report.layers)
    if loops and (generation := getattr(module, "generation_config", None)) is not None:
        generation.disable_compile = True
