"""The quantized layers.

A layer is converted by changing its class, so its hooks, its other parameters and every reference to it live
on. A weight `w` becomes two frozen parameters, `w_codes` (uint8) and `w_scales` (the bits of fp32, as int32):
ZeRO shards only parameters, and no cast touches integers.
"""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import ops
from ..ops.formats import Format, get_format
from ..ops.moe import Gate, Projection, run_experts
from ..ops.packing import is_in_blocks, repack_stream
from .config import Scheme
from .stand_in import WeightStandIn

CODES, SCALES, LAYOUT = "_codes", "_scales", "_layout"
LAYOUT_VERSION = 2  # of the bit order in a state dict. In layout 1, every row was a plain bit stream


class Storage(NamedTuple):
    """What a layer remembers of a weight that it holds quantized."""

    scheme: Scheme
    shape: torch.Size  # as stored: [out, in] or [experts, out, in]
    dtype: torch.dtype  # of the original
    relative_error: float

    @property
    def layout(self) -> str:
        return f"{self.scheme}, layout {LAYOUT_VERSION}"

    @property
    def tag(self) -> torch.Tensor:
        return torch.tensor(list(self.layout.encode()), dtype=torch.uint8)

    @property
    def format(self) -> Format:
        assert self.scheme.weights is not None
        return get_format(self.scheme.weights)

    @property
    def differs_from_layout_1(self) -> bool:
        return is_in_blocks(self.format, self.shape[-1])

    def from_layout_1(self, codes: torch.Tensor) -> torch.Tensor:
        return repack_stream(codes, self.format, self.shape[-1])


class QuantizedLayer(nn.Module):
    storage: dict[str, Storage]
    is_transposed: bool  # whether the original weights were [experts, in, out]
    read_dtype: torch.dtype  # what the original weights would be by now
    layout_1_digests: dict[str, bytes]  # of codes that were repacked on loading, until their next use

    def quantized(self, name: str) -> ops.QuantizedTensor:
        if self.layout_1_digests:
            self._finish_migration()
        scheme, shape, _, _ = self.storage[name]
        assert scheme.weights is not None and scheme.group_size is not None
        codes, scales = getattr(self, name + CODES), getattr(self, name + SCALES).view(torch.float32)
        return ops.QuantizedTensor(codes, scales, scheme.weights, shape, scheme.group_size)

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("storage", ()):
            return super().__getattr__(name)

        # Some models look at a layer's weight, and some multiply by it and never call the layer.
        def read() -> torch.Tensor:
            weight = ops.dequantize(self.quantized(name), self.read_dtype)
            return weight.mT if self.is_transposed else weight

        *experts, outputs, inputs = self.storage[name].shape
        shape = torch.Size((*experts, inputs, outputs) if self.is_transposed else (*experts, outputs, inputs))
        return WeightStandIn.of(read, shape, self.read_dtype, getattr(self, name + CODES).device)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self.read_dtype = fn(torch.empty(0, dtype=self.read_dtype)).dtype
        return super()._apply(fn, recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "layout_1_digests" not in state and any(
            h.differs_from_layout_1 for h in state["storage"].values()
        ):
            raise ValueError(
                f"this model was pickled with its codes in layout 1, but layers hold {LAYOUT_VERSION}; "
                "load a state dict of it, or inject the original model again"
            )
        super().__setstate__({"layout_1_digests": {}} | state)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, torch.Tensor]]:
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        # save_16bit_model and zero_to_fp32 list each module's own buffers, and would otherwise lose the tags.
        if not recurse:
            for name, held in self.storage.items():
                yield f"{prefix}.{name}{LAYOUT}".removeprefix("."), held.tag

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._finish_migration()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, held in self.storage.items():
            destination[prefix + name + LAYOUT] = held.tag

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._finish_migration()
        state_dict, digests = dict(state_dict), {}
        for name, held in self.storage.items():
            key = prefix + name
            tag, codes = state_dict.pop(key + LAYOUT, None), state_dict.get(key + CODES)
            version = None if tag is None else _saved_version(key, tag, held)
            if version == LAYOUT_VERSION or codes is None or not held.differs_from_layout_1:
                continue
            _check_migration(key, version, codes, getattr(self, name + CODES))
            state_dict[key + CODES], digests[name] = held.from_layout_1(codes), _digest(codes)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.layout_1_digests = digests

    def _finish_migration(self) -> None:
        # After load_state_dict, DeepSpeed writes a ZeRO-2 checkpoint's frozen parameters a second time, as
        # they were saved and past every hook.
        while self.layout_1_digests:
            name, digest = self.layout_1_digests.popitem()
            codes = getattr(self, name + CODES).data
            if _digest(codes) == digest:
                codes.copy_(self.storage[name].from_layout_1(codes))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={held.scheme} {list(held.shape)}" for name, held in self.storage.items())


