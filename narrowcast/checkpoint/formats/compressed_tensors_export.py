"""Writes compressed-tensors. An export has the names of the model's own checkpoints."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from ...integrations.transformers.conversions import (
    Transforms,
    only_stacks,
    under_checkpoint_names,
    with_own_conversions,
)
from ...module_inject.layers import (
    CODES,
    LAYOUT,
    SCALES,
    BatchedExperts,
    GroupedLinear,
    LinearLike,
    QuantizedExperts,
    UnfusedExperts,
)
from ...module_inject.planning import Site, find_sites, tower_of
from ...module_inject.sharding import whole_shape
from .base import Tensors, Weights
from .compressed_tensors import METHOD

FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
# Layers that vLLM joins into one, and so needs alike, as it does all of a layer's experts.
FUSED = (
    *(("q_proj", "k_proj", "v_proj"), ("query", "key", "value"), ("wq", "wk", "wv")),
    *(("gate_proj", "up_proj"), ("w1", "w3"), ("q_a_proj", "kv_a_proj_with_mqa"), ("wq_a", "wkv")),
    *(("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a")),
)
FUSED_WITH = {leaf: group[0] for group in FUSED for leaf in group}
EXPERTS = ".experts."


class Encoder:
    def __init__(self, model: Any, weights: Weights) -> None:
        self.weights, self.model = weights, with_own_conversions(model)
        if not all(map(only_stacks, Transforms.of(model).by_pattern.values())):
            raise ValueError(f"transformers rearranges this model's weights, so {METHOD} cannot hold them")
        # transformers would look for a Linear layer for each, even if they are unquantized.
        sites = list(find_sites(model))
        if any(issubclass(site.kind, BatchedExperts) for site in sites):
            raise ValueError(f"experts like Llama 4's cannot be exported to {METHOD}; save in our own format")
        for site in sites:
            if site.name in weights and issubclass(site.kind, LinearLike | GroupedLinear | UnfusedExperts):
                raise ValueError(
                    f"{site.name} is in a kind of layer that cannot be exported to {METHOD}; "
                    "give it a null rule, or save in our own format"
                )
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
        if len(kinds := {scheme.activations != "unquantized" for scheme, _ in weights.values()}) > 1:
            raise ValueError(
                f'the export to {METHOD} needs "activations": "unquantized" in all layers or none'
            )
        self.fp8_inputs = kinds.pop()
        self._check_vllm_takes(sites)
        self.ignore = sorted(self._unquantized_matrices()) + self._patterns_to_ignore()

    def quantization_config(self) -> dict[str, Any]:
        group = {
            "targets": ["Linear"],
            "weights": FP8 | {"strategy": "channel", "dynamic": False},
            "input_activations": FP8 | {"strategy": "token", "dynamic": True} if self.fp8_inputs else None,
        }
        return {
            "quant_method": METHOD,
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": self.ignore,
        }

    def encode(self, tensors: Tensors) -> Tensors:
        plain, result = dict(tensors), {}
        for name in self.weights.keys() & {key.removesuffix(CODES) for key in tensors}:
            codes, scales, _ = (plain.pop(name + suffix) for suffix in (CODES, SCALES, LAYOUT))
            scales = scales.view(torch.float32).expand(*codes.shape[:-1], 1)
            for key, part in under_checkpoint_names(self.model, {name: codes}).items():
                result[key] = part.clone().view(torch.float8_e4m3fn)
            for key, part in under_checkpoint_names(self.model, {name: scales}).items():
                # transformers needs a Linear's scales in the model's dtype, and casts none that it renames.
                dtype = self.model.dtype if codes.ndim == 2 and key != name else torch.float32
                result[key + "_scale"] = part.reshape(-1, 1).to(dtype, copy=True)
                if not torch.allclose(
                    result[key + "_scale"].float(), part.reshape(-1, 1), rtol=2**-8, atol=0
                ):
                    raise ValueError(f"the scales of {name} do not fit {dtype}; export the model in bf16")
        return result | {key: part.clone() for key, part in under_checkpoint_names(self.model, plain).items()}

    def _check_vllm_takes(self, sites: list[Site]) -> None:
        joined: dict[tuple[str, str], list[str]] = defaultdict(list)
        for site in sites:
            path, _, leaf = site.name.removesuffix(".weight").rpartition(".")
            is_expert = issubclass(site.kind, QuantizedExperts) or EXPERTS in site.name
            if is_expert:
                joined[path.partition(EXPERTS)[0], "experts"].append(site.name)
            elif leaf in FUSED_WITH:
                joined[path, FUSED_WITH[leaf]].append(site.name)
            if site.name not in self.weights:
                continue
            if what := site.skip_reason or tower_of(self.model, site.name):
                raise ValueError(f"vLLM would not read {site.name} ({what}) as quantized; remove its rule")
            if is_expert and not self.fp8_inputs:
                raise ValueError(
                    f"vLLM runs FP8 experts, such as {site.name}, only on FP8 activations; "
                    'remove "activations": "unquantized", or give the experts a null rule'
                )
        for names in joined.values():
            if len(kinds := {name in self.weights: name for name in names}) > 1:
                raise ValueError(
                    f"vLLM joins {kinds[True]}, which is quantized, with {kinds[False]}, which is not; "
                    "give them the same rule"
                )

    def _patterns_to_ignore(self) -> list[str]:
        """The `ignore` patterns for experts and towers, which vLLM looks up under names of its own."""
        plain = [name for name in self._matrices() if name not in self.weights]
        towers = sorted(set(filter(None, (tower_of(self.model, name) for name in plain))))
        patterns = [f"re:(.*[.])?{tower}[.].*" for tower in towers]
        left, packed = ({_layer_of(n) for n in names if EXPERTS in n} for names in (plain, self.weights))
        if left & packed:
            raise ValueError(
                f"only some of the experts in the layers numbered {min(left & packed)} are quantized, "
                "and vLLM could not tell which; give them the same rule"
            )
        if left and packed:
            patterns.append(f"re:.*[.]({'|'.join(sorted(left))})[.](.*[.])?experts[.].*")
        elif left:
            patterns.append("re:.*[.]experts[.].*")
        return patterns

    def _blank_parts(self, name: str, shape: torch.Size) -> Tensors:
        return under_checkpoint_names(self.model, {name: torch.empty(shape, device="meta")})

    def _unquantized_matrices(self) -> set[str]:
        """The names of the matrices that stay in 16 bits.

        Under both names, and with the routers, which are Linear layers to a server.
        """
        names = set()
        for name, shape in self._matrices().items():
            if name not in self.weights:
                names |= {name, *self._blank_parts(name, shape)}
        return {name.removesuffix(".weight") for name in names if name.endswith(".weight")}

    def _matrices(self) -> dict[str, torch.Size]:
        """The floating-point ones, but for embeddings and the experts' biases."""
        return {
            name: whole_shape(parameter)
            for name, parameter in self.model.named_parameters(remove_duplicate=False)
            if parameter.is_floating_point() and len(whole_shape(parameter)) > 1 and not name.endswith("bias")
            if not isinstance(self.model.get_submodule(name.rpartition(".")[0]), nn.Embedding)
        }


def _layer_of(name: str) -> str:
    return "".join(re.findall(r"[.](\d+)[.]", name.partition(EXPERTS)[0] + ".")[-1:])
