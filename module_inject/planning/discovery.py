"""Finds the weights that can be quantized. It goes by a module's structure, not by a list of classes."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ...ops import QuantizedTensor, dequantize
from ..layers import (
    STORED_UNQUANTIZED,
    BatchedExperts,
    FlatExperts,
    GroupedLinear,
    IdentityExperts,
    LinearLike,
    QuantizedExperts,
    QuantizedLayer,
    QuantizedLinear,
    RoutedExperts,
    Storage,
    TrainedLinear,
    expert_weight_names,
)
from ..parallel import ParallelLinear
from ..sharding import whole_shape
from .probes import are_gated_mlps, calls_flat_experts, has_identity_experts, is_grouped_linear, is_linear

ROUTER_CLASSES = ("Router", "Gate", "Gating")  # endings of their names
HEADS = ("lm_head", "score", "classifier")
# What reads images or sound for a language model.
TOWERS = (
    *("vision_tower", "visual", "vision_model", "vision_encoder", "image_tower", "embed_vision"),
    *("audio_tower", "audio_encoder", "speech_encoder", "embed_audio", "multi_modal_projector", "connector"),
    *("projector", "layerwise_projectors", "spatial_projectors", "resampler_model", "embed_tokens_extend"),
)
PLAIN_LINEARS = (nn.Linear, TrainedLinear, QuantizedLinear, ParallelLinear)
MAX_FLAT_EXPERTS = 1024
REWRITTEN = "an adapter rewrites its weights"
TOWER = "vision or audio tower"


@dataclass(frozen=True)
class Site:
    """One name of a weight. A tied weight has several."""

    name: str
    module: nn.Module
    kind: type[QuantizedLayer]
    transposed: bool = False
    unsupported_reason: str | None = None  # why nothing quantizes it
    skip_reason: str | None = None  # why only a rule that names it directly does
    needs_rule: str | None = None  # why the block's own scheme does not; any rule that covers it does
    flat_experts: int = 0  # how many experts lie along the rows of a 2-D weight

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def parameter(self) -> nn.Parameter:
        """The weight, until it is packed."""
        return self.module.get_parameter(self.attribute)

    @property
    def storage(self) -> Storage | None:
        """How the weight is held, once it is packed."""
        return self.module.storage.get(self.attribute) if isinstance(self.module, QuantizedLayer) else None

    @property
    def shape(self) -> torch.Size:
        """As stored, whether or not it is packed or sharded."""
        return (
            self.storage or self.stored_view(torch.empty(whole_shape(self.parameter), device="meta"))
        ).shape

    def stored_view(self, like_weight: torch.Tensor | None = None) -> torch.Tensor:
        """The unquantized weight, or another tensor of its shape, with its input axis last."""
        weight = self.parameter.detach() if like_weight is None else like_weight
        if self.flat_experts:
            weight = weight.unflatten(0, (self.flat_experts, -1))
        return weight.mT if self.transposed else weight

    def dequantized(self, q: QuantizedTensor) -> torch.Tensor:
        """The values of `q` on its device, in the shape and the dtype of the unquantized weight."""
        values = torch.empty_like(self.parameter, device=q.device)
        self.stored_view(values).copy_(dequantize(q, values.dtype))
        return values


def find_sites(model: nn.Module) -> Iterator[Site]:
    """Every Linear weight and expert weight, quantized already or not."""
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
        parent_name, _, leaf = name.rpartition(".")
        parent, site = modules[parent_name], partial(_site, model, name, module)
        if linear := _as_linear(module):
            is_head = module is head or leaf in HEADS
            is_router = _is_router(name, module, parent, parent_name in beside_experts, linear[1])
            skip_reason = "output head" if is_head else "router" if is_router else None
            reason = (
                "adapter" if module in adapters else _linear_unsupported_reason(module, parent, linear[0])
            )
            yield site("weight", *linear, reason, skip_reason)
        elif (transposed := _grouped_orientation(module)) is not None:
            reason = REWRITTEN if hasattr(parent, "adapter_layer_names") else _wrapped(module)
            yield site("weight", GroupedLinear, transposed, reason)
        elif count := _flat_expert_count(module, parent):
            names = module.weight_names if isinstance(module, FlatExperts) else tuple(module._parameters)
            reason = _wrapped(module) or _wrapped(parent)
            for weight in names:
                yield site(weight, FlatExperts, weight == names[-1], reason, flat_experts=count)
        elif isinstance(module, QuantizedExperts):
            for weight in expert_weight_names(module):
                yield site(weight, type(module), module.is_transposed)
        elif (transposed := _expert_orientation(module)) is not None:
            kind = _experts_kind(module)
            reason = _wrapped(module) or _experts_unsupported_reason(module, parent, kind, transposed)
            for weight in expert_weight_names(module):
                yield site(weight, kind, transposed, reason)


def _site(model: nn.Module, path: str, module: nn.Module, attribute: str, *args: Any, **kwargs: Any) -> Site:
    site = Site(f"{path}.{attribute}".removeprefix("."), module, *args, **kwargs)
    if tower_of(model, site.name):
        return replace(site, needs_rule=TOWER)
    was_left_out = attribute in vars(module).get(STORED_UNQUANTIZED, ())
    return replace(site, needs_rule="unquantized in the checkpoint") if was_left_out else site


def tower_of(model: nn.Module, name: str) -> str | None:
    """The name of the tower or projector that holds a weight, in a model that also has a language model."""
    config = getattr(model, "config", None)
    has_text_config = hasattr(config, "text_config")
    # Elsewhere, an "encoder" reads text.
    towers = (*TOWERS, "encoder") if has_text_config and hasattr(config, "encoder_config") else TOWERS
    tower = next((part for part in name.split(".") if part in towers), None)
    return tower if has_text_config or hasattr(model, "generate") else None


def _weight_axes(module: nn.Module) -> int:
    weight = module._parameters.get("weight")
    return 0 if weight is None or nn.parameter.is_lazy(weight) else len(whole_shape(weight))


def _as_linear(module: nn.Module) -> tuple[type[QuantizedLayer], bool] | None:
    """The kind of layer that a Linear, or the like of one, becomes, and whether its weight is [in, out]."""
    if isinstance(module, LinearLike):
        return LinearLike, module.is_transposed
    is_known = type(module) in PLAIN_LINEARS or isinstance(module, nn.Embedding)
    if not is_known and _weight_axes(module) == 2:
        for transposed in (False, True):
            if is_linear(module, transposed):
                return LinearLike, transposed
    return (QuantizedLinear, False) if isinstance(module, nn.Linear) else None


def _grouped_orientation(module: nn.Module) -> bool | None:
    """Whether its weight is [experts, in, out], or None if it is not a grouped Linear."""
    if isinstance(module, GroupedLinear):
        return module.is_transposed
    if _weight_axes(module) != 3:
        return None
    ways = ((False, list), (False, torch.tensor), (True, list), (True, torch.tensor))
    return next(
        (transposed for transposed, kind in ways if is_grouped_linear(module, transposed, kind)), None
    )


def _flat_expert_count(module: nn.Module, parent: nn.Module) -> int:
    """How many experts it holds in three matrices that its parent slices, as DBRX does, or else 0."""
    if isinstance(module, FlatExperts):
        return module.expert_count
    if len(module._parameters) != 3 or parent._parameters or list(parent.children()) != [module]:
        return 0
    shapes = [whole_shape(weight) for weight in module.parameters()]
    if len(shapes) != 3 or len(set(shapes)) != 1 or len(shapes[0]) != 2:
        return 0
    numbers = sorted({n for n in vars(parent).values() if type(n) is int and 0 < n <= MAX_FLAT_EXPERTS})
    return next((n for n in numbers if shapes[0][0] % n == 0 and calls_flat_experts(parent, n)), 0)


def _experts_kind(module: nn.Module) -> type[QuantizedExperts]:
    if len(inspect.signature(module.forward).parameters) == 1:
        return BatchedExperts
    up, down = (whole_shape(module.get_parameter(name))[0] for name in expert_weight_names(module))
    return IdentityExperts if up > down and has_identity_experts(module) else RoutedExperts


def _is_router(
    name: str, linear: nn.Module, parent: nn.Module, beside_experts: bool, transposed: bool
) -> bool:
    parts = name.split(".")
    classes = (type(linear).__name__, type(parent).__name__)
    if "router" in parts or any(class_name.endswith(ROUTER_CLASSES) for class_name in classes):
        return True
    # Elsewhere, a layer called "gate" is part of a gated MLP.
    return beside_experts and (parts[-1] in ("gate", "coefficient") or _outputs(linear, transposed) == 1)


def _outputs(linear: nn.Module, transposed: bool) -> int:
    if isinstance(linear, nn.Linear):
        return linear.out_features
    if isinstance(linear, LinearLike):
        return linear.storage["weight"].shape[0]
    return whole_shape(linear.get_parameter("weight"))[1 if transposed else 0]


def _wrapped(module: nn.Module) -> str | None:
    return "its forward is replaced, as device_map does" if "forward" in vars(module) else None


def _linear_unsupported_reason(
    linear: nn.Module, parent: nn.Module, kind: type[QuantizedLayer]
) -> str | None:
    if isinstance(linear, QuantizedLayer):
        return None
    if isinstance(parent, nn.MultiheadAttention):
        return "MultiheadAttention reads the weight itself"
    if kind is not LinearLike and type(linear) not in PLAIN_LINEARS:
        return f"{type(linear).__name__} is not a plain Linear"
    return _wrapped(linear) or (None if "weight" in linear._parameters else "its weight is computed")


def _expert_orientation(module: nn.Module) -> bool | None:
    """Whether the weights are [experts, in, out], or None if the module does not hold experts."""
    weights = (module._parameters.get(name) for name in expert_weight_names(module))
    up, down = (() if weight is None else whole_shape(weight) for weight in weights)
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
    if kind is IdentityExperts:
        return None  # it has been probed
    if whole_shape(up)[0] != whole_shape(down)[0]:
        return "its weights differ in their number of experts"
    if hasattr(module, "_apply_gate") and hasattr(module, "is_concatenated"):
        return None  # it has transformers' experts interface, which says what it computes
    is_known = any(are_gated_mlps(module, kind, transposed, shrink) for shrink in (True, False))
    return None if is_known else "its forward is not a gated MLP"
