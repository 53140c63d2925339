"""Checks a fused layer against the layer's own forward pass.

Both run in fp32 on a probe copy. Its Linear layers, experts and attention record what they are given and
return noise, and its other weights are noise too. So the code between them is compared closely, whatever the
real weights are, and a difference has a name. Tokens of very different sizes show any epsilon and any clamp.
"""

import copy
from itertools import repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ...integrations.patching import assigned
from ...integrations.transformers import generation as hf
from ...ops.attention import AttentionInputs
from ..decode_copy import shallow_copy
from .layer import FusedLayer
from .structure import CHOICES, Call, Parts, Variant, attention_calls
from .weights import base_of, shape_of

SIZES = (1e-3, 0.1, 1.0, 3.0, 30.0, 1000.0)  # of each token's values
FAR_POSITION = 2**20  # where any scaling by position has begun
TOLERANCE = 1e-4  # which tells GELU from its approximation by tanh
ROUTERS = ("gate", "router")

Records = dict[str, torch.Tensor]  # each [tokens, values]


class Probe:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._generator = torch.Generator(device).manual_seed(0)
        self._noise: dict[Any, torch.Tensor] = {}
        self._sizes = torch.tensor(SIZES, dtype=torch.float32, device=device)[:, None]
        self._records: Records = {}
        self._variant = Variant()  # the last layer's, which the next most likely shares

    def find_variant(self, layer: nn.Module, arguments: dict[str, Any]) -> Variant:
        """Raises NotImplementedError if no variant computes what `layer` does with such arguments."""
        layer, width = self._probe_copy(layer, ""), arguments["hidden_states"].shape[2]

        def run(variant: Variant | None) -> Records:
            given = {name: self._argument(name, value, width) for name, value in arguments.items()}
            self._records, cache = {}, given[hf.CACHE_KEY]
            with assigned(attention_calls, repeat(self._attend)), _WithoutTf32():
                if variant is None:
                    output = type(layer).forward(layer, **given)
                else:
                    call = Call(given.get("position_embeddings"), cache)
                    output = FusedLayer(layer, variant, torch.float32)(given["hidden_states"], call)
            for index, state in enumerate(
                hf.states_of(cache.state.layers[0]) if cache.state is not None else ()
            ):
                self.record(f"state {index}", state)
            self.record("the output", output)
            return self._records

        def differences(variant: Variant) -> list[str]:
            try:
                return _differences(run(variant), expected)
            except NotImplementedError:
                if variant is self._variant:
                    raise
                return [*expected] * 2

        expected, best = run(None), self._variant
        wrong = differences(best)
        for field, values in CHOICES.items():
            for variant in (best._replace(**{field: value}) for value in values):
                if wrong and variant != best and len(other := differences(variant)) < len(wrong):
                    best, wrong = variant, other
        if wrong:
            raise NotImplementedError(f"{type(layer).__name__} computes {wrong[0]} in a way of its own")
        self._variant = best
        return best

    def find_norm_variant(self, module: nn.Module, width: int) -> Variant | None:
        """The variant in which a norm of the fused layers computes what `module` does, if any."""
        module, x = self._probe_copy(module, "norm"), self.tokens("hidden_states", 1, len(SIZES), width)
        expected = {"the output": type(module).forward(module, x)[0]}
        for variant in map(Variant, CHOICES["norm_offset"]):
            norm = Parts(variant, torch.float32).norm(module)
            if norm and not _differences({"the output": norm.reference(x[0])}, expected):
                return variant
        return None

    def record(self, name: str, values: torch.Tensor) -> None:
        self._records[name] = values.reshape(len(SIZES), -1).clone()

    def noise(self, name: str, *shape: int) -> torch.Tensor:
        """The same for each layer that asks."""
        if (name, shape) not in self._noise:
            self._noise[name, shape] = self._sizes.new_empty(shape).normal_(generator=self._generator)
        return self._noise[name, shape]

    def tokens(self, name: str, *shape: int) -> torch.Tensor:
        return (self.noise(name, *shape).view(len(SIZES), -1) * self._sizes).view(shape)

    def _attend(self, inputs: AttentionInputs) -> torch.Tensor:
        query, key, value, sinks, _ = inputs.with_rope_applied()
        for name, given in (("its queries", query), ("its keys", key), ("its values", value)):
            self.record(name, given)
        if sinks is not None:
            self.record("its sinks", sinks.expand(len(SIZES), -1))
        return self.tokens("attention", *query.shape[:2], value.shape[2])

    def _argument(self, name: str, given: Any, width: int) -> Any:
        positions = torch.full((len(SIZES),), FAR_POSITION, device=self._device)
        if name == "hidden_states":
            return self.tokens(name, 1, len(SIZES), width)
        if name == "position_embeddings" and isinstance(given, tuple):
            if any(table.shape[:-1] != (1, given[0].shape[1]) or table.is_complex() for table in given):
                raise NotImplementedError("RoPE has tables of its own")
            return tuple(self.noise(f"table {i}", 1, len(SIZES), t.shape[2]) for i, t in enumerate(given))
        if name == "position_ids" and given is not None:
            return positions.expand(*given.shape[:-1], -1)
        if name == hf.CACHE_KEY:
            return self._cache(copy.copy(given), positions)
        if isinstance(given, bool | None) or (isinstance(given, torch.Tensor) and not given.numel()):
            return given  # such as the mask
        raise NotImplementedError(f"the layer takes {name}")

    def _cache(self, cache: Any, positions: torch.Tensor) -> Any:
        cache.offsets = positions
        if cache.state is not None:
            own = copy.copy(cache.state)
            own.layers = [
                hf.with_states(own.layers[0], lambda s: self.noise("state", len(SIZES), *s.shape[1:]).clone())
            ]
            cache.state, cache.chunks = own, None
        return cache

    def _probe_copy(self, module: nn.Module, path: str) -> Any:
        module, name = base_of(module), path.rpartition(".")[2]
        if name == "experts":
            return _Experts(self)
        if isinstance(module, nn.Linear) and name not in ROUTERS:
            return _Linear(self, path, shape_of(module))
        result = shallow_copy(module)
        for below, child in module.named_children():
            result._modules[below] = self._probe_copy(child, f"{path}.{below}")
        vars(result)["_parameters"] = dict(module._parameters.items())
        for held in (result._parameters, result._buffers, vars(result)):
            held.update({key: self._weight(f"{path}.{key}", value) for key, value in held.items()})
        return result

    def _weight(self, path: str, real: Any) -> Any:
        if not isinstance(real, torch.Tensor) or not real.is_floating_point():
            return real
        return self.noise(path, *real.shape) * (real.shape[-1] ** -0.5 if real.ndim > 1 else 0.5)


