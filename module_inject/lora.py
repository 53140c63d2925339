"""PEFT's LoRA on quantized layers. PEFT makes, saves and loads the adapters; those of experts run here.

A quantized Linear needs nothing, since PEFT only calls it.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import peft
import torch
from peft.tuners.lora import layer as stock
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import nn

from ..ops.gemm import LowRank
from .expert_marks import mark_adapters
from .layers import Adapters, QuantizedExperts, QuantizedLayer
from .peft_targets import targeted
from .restore import dequantize_model
from .sharding import is_sharded

INITS_FROM_THE_WEIGHT = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga", "mica")
REFUSED_OPTIONS = {
    "use_dora": "it would dequantize every weight at every step",
    "kasa_config": "it rewrites the weights",
    "layer_replication": "it copies the layers",
}


class ParamWrapper(stock.ParamWrapper):
    """Hands the experts its two factors, where PEFT's adds their product to the weight.

    PEFT knows it by this name. Those of a layer's two weights are nested.
    """

    def forward(self, x: torch.Tensor, *args: Any, adapters: Adapters = None, **kwargs: Any) -> torch.Tensor:
        self._check_forward_args(x, *args, **kwargs)
        names = [] if self.disable_adapters else [n for n in self.active_adapters if n in self.lora_A]
        if names:
            adapters = {**(adapters or {}), self.parameter_name: self._factors(names, x.dtype)}
        y: torch.Tensor = self.base_layer(x, *args, adapters=adapters, **kwargs)
        return y

    def _factors(self, names: list[str], dtype: torch.dtype) -> LowRank:
        if len(names) > 1:
            a_parts, b_parts = zip(*(self._factors([name], dtype) for name in names), strict=True)
            return LowRank(torch.cat(a_parts, 1), torch.cat(b_parts, 2))
        (name,) = names
        a: Any = self.lora_A[name].weight
        b: Any = self.lora_B[name].weight
        a, b = a.view(self.num_experts, -1, a.shape[1]), b.view(len(b), -1, self.num_experts).permute(2, 0, 1)
        if self._did_swap_in_out_features and self.get_base_layer().is_transposed:
            a, b = b.mT, a.mT  # PEFT took the inputs for the outputs
        if self.scaling[name] != 1:
            a = a * self.scaling[name]
        return LowRank(_dense(a, dtype), _dense(b, dtype))


def _dense(factor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Casts and reorders in one pass, so that neither the product nor its gradient has to."""
    return factor.to(dtype, copy=not factor.is_contiguous(), memory_format=torch.contiguous_format)


class LoraModel(peft.LoraModel):
    """Makes a PEFT model's own `add_adapter`, `load_adapter` and `merge_and_unload` work."""

    def inject_adapter(self, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        with adapting(model, self.peft_config[adapter_name]):
            super().inject_adapter(model, adapter_name, *args, **kwargs)

    def merge_adapter(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "an adapter cannot be merged into quantized weights; merge_and_unload gives a 16-bit model"
        )

    def merge_and_unload(
        self, progressbar: bool = False, safe_merge: bool = False, adapter_names: list[str] | None = None
    ) -> nn.Module:
        if is_sharded(*self.parameters()):
            raise NotImplementedError(
                "ZeRO-3 has sharded this model; save the adapter, and merge it into a model that is whole"
            )
        # PEFT's own checks would come after the dequantizing, which cannot be undone.
        for name in self.active_adapters if adapter_names is None else adapter_names:
            if name not in self.peft_config:
                raise ValueError(
                    f"there is no adapter {name!r} to merge; choose from {list(self.peft_config)}"
                )
            factors = (value for path, value in self.named_parameters() if name in path.split("."))
            if safe_merge and not all(factor.isfinite().all() for factor in factors):
                raise ValueError(f"the adapter {name!r} has values that are not finite; load an earlier save")
        dequantize_model(self.model)
        return super().merge_and_unload(progressbar, safe_merge, adapter_names)


@contextmanager
def adapting(model: nn.Module, config: peft.PeftConfig) -> Iterator[None]:
    """Inside, PEFT can add the adapter of `config` as it would to the original model."""
    with weights_on_show(model):
        _check(model, config)
        yield
    mark_adapters(model)
    for module in model.modules():
        if type(module) is stock.ParamWrapper and isinstance(module.get_base_layer(), QuantizedExperts):
            module.__class__ = ParamWrapper


@contextmanager
def weights_on_show(model: nn.Module) -> Iterator[None]:
    """Gives the experts blank parameters in the old order, by which PEFT nests and names its wrappers."""
    layers = [module for module in model.modules() if isinstance(module, QuantizedExperts)]
    before = [(layer._parameters, layer.is_transposed) for layer in layers]
    for layer in layers:
        shown = {name: _as_parameter(layer, name) for name in layer.original.parameter_names}
        layer._parameters, layer.is_transposed = shown | layer._parameters, layer.original.says_transposed
    try:
        yield
    finally:
        for layer, (parameters, transposed) in zip(layers, before, strict=True):
            layer._parameters, layer.is_transposed = parameters, transposed


def _as_parameter(layer: QuantizedExperts, name: str) -> nn.Parameter | None:
    if name not in layer.storage:
        return layer._parameters[name]
    weight = getattr(layer, name)
    return nn.Parameter(torch.empty((), dtype=weight.dtype, device=weight.device).expand(weight.shape), False)


def _check(model: nn.Module, config: peft.PeftConfig) -> None:
    if not isinstance(config, peft.LoraConfig) or config.peft_type != peft.PeftType.LORA:
        raise TypeError(f"narrowcast's adapters need a peft.LoraConfig, not a {type(config).__name__}")
    for option, reason in REFUSED_OPTIONS.items():
        if getattr(config, option):
            raise ValueError(f"{option} cannot be used on a quantized model, since {reason}; leave it unset")
    if str(config.init_lora_weights).lower().startswith(INITS_FROM_THE_WEIGHT):
        raise ValueError(
            f"init_lora_weights={config.init_lora_weights!r} needs the unquantized weights; "
            'use True or "gaussian"'
        )
    for path, module in model.named_modules():
        saved = path.endswith(tuple(config.modules_to_save or ()))
        if saved and any(isinstance(inner, QuantizedLayer) for inner in module.modules()):
            raise ValueError(
                f"modules_to_save would train {path}, which is quantized; give it a null rule, or an adapter"
            )
    config = copy.deepcopy(config)
    convert_peft_config_for_transformers(config, model, None)  # turns some target modules into parameters
    for full_name, layer, name in targeted(model, config.target_parameters or ()):
        if not isinstance(layer, QuantizedExperts) or name not in layer.weight_names:
            raise ValueError(
                f"target_parameters names {full_name}, but of quantized layers it can name only the experts' "
                "two weights; name a Linear layer in target_modules"
            )
        for option in ("lora_bias", "lora_dropout"):
            if getattr(config, option):
                raise ValueError(f"adapters on experts have no {option}; leave it unset to adapt {full_name}")
