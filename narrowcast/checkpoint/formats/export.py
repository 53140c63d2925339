"""Writes FP8 weights in the format of compressed-tensors, under the names of the model's own checkpoints."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, revert_weight_conversion

from ...module_inject.config import Scheme
from ...module_inject.discovery import find_sites
from ...module_inject.layers import BatchedExperts
from ...module_inject.sharding import whole_shape
from ...module_inject.storage import CODES, LAYOUT, SCALES
from ..stacking import only_stacks
from .native import Tensors

METHOD = "compressed-tensors"
FP8 = {"type": "float", "num_bits": 8, "symmetric": True}


class Encoder:
    """Making one checks that the model can be exported. It may be on the meta device."""

    def __init__(self, model: Any, weights: Mapping[str, tuple[Scheme, torch.Size]]) -> None:
        self.weights, self.model = weights, copy.copy(model)
        transforms = get_model_conversion_mapping(model, add_legacy=False)
        self.model._weight_conversions = None  # the model's own, whichever its last checkpoint needed
        if not all(only_stacks(each) for each in transforms if isinstance(each, WeightConverter)):
            raise ValueError(f"transformers rearranges this model's weights, so {METHOD} cannot hold them")
        # transformers would look for a Linear layer for each, even if they are unquantized.
        if any(issubclass(site.kind, BatchedExperts) for site in find_sites(model)):
            raise ValueError(f"experts like Llama 4's cannot be exported to {METHOD}; save in our own format")
        for name, (scheme, shape) in weights.items():
            if scheme.weights != "fp8_e4m3" or scheme.group_size not in ("row", "tensor"):
                raise ValueError(
                    f'{name} is {scheme}, but the export to {METHOD} takes fp8 with a group_size of "row" or '
                    '"tensor"; quantize the original model so'
                )
            if any(part.ndim != 2 for part in self._blank_parts(name, shape).values()):
                raise ValueError(
                    f"{METHOD} holds experts as Linear layers, but this model's checkpoints keep {name} "
                    "in one tensor; give the experts a null rule"
                )
        if len(rounds := {scheme.activations != "unquantized" for scheme, _ in weights.values()}) > 1:
            raise ValueError(
                f'the export to {METHOD} needs "activations": "unquantized" in all layers or none'
            )
        self.rounds_inputs = rounds.pop()

    def quantization_config(self) -> dict[str, Any]:
        group = {
            "targets": ["Linear"],
            "weights": FP8 | {"strategy": "channel", "dynamic": False},
            "input_activations": FP8 | {"strategy": "token", "dynamic": True} if self.rounds_inputs else None,
        }
        return {
            "quant_method": METHOD,
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": sorted(self._unquantized_matrices()),
        }

    def encode(self, tensors: Tensors) -> Tensors:
        plain, result = dict(tensors), {}
        for name in self.weights.keys() & {key.removesuffix(CODES) for key in tensors}:
            codes, scales, _ = (plain.pop(name + suffix) for suffix in (CODES, SCALES, LAYOUT))
            scales = scales.view(torch.float32).expand(*codes.shape[:-1], 1)
            for key, part in self._original({name: codes}).items():
                result[key] = part.clone().view(torch.float8_e4m3fn)
            for key, part in self._original({name: scales}).items():
                # transformers needs a Linear's scales in the model's dtype, and casts none that it renames.
                dtype = self.model.dtype if codes.ndim == 2 and key != name else torch.float32
                result[key + "_scale"] = part.reshape(-1, 1).to(dtype, copy=True)
        return result | {key: part.clone() for key, part in self._original(plain).items()}

    def _original(self, tensors: Tensors) -> Tensors:
        result: Tensors = revert_weight_conversion(self.model, {k: t.detach() for k, t in tensors.items()})
        return result

    def _blank_parts(self, name: str, shape: torch.Size) -> Tensors:
        return self._original({name: torch.empty(shape, device="meta")})

    def _unquantized_matrices(self) -> set[str]:
        """Under both names, and with the routers, which are Linear layers to a server."""
        names = set()
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            owner, shape = self.model.get_submodule(name.rpartition(".")[0]), whole_shape(parameter)
            if parameter.is_floating_point() and len(shape) > 1 and not isinstance(owner, nn.Embedding):
                names |= {name, *self._blank_parts(name, shape)}
        return {name.removesuffix(".weight") for name in names if name.endswith(".weight")}
