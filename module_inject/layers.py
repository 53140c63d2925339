"""The quantized layers.

A layer is converted by changing its class, so its hooks, its other parameters and every reference to it live
on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import ops
from ..ops.gemm import Activation, DenseWeight, GatedActivation, LoraWeight, LowRank, PackedWeight, Weight
from ..ops.moe import Experts, run_experts
from .gates import recognise_gate
from .sharding import whole_shape
from .stand_in import WeightStandIn, refuse_write
from .storage import CODES, SCALES, StoringModule

Adapters = dict[str, LowRank] | None  # by the name of the weight that each adds to


class Original(NamedTuple):
    """What converting a module hides, and the format of PEFT's adapters depends on."""

    parameter_names: tuple[str, ...]
    says_transposed: bool  # Llama 4's experts are, but do not say so


class QuantizedLayer(StoringModule):
    original: Original
    is_transposed: bool  # whether the original weights were [experts, in, out]
    read_dtype: torch.dtype  # what the original weights would be by now
    needs_adapters = True  # to be trained, unless a config has said "training": "frozen"

    def quantized(self, name: str, held: Any = None) -> ops.QuantizedTensor:
        """Over the tensors in `held`, or else the layer's own, wherever they are."""
        scheme, shape, _, scales_dtype, _ = self.storage[name]
        assert scheme.weights is not None and scheme.group_size is not None
        held = held or self.host_tensors() or self._parameters  # faster than attribute lookups
        codes, scales = held[name + CODES], held[name + SCALES].view(scales_dtype)
        return ops.QuantizedTensor(codes, scales, scheme.weights, shape, scheme.group_size)

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("storage", ()) or name in self._parameters:  # or shown to PEFT
            return super().__getattr__(name)

        device = getattr(self, name + CODES).device if self.on_host is None else self.on_host.device

        # Some models look at a layer's weight, and some multiply by it and never call the layer.
        def read() -> torch.Tensor:
            weight = ops.dequantize(self.quantized(name).to(device), self.read_dtype)
            return weight.mT if self.is_transposed else weight

        *experts, outputs, inputs = self.storage[name].shape
        shape = torch.Size((*experts, inputs, outputs) if self.is_transposed else (*experts, outputs, inputs))
        return WeightStandIn.of(read, shape, self.read_dtype, device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("storage", ()) and name not in self._parameters:
            refuse_write()
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self.read_dtype = fn(torch.empty(0, dtype=self.read_dtype)).dtype
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={held.scheme} {list(held.shape)}" for name, held in self.storage.items())


class QuantizedLinear(QuantizedLayer, nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        q, scheme = self.quantized("weight"), self.storage["weight"].scheme
        x = _autocast(input)
        return ops.linear(x, q, self.bias, activations=scheme.activations, kernel=scheme.kernel)


class MixedIn(nn.Module):
    """Put in front of a model's own class by `mix_in`."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # Pickle cannot find a class that was made at run time, but it can find the two that it was made of.
        return _new_mixed, type(self).__bases__, self.__getstate__()


class QuantizedExperts(QuantizedLayer, MixedIn):
    """The model's own experts class supplies the gate. A weight may stay unquantized."""

    act_fn: Activation
    _apply_gate: Activation
    fused_gate: GatedActivation | None  # the same gate, if the kernels have it
    weight_names: tuple[str, str]
    gate_features: int  # the width of the gate's input
    gate_attributes: frozenset[str] = frozenset()  # the names of what the gate may depend on

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self.gate_attributes:
            self.fused_gate = recognise_gate(self, self._gate, self.gate_features)

    def as_experts(self, expert_ids: torch.Tensor | None = None, adapters: Adapters = None) -> Experts:
        """Offloaded weights stay on the host, unless the ids say which experts to fetch."""
        held = None if self.on_host is None or expert_ids is None else self.on_host.fetch(expert_ids)
        up, down = self.weight_names
        first, second = self._weight(up, held), self._weight(down, held)
        if adapters:
            first = LoraWeight(first, adapters[up]) if up in adapters else first
            second = LoraWeight(second, adapters[down]) if down in adapters else second
        biases = self._parameters.get(f"{up}_bias"), self._parameters.get(f"{down}_bias")
        return Experts(first, second, self.fused_gate or self._gate, *biases)

    def _weight(self, name: str, held: dict[str, torch.Tensor] | None) -> Weight:
        if name in self.storage:
            scheme = self.storage[name].scheme
            return PackedWeight(self.quantized(name, held), scheme.activations, scheme.kernel)
        values = getattr(self, name)
        return DenseWeight(values.mT if self.is_transposed else values)

    def _gate(self, projected: torch.Tensor) -> torch.Tensor:
        if self.weight_names[0] == "up_proj":
            return self.act_fn(projected)
        if hasattr(self, "_apply_gate"):
            return self._apply_gate(projected)
        gate, up = projected.chunk(2, dim=-1)
        return self.act_fn(gate) * up

    def _route(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        adapters: Adapters,
        scale_inputs: bool,
    ) -> torch.Tensor:
        if x.ndim != 2 or ids.ndim != 2:
            x_rows, ids, weights = (t.reshape(-1, t.shape[-1]) for t in (x, ids, weights))
            return self._route(x_rows, ids, weights, adapters, scale_inputs).view(x.shape)
        y = run_experts(_autocast(x), self.as_experts(ids, adapters), ids, weights, scale_inputs)
        return y if y.dtype == x.dtype else y.to(x.dtype)


class RoutedExperts(QuantizedExperts):
    """Called with the tokens and the router's choices."""

    def forward(
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
        adapters: Adapters = None,
    ) -> torch.Tensor:
        return self._route(hidden_states, top_k_index, top_k_weights, adapters, scale_inputs=False)


class BatchedExperts(QuantizedExperts):
    """Called with an equal number of rows for each expert, in order, as in Llama 4; or by a SparseBlock."""

    is_routed = False

    def forward(
        self,
        hidden_states: torch.Tensor,
        ids: torch.Tensor | None = None,
        weights: torch.Tensor | None = None,
        adapters: Adapters = None,
    ) -> torch.Tensor:
        if ids is not None and weights is not None:
            return self._route(hidden_states, ids, weights, adapters, scale_inputs=True)
        x = _autocast(hidden_states).reshape(-1, hidden_states.shape[-1])
        every = None if self.on_host is None else torch.arange(self.on_host.experts, device=x.device)
        experts = self.as_experts(every, adapters)
        count = experts.up.shape[0]
        return experts.forward(x, torch.full((count,), x.shape[0] // count, device=x.device))


def expert_weight_names(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def convert(module: nn.Module, kind: type[QuantizedLayer], transposed: bool) -> QuantizedLayer:
    """Makes `module` a layer of `kind` in place. It holds nothing quantized yet."""
    if not isinstance(module, QuantizedLayer):
        original = Original(tuple(module._parameters), bool(getattr(module, "is_transposed", False)))
        module.__class__ = _mixed_class(kind, type(module)) if issubclass(kind, MixedIn) else kind
        module.__dict__.update(storage={}, is_transposed=transposed, original=original)
        if isinstance(module, QuantizedExperts):
            module.weight_names = expert_weight_names(module)
            features = whole_shape(module.get_parameter(module.weight_names[0]))[2 if transposed else 1]
            module.gate_features, module.fused_gate = features, recognise_gate(module, module._gate, features)
            numbers = (name for name, value in vars(module).items() if type(value) in (int, float))
            module.gate_attributes = frozenset(("act_fn", "_apply_gate", *numbers))
    assert isinstance(module, QuantizedLayer)
    return module


def mix_in(module: nn.Module, kind: type[MixedIn]) -> None:
    module.__class__ = _mixed_class(kind, type(module))


def _autocast(x: torch.Tensor) -> torch.Tensor:
    device = "cuda" if x.is_cuda else "cpu"
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


_mixed_classes: dict[tuple[type[nn.Module], ...], type[nn.Module]] = {}


def _mixed_class(*bases: type[nn.Module]) -> type[nn.Module]:
    if bases not in _mixed_classes:
        _mixed_classes[bases] = type(f"Quantized{bases[-1].__name__}", bases, {"__module__": __name__})
    return _mixed_classes[bases]


def _new_mixed(*bases: type[nn.Module]) -> nn.Module:
    return object.__new__(_mixed_class(*bases))
