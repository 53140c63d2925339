"""Refuses the ZeRO stages at which DeepSpeed cannot train around packed experts of `deepspeed.moe`."""

from torch import nn

from .injection import planned_steps
from .module_inject.config import ConfigError
from .module_inject.settings import Settings


def check_packed_experts(model: nn.Module, settings: Settings) -> None:
    """For a model that is about to be trained, injected or not."""
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import is_moe_param

    stage, block = settings.stage, settings.block
    layers = [module for module in model.modules() if isinstance(module, MoE)]
    if not layers or not stage or block.training == "fp8":
        return
    steps = planned_steps(model, settings)
    sites = [site for step in steps for site in step.sites if "deepspeed_experts" in site.name]
    if not sites:
        return
    replaced = {id(site.module._parameters.get(site.attribute)) for site in sites}  # if not yet packed
    if not any(is_moe_param(p) and p.requires_grad and id(p) not in replaced for p in model.parameters()):
        problem, stages = "needs something to train in the experts, such as biases or adapters", "0"
    elif stage == 3:
        problem, stages = "does not take deepspeed.moe", "0 or 1"
    elif stage == 2 and any(layer.ep_size > 1 for layer in layers):
        problem, stages = "would load the first rank's frozen experts into every rank on resuming", "0 or 1"
    else:
        return
    raise ConfigError(f'ZeRO stage {stage} {problem}; use stage {stages}, or "training": "fp8" up to stage 2')
