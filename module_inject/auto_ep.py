"""Carries `"training": "fp8"` over to the experts that DeepSpeed's AutoEP puts in place of a model's own.

That happens inside `deepspeed.initialize`, which the Trainer calls itself. So a hook on the module around
each MoE block looks for the new experts before every pass.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from .config import ConfigError
from .layers import trained_weight
from .planning import Plan


class _Hook(NamedTuple):
    block: str  # its path from the module that has the hook

    def __call__(self, module: nn.Module, _: object) -> None:
        experts: Any = module.get_submodule(self.block)._modules.get("experts")
        if hasattr(experts, "grouped_mm_fn"):
            experts.grouped_mm_fn = partial(_grouped_matmul, training=experts.training)


def _grouped_matmul(x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor, training: bool) -> Any:
    return trained_weight(weight, False, training).matmul(x, ends.diff(prepend=ends.new_zeros(1)))


def trained_blocks(plan: Plan, experts: str) -> set[str]:
    """The names of the MoE blocks whose child `experts` the plan trains in FP8."""
    names = (site.name for step in plan.steps for site in step.sites)
    blocks = {name.partition(f".{experts}.")[0] for name in names if f".{experts}." in name}
    for name, why in plan.left_alone.items():
        if (block := name.partition(f".{experts}.")[0]) in blocks:
            raise ConfigError(
                f"AutoEP multiplies all of a layer's experts in one way, but {name} is left in 16 bits "
                f"({why}); train all of {block}.{experts} in FP8, or give it a null rule"
            )
    return blocks


def check_not_replaced(model: nn.Module) -> None:
    if any(hasattr(module, "grouped_mm_fn") for module in model.modules()):
        raise ConfigError("AutoEP has already replaced the experts; inject before the engine starts")


def watch_blocks(model: nn.Module, blocks: set[str]) -> None:
    """Watches the named MoE blocks, and no others, for the experts that AutoEP puts in."""
    for module in model.modules():
        for key in [key for key, hook in module._forward_pre_hooks.items() if isinstance(hook, _Hook)]:
            del module._forward_pre_hooks[key]
    for block in sorted(blocks):
        path = block.rpartition(".")[0]
        while path and type(model.get_submodule(path)).forward is nn.Module.forward:  # never called
            path = path.rpartition(".")[0]
        hook: Any = _Hook(block.removeprefix(path).lstrip("."))
        model.get_submodule(path).register_forward_pre_hook(hook)
