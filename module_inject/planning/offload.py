"""`offload_experts`: which layers it takes, and how large their caches are."""

import warnings
from itertools import pairwise

import torch
from torch import nn

from ...ops.moe import MAX_EXPERTS
from ..config import ConfigError, Offload
from ..layers import QuantizedExperts, UnfusedExperts
from .plan import Step

# Left for activations and the KV cache: this much, or this share of the GPU if that is more.
RESERVE_BYTES, RESERVE_SHARE = 3 * 10**9, 0.1


def check_offload(steps: list[Step]) -> None:
    sites = [step.site for step in steps if issubclass(step.site.kind, QuantizedExperts)]
    if not sites:
        raise ConfigError("offload_experts is set, but the config quantizes no 3-D expert weights; remove it")
    for site in sites:
        if issubclass(site.kind, UnfusedExperts):
            raise ConfigError(
                f"offload_experts cannot take {site.name}, since {site.kind.unfused_reason}; "
                "offload with ZeRO-3 instead"
            )
        if site.storage and site.module.on_host is None:
            raise ConfigError(f"{site.name} is already quantized without offload_experts; reload the model")
        if not site.storage and not 0 < site.shape[0] <= MAX_EXPERTS:
            raise ConfigError(
                f"offload_experts takes 1 to {MAX_EXPERTS} experts to a layer, unlike {site.name}"
            )


def make_caches(model: nn.Module, offload: Offload, device: torch.device) -> None:
    """Gives each layer its own expert cache.

    A shared one would lose a layer's experts just before its turn.
    """
    layers = [m.on_host for m in model.modules() if isinstance(m, QuantizedExperts) and m.on_host is not None]
    if all(layer.slots is not None for layer in layers):
        # A kept graph holds the caches' addresses.
        if any(layer.cache_setting != offload.gpu_cache_gb for layer in layers):
            warnings.warn(
                "the expert cache keeps its first gpu_cache_gb; reload the model to change it", stacklevel=5
            )
        return
    if offload.gpu_cache_gb != "auto":
        size = int(offload.gpu_cache_gb * 1e9)
    elif device.type == "cuda":
        to_come = sum(p.nbytes for p in model.parameters() if not p.is_cuda)
        largest = max(layer.experts * layer.expert_bytes for layer in layers)
        size = auto_cache_bytes(*gpu_memory(device), to_come, largest)
    else:
        size = 0
    slots = size // max(sum(layer.expert_bytes for layer in layers), 1)
    for layer in layers:
        layer.make_cache(min(slots, layer.experts))
        layer.cache_setting = offload.gpu_cache_gb
    for layer, following in pairwise(layers):
        layer.following = following


def auto_cache_bytes(free: int, total: int, other_weights: int, largest_layer: int) -> int:
    """The cache's size under `"auto"`. Two layers' experts are on the GPU at once in a prefill."""
    reserve = max(RESERVE_BYTES, int(RESERVE_SHARE * total))
    return max(free - other_weights - 2 * largest_layer - reserve, 0)


def gpu_memory(device: torch.device) -> tuple[int, int]:
    """What this process can still allocate, and could in all."""
    free, total = torch.cuda.mem_get_info(device)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
    stats = torch.cuda.memory_stats_as_nested_dict(device)  # which memory_reserved is slow to flatten
    reserved, allocated = (stats[f"{kind}_bytes"]["all"]["current"] for kind in ("reserved", "allocated"))
    return min(free + reserved, cap) - allocated, cap