class _WithoutTf32(TorchFunctionMode):
    """Multiplies in fp64. PyTorch's own switches would hold for every thread."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (F.linear, F.conv1d, torch.matmul, torch.Tensor.matmul):
            return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.double, (args, kwargs or {}))
        return func(*args, **kwargs).float()


class _Linear(nn.Linear):
    def __init__(self, probe: Probe, path: str, shape: torch.Size) -> None:
        nn.Module.__init__(self)
        vars(self).update(
            probe=probe, path=path[1:], weight=torch.empty(shape, dtype=torch.float32, device="meta")
        )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        probe, path = vars(self)["probe"], vars(self)["path"]
        probe.record(f"the input of {path}", input)
        output: torch.Tensor = probe.tokens(path, len(SIZES), len(self.weight))
        return output.view(*input.shape[:-1], -1)


class _Experts(nn.Module):
    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self.probe = probe

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        ids, order = ids.sort()
        self.probe.record("the input of its experts", x)
        self.probe.record("its choice of experts", ids.float().cos())  # so that neighbours differ much
        self.probe.record("its experts' weights", weights.gather(1, order))
        return self.probe.tokens("experts", *x.shape)


def _differences(given: Records, expected: Records) -> list[str]:
    """In the order of the layer's own pass. It reads the device once."""
    alike = [name for name in expected if name in given and given[name].shape == expected[name].shape]
    errors = [
        (given[name] - expected[name]).norm(dim=1) <= TOLERANCE * expected[name].norm(dim=1) for name in alike
    ]
    equal = {
        name for name, is_equal in zip(alike, torch.stack(errors).all(1).tolist(), strict=True) if is_equal
    }
    return [name for name in expected | given if name not in equal]