class QuantizedLinear(QuantizedLayer, nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        q, scheme = self.quantized("weight"), self.storage["weight"].scheme
        x = _autocast(input)
        return ops.linear(x, q, self.bias, activations=scheme.activations, kernel=scheme.kernel)


class QuantizedExperts(QuantizedLayer):
    """Mixed into the model's own experts class, which supplies the gate. A weight may stay unquantized."""

    act_fn: Gate
    _apply_gate: Gate

    def projections(self) -> list[Projection]:
        return [self._projection(name) for name in expert_weight_names(self)]

    def _projection(self, name: str) -> Projection:
        bias = getattr(self, f"{name}_bias", None)
        if name in self.storage:
            scheme = self.storage[name].scheme
            return Projection(self.quantized(name), bias, scheme.activations, scheme.kernel)
        weight = getattr(self, name)
        return Projection(weight.mT if self.is_transposed else weight, bias)

    def _gate(self, projected: torch.Tensor) -> torch.Tensor:
        if expert_weight_names(self)[0] == "up_proj":
            return self.act_fn(projected)
        if hasattr(self, "_apply_gate"):
            return self._apply_gate(projected)
        gate, up = projected.chunk(2, dim=-1)
        return self.act_fn(gate) * up

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # Pickle cannot find a class that was made at run time, but it can find the two that it was made of.
        return _new_experts, type(self).__bases__, self.__getstate__()


class RoutedExperts(QuantizedExperts):
    """Called with the tokens and the router's choices."""

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        up, down = self.projections()
        x, ids, weights = (t.reshape(-1, t.shape[-1]) for t in (hidden_states, top_k_index, top_k_weights))
        y = run_experts(_autocast(x), up, down, self._gate, ids, weights)
        return y.to(hidden_states.dtype).view(hidden_states.shape)


class BatchedExperts(QuantizedExperts):
    """Called with an equal number of rows for each expert, in order, as in Llama 4."""

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        up, down = self.projections()
        x, experts = _autocast(hidden_states).reshape(-1, hidden_states.shape[-1]), up.weight.shape[0]
        group_sizes = torch.full((experts,), len(x) // experts, device=x.device)
        return down(self._gate(up(x, group_sizes)), group_sizes)


def expert_weight_names(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def convert(module: nn.Module, kind: type[QuantizedLayer], transposed: bool) -> QuantizedLayer:
    """Makes `module` a layer of `kind` in place. It holds nothing quantized yet."""
    if not isinstance(module, QuantizedLayer):
        module.__class__ = _experts_class(kind, type(module)) if issubclass(kind, QuantizedExperts) else kind
        module.__dict__.update(storage={}, is_transposed=transposed, layout_1_digests={})
    assert isinstance(module, QuantizedLayer)
    return module


def _saved_version(key: str, tag: torch.Tensor, held: Storage) -> int:
    saved = bytes(tag.byte().tolist()).decode(errors="replace")  # zero_to_fp32 makes it float
    scheme, _, version = saved.rpartition(", layout ")
    # Codes of two formats can have the same shape, so nothing else would notice.
    if scheme != str(held.scheme):
        raise ValueError(
            f"{key} was saved as {saved}, but the model holds {held.layout}; "
            "inject with the config that the checkpoint was made with"
        )
    if not (version.isdecimal() and 1 <= int(version) <= LAYOUT_VERSION):
        raise ValueError(
            f"{key} was saved in layout {version}, but this narrowcast reads layouts 1 to {LAYOUT_VERSION}; "
            "upgrade narrowcast"
        )
    return int(version)


def _check_migration(key: str, version: int | None, saved: torch.Tensor, own: torch.Tensor) -> None:
    if version is None:
        raise ValueError(
            f"the state dict has {key}{CODES} but no {key}{LAYOUT}, so the order of its bits is unknown; "
            "load the two together, or inject the original model again and load only the other parameters"
        )
    # ZeRO-3 saves placeholders in the state dict, and restores its flat shards past every hook.
    if hasattr(own, "ds_id") or saved.numel() == 0 < own.numel():
        raise ValueError(
            f"{key} was saved in layout 1, which cannot be repacked in ZeRO-3's shards; load a whole state "
            "dict before the engine starts, or inject the original model again and load only the other "
            "parameters"
        )
    if saved.shape != own.shape:
        raise ValueError(f"{key}{CODES} was saved with shape {list(saved.shape)}, not {list(own.shape)}")


def _digest(codes: torch.Tensor) -> bytes:
    return hashlib.sha256(codes.detach().byte().cpu().contiguous().numpy().data).digest()


def _autocast(x: torch.Tensor) -> torch.Tensor:
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


_experts_classes: dict[tuple[type[nn.Module], ...], type[nn.Module]] = {}


def _experts_class(*bases: type[nn.Module]) -> type[nn.Module]:
    if bases not in _experts_classes:
        _experts_classes[bases] = type(f"Quantized{bases[-1].__name__}", bases, {"__module__": __name__})
    return _experts_classes[bases]


def _new_experts(*bases: type[nn.Module]) -> nn.Module:
    return object.__new__(_experts_class(*bases))
