"""Patches accelerate, and so the Trainer, for the block and for packed weights."""

from typing import Any

from accelerate import Accelerator
from accelerate.utils import DeepSpeedPlugin, DistributedType, DummyOptim
from torch import nn, optim

from ..module_inject.config import BLOCK
from ..module_inject.frozen import check_has_adapters, needs_adapters
from ..module_inject.parallel import parallel_group
from .patching import Stock, wrap


@wrap(DeepSpeedPlugin, "fill_match")
def _fill_match(stock: Stock, plugin: Any, ds_key_long: str, *args: Any, **kwargs: Any) -> None:
    """Skips the block, where "auto" is a setting of ours. accelerate refuses one that it cannot fill in."""
    if not ds_key_long.startswith(f"{BLOCK}."):
        stock(plugin, ds_key_long, *args, **kwargs)


@wrap(Accelerator, "prepare")
def _prepare(stock: Stock, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuses to train packed weights without adapters, and a split model under DDP."""
    known = (*args, *accelerator._models, *accelerator._optimizers)  # they may come in separate calls
    if any(isinstance(arg, nn.Module | optim.Optimizer) for arg in args):
        for model in known:
            if isinstance(model, nn.Module) and needs_adapters(model) and _is_trained(model, args, known):
                check_has_adapters(model)
    is_split = any(isinstance(arg, nn.Module) and parallel_group(arg) for arg in args)
    if is_split and accelerator.distributed_type != DistributedType.DEEPSPEED:
        raise ValueError(
            "this model is split over ranks, whose shards DDP or FSDP would take to be equal; "
            "give the Trainer or the Accelerator the DeepSpeed config too"
        )
    return stock(accelerator, *args, **kwargs)


def _is_trained(model: nn.Module, args: tuple[Any, ...], known: tuple[Any, ...]) -> bool:
    """Whether an optimizer holds `model`. A teacher or a reference model is prepared too."""
    if any(isinstance(arg, DummyOptim) for arg in args):  # a proxy for the optimizer in DeepSpeed's config
        return any(arg is model for arg in args)
    groups = (group for each in known if isinstance(each, optim.Optimizer) for group in each.param_groups)
    held = {id(parameter) for group in groups for parameter in group["params"]}
    return any(parameter.requires_grad and id(parameter) in held for parameter in model.parameters())
