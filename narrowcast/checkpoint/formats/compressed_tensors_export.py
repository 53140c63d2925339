"""Writes compressed-tensors. An export has the names of the model's own checkpoints."""

import re
import warnings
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
from ...module_inject.config import Scheme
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
from ...ops.quant import BLOCK, QuantizedTensor, get_format, int4, scales_shape
from . import compressed_tensors_weights as export
from .base import Tensors, Weights, has_plain_experts
from .compressed_tensors import METHOD

# Layers that vLLM joins into one, and so needs alike, as it does all of a layer's experts.
FUSED = (
    *(("q_proj", "k_proj", "v_proj"), ("query", "key", "value"), ("wq", "wk", "wv")),
    *(("gate_proj", "up_proj"), ("w1", "w3"), ("q_a_proj", "kv_a_proj_with_mqa"), ("wq_a", "wkv")),
    *(("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a")),
)
FUSED_WITH = {leaf: group[0] for group in FUSED for leaf in group}
FOLLOWED = {leaf for group in FUSED for leaf in group[:-1]}
EXPERTS, EACH_EXPERT = ".experts.", "re:.*[.]experts[.][0-9]+[.].*"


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
        self._splittable = {
            site.name
            for site in sites
            if EXPERTS in site.name and has_plain_experts(site) and not site.transposed
        }
        self._groups: dict[bool, tuple[str, dict[str, Any]]] = {}  # by whether it is the experts'
        self._joined: dict[tuple[str, str], set[str]] = defaultdict(set)  # the keys of NVFP4 layers
        self._waiting: dict[str, QuantizedTensor] = {}  # for the others with which vLLM joins them
        for name, (scheme, shape) in weights.items():
            self._add(name, scheme, shape)
        self._check_vllm_takes(sites)
        if unread := next(filter(self._is_unread_by_transformers, weights), None):
            warnings.warn(
                f"load this export with vLLM or narrowcast: transformers fails on experts such as {unread}, "
                "or gives them wrong values",
                stacklevel=2,
            )
        self.ignore = sorted(self._unquantized_matrices()) + self._patterns_to_ignore()

    def quantization_config(self) -> dict[str, Any]:
        first, *others = (group for _, (_, group) in sorted(self._groups.items()))
        groups = [first | {"targets": ["Linear"]}]
        groups += [group | {"targets": [EACH_EXPERT]} for group in others if group != first]
        return {
            "quant_method": METHOD,
            "format": first["format"] if groups[-1]["format"] == first["format"] else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
            "ignore": self.ignore,
        }

    def encode(self, tensors: Tensors) -> Tensors:
        plain = dict(tensors)
        result: Tensors = {}
        for name in self.weights.keys() & {key.removesuffix(CODES) for key in tensors}:
            codes, scales, _ = (plain.pop(name + suffix).cpu() for suffix in (CODES, SCALES, LAYOUT))
            for key, part in self._parts(name, codes, scales).items():
                if part.format == "nvfp4":
                    self._waiting[key] = part
                    if (joined := self._joined[_joined_as(key)]) <= self._waiting.keys():
                        result |= export.nvfp4_tensors(
                            {key: self._waiting.pop(key) for key in sorted(joined)}
                        )
                elif part.format == "int4":
                    result |= export.int4_tensors(key, part, self.model.dtype)
                else:
                    # transformers needs a Linear's scales in the model's dtype, and casts no renamed ones.
                    dtype = self.model.dtype if codes.ndim == 2 and key != name else torch.float32
                    result |= export.fp8_tensors(key, part, dtype)
        return result | {key: part.clone() for key, part in under_checkpoint_names(self.model, plain).items()}

    def _add(self, name: str, scheme: Scheme, shape: torch.Size) -> None:
        group = export.config_group(name, scheme, shape[-1])
        first, expected = self._groups.setdefault(EXPERTS in name, (name, group))
        if group != expected:
            raise ValueError(
                f"an export has one scheme for the experts and one for the other layers, but {first} and "
                f'{name} differ in format, group_size or "activations": "unquantized"; give them one rule'
            )
        for key, part in self._as_linear_layers(name, torch.empty(shape, device="meta")).items():
            if part.ndim != 2:
                raise ValueError(
                    f"{METHOD} holds experts as Linear layers, but this model's checkpoints keep {name} "
                    "in one tensor; give the experts a null rule"
                )
            if scheme.group_size == BLOCK and len(part) % BLOCK[0] and _leaf(key) in FOLLOWED:
                raise ValueError(
                    f"vLLM puts another layer's rows after the {len(part)} of {key}, which end within a "
                    'block; use a group_size of "row"'
                )
            self._joined[_joined_as(key)].add(key)

    def _parts(self, name: str, codes: torch.Tensor, words: torch.Tensor) -> dict[str, QuantizedTensor]:
        """The weight as the checkpoint's Linear layers."""
        scheme, whole = self.weights[name]
        format, size = get_format(scheme.weights), scheme.group_size
        scales = words.view(scheme.stored_scales(whole)[1])
        if scheme.compact:
            scales = int4.as_words(scales, scales_shape(whole, size)[-1])
        if size == "tensor":
            scales, size = scales.expand(*whole[:-1], 1), "row"
        parts, of_scales = {}, self._as_linear_layers(name, scales)
        for key, part in self._as_linear_layers(name, codes).items():
            shape = torch.Size((len(part), whole[-1]))
            own = of_scales[key].reshape(format.stored_scales(shape, size)[0])  # transformers squeezes them
            parts[key] = QuantizedTensor(part, own, format.name, shape, size)
        return parts

    def _is_unread_by_transformers(self, name: str) -> bool:
        """It stacks experts only in some families, and drops their zero points, global scales and blocks."""
        scheme, shape = self.weights[name]
        by_rows = scheme.weights == "fp8_e4m3" and scheme.group_size != BLOCK
        return len(shape) == 3 and (not by_rows or self._is_split(name, shape))

    def _is_split(self, name: str, shape: torch.Size) -> bool:
        """Whether these are experts that we cut up, since the model's checkpoints have one tensor."""
        return name in self._splittable and len(self._blank_parts(name, shape)) == 1

    def _as_linear_layers(self, name: str, tensor: torch.Tensor) -> Tensors:
        parts = {name: tensor}
        if self._is_split(name, tensor.shape):
            path, _, leaf = name.rpartition(".")
            leaves = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
            parts = {
                f"{path}.{index}.{leaf}.weight": part
                for index, expert in enumerate(tensor)
                for leaf, part in zip(leaves, expert.chunk(len(leaves)), strict=True)
            }
        return under_checkpoint_names(self.model, parts)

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
            scheme, _ = self.weights[site.name]
            if is_expert and (scheme.weights, scheme.activations) == ("fp8_e4m3", "unquantized"):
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


def _leaf(key: str) -> str:
    return key.split(".")[-2]


def _joined_as(key: str) -> tuple[str, str]:
    """The same for the weights that vLLM joins, and for no others."""
    return key.rsplit(".", 2)[0], FUSED_WITH.get(_leaf(key), key)
