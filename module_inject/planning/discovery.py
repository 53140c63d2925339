"""Finds the weights that can be quantized. It goes by a module's structure, not by a list of classes."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import nn

from ..layers import (
    STORED_UNQUANTIZED,
    BatchedExperts,
    QuantizedExperts,
    QuantizedLayer,
    QuantizedLinear,
    RoutedExperts,
    TrainedLinear,
    expert_weight_names,
)
from ..sharding import whole_shape
from .probes import probe_experts

ROUTER_CLASSES = ("Router", "Gate", "Gating")  # endings of their names
HEADS = ("lm_head", "score", "classifier")
# What reads images or sound for a language model.
TOWERS = (
    *("vision_tower", "visual", "vision_model", "vision_encoder", "image_tower", "embed_vision"),
    *("audio_tower", "audio_encoder", "speech_encoder", "embed_audio", "multi_modal_projector", "connector"),
)
REWRITTEN = "an adapter rewrites its weights"


@dataclass(frozen=True)
class Site:
    """One name of a weight. A tied weight has several."""

    name: str
    module: nn.Module
    kind: type[QuantizedLayer]
    transposed: bool = False
    skip_reason: str | None = None  # why only a rule that names it directly quantizes it
    unsupported_reason: str | None = None  # why nothing does
    needs_rule: str | None = None  # why the block's own scheme does not; any rule that covers it does

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]


def find_sites(model: nn.Module) -> Iterator[Site]:
    """Every Linear weight and expert weight, quantized already or not."""
    for site in _find_sites(model):
        if tower_of(model, site.name):
            yield replace(site, needs_rule="vision or audio tower")
        elif site.attribute in vars(site.module).get(STORED_UNQUANTIZED, ()):
            yield replace(site, needs_rule="unquantized in the checkpoint")
        else:
            yield site


def tower_of(model: nn.Module, name: str) -> str | None:
    """The name of the tower or projector that holds a weight, in a model that also has a language model."""
    if not hasattr(getattr(model, "config", None), "text_config"):
        return None
    return next((part for part in name.split(".") if part in TOWERS), None)


def _find_sites(model: nn.Module) -> Iterator[Site]:
    modules = dict(model.named_modules(remove_duplicate=False))
    head = getattr(model, "get_output_embeddings", lambda: None)()
    adapters = {
        inner
        for module in modules.values()
        for child in getattr(module, "adapter_layer_names", ())
        if child in module._modules
        for inner in module._modules[child].modules()
    }
    beside_experts = {
        name.rpartition(".")[0] for name in modules if name.endswith(("experts", "deepspeed_moe"))
    }
    for name, module in modules.items():
        prefix = f"{name}." if name else ""
        parent_name, _, leaf = name.rpartition(".")
        parent = modules[parent_name]
        if isinstance(module, nn.Linear):
            is_head = module is head or leaf in HEADS
            is_router = _is_router(name, module, parent, parent_name in beside_experts)
            skip_reason = "output head" if is_head else "router" if is_router else None
            unsupported_reason = (
                "adapter" if module in adapters else _linear_unsupported_reason(module, parent)
            )
            yield Site(
                f"{prefix}weight",
                module,
                QuantizedLinear,
                skip_reason=skip_reason,
                unsupported_reason=unsupported_reason,
            )
        elif isinstance(module, QuantizedExperts):
            for weight in expert_weight_names(module):
                yield Site(prefix + weight, module, type(module), module.is_transposed)
        elif (transposed := _expert_orientation(module)) is not None:
            arguments = len(inspect.signature(module.forward).parameters)
            kind = BatchedExperts if arguments == 1 else RoutedExperts
            unsupported_reason = _wrapped(module) or _experts_unsupported_reason(
                module, parent, kind, transposed
            )
            for weight in expert_weight_names(module):
                yield Site(prefix + weight, module, kind, transposed, unsupported_reason=unsupported_reason)


def _is_router(name: str, linear: nn.Linear, parent: nn.Module, beside_experts: bool) -> bool:
    parts = name.split(".")
    classes = (type(linear).__name__, type(parent).__name__)
    if "router" in parts or any(class_name.endswith(ROUTER_CLASSES) for class_name in classes):
        return True
    # Elsewhere, a layer called "gate" is part of a gated MLP.
    return beside_experts and (parts[-1] in ("gate", "coefficient") or linear.out_features == 1)


def _wrapped(module: nn.Module) -> str | None:
    return "its forward is replaced, as device_map does" if "forward" in vars(module) else None


def _linear_unsupported_reason(linear: nn.Linear, parent: nn.Module) -> str | None:
    if isinstance(linear, QuantizedLinear):
        return None
    if isinstance(parent, nn.MultiheadAttention):
        return "MultiheadAttention reads the weight itself"
    if type(linear) not in (nn.Linear, TrainedLinear):
        return f"{type(linear).__name__} is not a plain Linear"
    return _wrapped(linear) or (None if "weight" in linear._parameters else "its weight is computed")


def _expert_orientation(module: nn.Module) -> bool | None:
    """Whether the weights are [experts, in, out], or None if the module does not hold experts."""
    weights = (module._parameters.get(name) for name in expert_weight_names(module))
    up, down = (getattr(weight, "ds_shape", getattr(weight, "shape", [])) for weight in weights)
    if len(up) != 3 or len(down) != 3:
        return None
    looks_transposed = up[2] == 2 * down[1] and up[1] == down[2]
    return bool(getattr(module, "is_transposed", looks_transposed))


def _experts_unsupported_reason(
    module: nn.Module, parent: nn.Module, kind: type[QuantizedExperts], transposed: bool
) -> str | None:
    up, down = map(module.get_parameter, expert_weight_names(module))
    if hasattr(parent, "adapter_layer_names"):
        return REWRITTEN
    if whole_shape(up)[0] != whole_shape(down)[0]:
        return "its weights differ in their number of experts"
    if hasattr(module, "_apply_gate") and hasattr(module, "is_concatenated"):
        return None  # it has transformers' experts interface, which says what it computes
    return probe_experts(module, kind, transposed)
