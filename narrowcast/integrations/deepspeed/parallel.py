"""What DeepSpeed's engine must do differently for a model that narrowcast has split.

To the engine, every shard is an expert's parameter: it is broadcast and reduced only among the ranks that
hold the same one.
"""

import os
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from deepspeed.checkpoint.constants import FROZEN_PARAM_FRAGMENTS
from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer

from ...module_inject.parallel import mark_shards, parallel_group, shard_keys
from ..patching import Stock, wrap


def _is_split(engine: Any) -> bool:
    return parallel_group(engine.module) is not None


@wrap(DeepSpeedEngine, "_broadcast_model", when=_is_split)
def _broadcast(stock: Stock, engine: Any) -> None:
    mark_shards(engine.module)  # a copy of a parameter has lost its marks
    engine.has_moe_layers |= any(p.requires_grad and is_moe_param(p) for p in engine.module.parameters())
    stock(engine)


@wrap(DeepSpeedEngine, "_configure_optimizer", when=_is_split)
def _configure_optimizer(stock: Stock, engine: Any, optimizer: Any, parameters: Any) -> None:
    if isinstance(optimizer, torch.optim.Optimizer):
        groups = _experts_apart(optimizer.param_groups)
        if len(groups) > len(optimizer.param_groups) and "initial_lr" in groups[0]:
            raise ValueError(
                "the experts' parameters need groups of their own, but a scheduler counts on the old; "
                "give them one before making it, or give lr_scheduler as a function, or name it in the config"
            )
        optimizer.param_groups[:] = groups
    elif parameters:
        parameters = _experts_apart(
            parameters if isinstance(parameters[0], dict) else [{"params": parameters}]
        )
    stock(engine, optimizer, parameters)
    if engine.has_moe_layers and isinstance(engine.optimizer, FP16_UnfusedOptimizer):
        clip = partial(_clip_with_experts, engine.optimizer, parallel_group(engine.module))
        engine.optimizer.unscale_and_clip_grads = clip


def _clip_with_experts(optimizer: Any, group: Any, norm: float, **options: Any) -> Any:
    """Adds the experts' gradients to the norm. Stage 0's optimizer for 16 bits leaves them out."""
    parameters = [parameter for each in optimizer.fp16_groups for parameter in each]
    own = parameters[0].new_zeros(1, dtype=torch.float32)
    for parameter in parameters:
        if is_moe_param(parameter) and parameter.grad is not None:
            own += torch.linalg.vector_norm(parameter.grad, dtype=torch.float32).square()
    optimizer._global_grad_norm = (norm**2 + group.all_reduce(own).item()) ** 0.5
    return type(optimizer).unscale_and_clip_grads(optimizer, optimizer._global_grad_norm, **options)


def _experts_apart(param_groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The groups, with the experts' parameters in their own, as ZeRO needs. DeepSpeed's way needs names."""
    result: list[dict[str, Any]] = []
    for group in param_groups:
        shared = [parameter for parameter in group["params"] if not is_moe_param(parameter)]
        experts = [parameter for parameter in group["params"] if is_moe_param(parameter)]
        if shared or not experts:
            result.append(group | {"params": shared})
        if experts:
            result.append(dict(group, params=experts, moe=True, name=experts[0].group_name))
    return result


def _shards_path(engine: Any, directory: str, tag: str) -> str:
    group: Any = parallel_group(engine.module)
    return os.path.join(directory, str(tag), f"narrowcast_shards_{group.rank}_of_{group.size}.pt")


def _save_shards(
    stock: Stock, engine: Any, directory: str, tag: str, client_state: Any, exclude_frozen_parameters: bool
) -> None:
    """Adds a file for each rank of the first group. DeepSpeed's own has only the first rank's shards."""
    group: Any = parallel_group(engine.module)
    if (engine.local_rank if engine.use_node_local_storage() else engine.global_rank) < group.size:
        state = engine.module_state_dict(exclude_frozen_parameters=exclude_frozen_parameters)
        # Copies, since a trained parameter is a view of one of ZeRO's buffers, which would be saved whole.
        shards = {key: state[key].to("cpu", copy=True) for key in shard_keys(engine.module) & state.keys()}
        engine.checkpoint_engine.save(shards, _shards_path(engine, directory, tag))
    stock(engine, directory, tag, client_state, exclude_frozen_parameters)


for _name in ("_save_checkpoint", "_save_moe_checkpoint"):
    wrap(DeepSpeedEngine, _name, when=_is_split)(_save_shards)


@wrap(DeepSpeedEngine, "_load_checkpoint", when=_is_split)
def _load_shards(stock: Stock, engine: Any, directory: str, tag: str, *args: Any, **kwargs: Any) -> Any:
    load = partial(_load_with_own_shards, engine, _shards_path(engine, directory, tag))
    with patch.object(engine, "load_module_state_dict", load):
        return stock(engine, directory, tag, *args, **kwargs)


def _load_with_own_shards(engine: Any, path: str, checkpoint: dict[str, Any], **options: Any) -> None:
    if not os.path.exists(path):
        raise FileNotFoundError(
            f"there is no {path}; resume with the autoep_size or autotp_size that saved the checkpoint. "
            "What save_pretrained writes opens on any number of ranks"
        )
    shards = torch.load(path, map_location="cpu", weights_only=True)
    for tensors in (checkpoint["module"], checkpoint.get(FROZEN_PARAM_FRAGMENTS) or {}):
        tensors.update({key: shards[key] for key in shards.keys() & tensors.keys()})
    type(engine).load_module_state_dict(engine, checkpoint, **options)
