"""PEFT's LoRA on quantized layers. PEFT makes, saves and loads the adapters; those of experts run here.

A quantized Linear needs nothing, since PEFT only calls it.
"""

import copy
import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn, cast
from unittest.mock import patch

import peft
import torch
from peft.tuners.lora import layer as stock
from peft.utils import ModulesToSaveWrapper
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import nn

from ...module_inject.expert_marks import mark_adapters
from ...module_inject.layers import (
    Adapters,
    GroupedLinear,
    QuantizedExperts,
    QuantizedLayer,
    dequantize_model,
)
from ...module_inject.parallel import (
    parallel_group,
    split_adapters,
    tensor_parallel_group,
    whole_weight_shape,
)
from ...module_inject.planning import Site
from ...module_inject.sharding import is_sharded
from ...ops.gemm import LowRank
from ..transformers import GENERATOR

INITS_FROM_THE_WEIGHT = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga", "mica")
REFUSED_OPTIONS = {
    "use_dora": "it would dequantize every weight at every step",
    "kasa_config": "it rewrites the weights",
    "layer_replication": "it copies the layers",
}
GROUPED = QuantizedExperts | GroupedLinear  # the layers that take their adapters as an argument


class ParamWrapper(stock.ParamWrapper):
    """An adapter that hands the experts its factors A and B, where PEFT's adds BA to the weight.

    PEFT knows it by this name. Those of a layer's two weights are nested.
    """

    def forward(self, x: torch.Tensor, *args: Any, adapters: Adapters = None, **kwargs: Any) -> torch.Tensor:
        self._check_forward_args(x, *args, **kwargs)
        names = [] if self.disable_adapters else [n for n in self.active_adapters if n in self.lora_A]
        if names:
            adapters = {**(adapters or {}), self.parameter_name: self._scaled_factors(names)}
        y: torch.Tensor = self.base_layer(x, *args, adapters=adapters, **kwargs)
        return y

    def _scaled_factors(self, names: list[str]) -> tuple[LowRank, float]:
        """Several adapters become one, of their ranks together."""
        if len(names) == 1:
            return self.factors_of(names[0]), self.scaling[names[0]]
        a_parts, b_parts = zip(*map(self.factors_of, names), strict=True)
        scaled = [a * self.scaling[name] for a, name in zip(a_parts, names, strict=True)]
        return LowRank(torch.cat(scaled, 1), torch.cat(b_parts, 1)), 1.0

    def factors_of(self, name: str) -> LowRank:
        """Views of an adapter's parameters, without its scaling."""
        a: Any = self.lora_A[name].weight
        b: Any = self.lora_B[name].weight
        rank = self.r[name]  # `num_experts` counts those of other ranks too
        a, b = a.view(-1, rank, a.shape[1]), b.view(len(b), rank, -1).permute(2, 1, 0)
        if self._did_swap_in_out_features and self.get_base_layer().is_transposed:
            a, b = b, a  # PEFT took the inputs for the outputs
        return LowRank(a, b)


class TraceableParamWrapper(stock.ParamWrapper):
    """PEFT's adapter on a router, for a decode copy. PEFT's own changes the router's class in each call."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        weight = self.get_param()
        for name in () if self.disable_adapters or self.merged else self.active_adapters:
            if name in self.lora_A:
                a, b = (cast(nn.Linear, factors[name]).weight for factors in (self.lora_A, self.lora_B))
                weight = weight + (b @ a * self.scaling[name]).to(weight.dtype)
        return torch.func.functional_call(self.base_layer, {self.parameter_name: weight}, args, kwargs)


class LoraModel(peft.LoraModel):
    """PEFT's tuner for a quantized model."""

    def _cast_adapter_dtype(self, adapter_name: str, autocast_adapter_dtype: bool = True) -> None:
        # PEFT keeps adapters in fp32, and the engine casts them unless the model is sharded already.
        in_fp32 = autocast_adapter_dtype and not is_sharded(*self.parameters())
        super()._cast_adapter_dtype(adapter_name, in_fp32)
        mark_adapters(self)  # only now, since the cast makes new parameters

    def merge_adapter(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "an adapter cannot be merged into quantized weights; merge_and_unload gives a 16-bit model"
        )

    def merge_and_unload(
        self, progressbar: bool = False, safe_merge: bool = False, adapter_names: list[str] | None = None
    ) -> nn.Module:
        if is_sharded(*self.parameters()) or parallel_group(self):
            raise NotImplementedError(
                "this model is split over ranks; save the adapter, and merge it into a model that is whole"
            )
        # PEFT's own checks would come after the dequantizing, which cannot be undone.
        names = self.active_adapters if adapter_names is None else adapter_names
        for name in names:
            if name not in self.peft_config:
                raise ValueError(
                    f"there is no adapter {name!r} to merge; choose from {list(self.peft_config)}"
                )
            for option in ("alora_invocation_tokens", "arrow_config"):
                if getattr(self.peft_config[name], option):
                    raise NotImplementedError(f"PEFT cannot merge {name!r}, since it has {option}")
        for path, layer in self.model.named_modules():
            if isinstance(layer, stock.LoraLayer):
                _check_merge(path, layer, [name for name in names if name in layer.r], safe_merge)
        vars(self.model).pop(GENERATOR, None)  # which holds the packed weights
        dequantize_model(self.model)
        return super().merge_and_unload(progressbar, safe_merge, adapter_names)


@torch.no_grad()
def _check_merge(path: str, layer: Any, names: list[str], safe: bool) -> None:
    base, attribute = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
    biased = [name for name in names if layer.lora_bias[name]]
    if biased and getattr(base, "bias", None) is None:
        raise ValueError(f"the adapter {biased[0]!r} has a bias, but {path} has none to merge it into")
    if not safe or not names:
        return
    is_packed = isinstance(base, QuantizedLayer) and attribute in base.storage
    weight: Any = base.dequantized(attribute) if is_packed else getattr(base, attribute, None)
    deltas = (layer.get_delta_weight(name).to(weight) for name in names)
    merged = [] if weight is None else [sum(deltas, weight)]  # attention has no weight of its own
    merged += [base.bias + layer.lora_B[name].bias * layer.scaling[name] for name in biased]
    if not all(tensor.isfinite().all() for tensor in merged):
        raise ValueError(
            f"merging {names} into {path} gives values that are not finite; load an earlier save"
        )


@contextmanager
def adapting(tuner: Any, model: nn.Module, config: peft.PeftConfig) -> Iterator[None]:
    """Lets PEFT's `tuner` add the adapter of `config` as it would to the original model."""
    with _undone_on_error(model), _with_blank_weights(model):
        _check(model, config)
        yield
    _take_over((tuner, *model.modules()))
    split_adapters(model)


@contextmanager
def quantizing_under_adapters(modules: Mapping[str, Any], sites: Iterable[Site]) -> Iterator[None]:
    """Lets the weights at `sites` be quantized under the adapters that are among a model's `modules`."""
    kinds = {site.module: site.kind for site in sites}
    for path, module in modules.items():
        for config in vars(module).get("peft_config", {}).values():
            if not config.is_prompt_learning:
                _check_method(config)
        if isinstance(module, ModulesToSaveWrapper) and kinds.keys() & set(module.original_module.modules()):
            raise ValueError(
                f"modules_to_save trains {path}, which would be quantized; give it a null rule, or an adapter"
            )
        if isinstance(module, stock.LoraLayer) and (base := module.get_base_layer()) in kinds:
            if module.merged:
                raise ValueError(
                    f"an adapter is merged into {path}; call unmerge_adapter or merge_and_unload"
                )
            targets = _targets(base, kinds[base])
            if isinstance(module, stock.ParamWrapper) and module.parameter_name not in targets:
                raise _bad_target(f"{path}.{module.parameter_name}")
    yield
    _take_over(modules.values())


def _take_over(modules: Iterable[Any]) -> None:
    """Gives PEFT's tuner, and its wrappers of quantized experts, our classes."""
    for module in modules:
        if type(module) is peft.LoraModel:
            module.__class__ = LoraModel
        elif type(module) is stock.ParamWrapper and isinstance(module.get_base_layer(), GROUPED):
            module.__class__ = ParamWrapper


def load_strictly(model: nn.Module, directory: str, name: str, is_trainable: bool) -> peft.PeftModel:
    """`PeftModel.from_pretrained`, for which a missing or unexpected tensor is an error."""
    load = peft.PeftModel.from_pretrained
    with _undone_on_error(model):
        if "strict_adapter_check" in inspect.signature(load).parameters:
            return load(model, directory, name, is_trainable, strict_adapter_check="error")
        adapted = load(model, directory, name, is_trainable)
        keys = adapted.load_adapter(directory, name, is_trainable)  # before PEFT 0.22, only this lists them
        for kind, names in (("missing", keys.missing_keys), ("unexpected", keys.unexpected_keys)):
            if names:
                raise RuntimeError(f"{directory} does not fit this model; {kind} adapter keys: {names}")
        return adapted


@contextmanager
def _undone_on_error(model: nn.Module) -> Iterator[None]:
    """Restores `model` on an error, which PEFT may raise after it has wrapped layers and frozen the rest."""
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "_modules", dict(module._modules))
        for parameter in model.parameters():
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
        if "peft_config" not in vars(model):
            undo.callback(vars(model).pop, "peft_config", None)
        yield
        undo.pop_all()


@contextmanager
def _with_blank_weights(model: nn.Module) -> Iterator[None]:
    """Gives the experts blank parameters in the old order, by which PEFT nests and names its wrappers."""
    with ExitStack() as stack:
        for layer in (module for module in model.modules() if isinstance(module, GROUPED)):
            shown = {name: _as_parameter(layer, name) for name in layer.original.parameter_names}
            stack.enter_context(patch.object(layer, "_parameters", shown | layer._parameters))
            stack.enter_context(patch.object(layer, "is_transposed", layer.original.says_transposed))
        yield


def _as_parameter(layer: QuantizedLayer, name: str) -> nn.Parameter | None:
    if name not in layer.storage:
        return layer._parameters[name]
    weight, whole = getattr(layer, name), torch.empty(whole_weight_shape(layer, name), device="meta")
    blank = torch.empty((), dtype=weight.dtype, device=weight.device)
    return nn.Parameter(blank.expand(layer.as_original(name, whole).shape), False)


def _check_method(config: peft.PeftConfig) -> None:
    if not isinstance(config, peft.LoraConfig) or config.peft_type != peft.PeftType.LORA:
        raise TypeError(f"narrowcast's adapters need a peft.LoraConfig, not a {type(config).__name__}")
    for option, reason in REFUSED_OPTIONS.items():
        if getattr(config, option, None):  # an older PEFT lacks some
            raise ValueError(f"{option} cannot be used on a quantized model, since {reason}; leave it unset")


def _targets(layer: nn.Module, kind: type[QuantizedLayer]) -> tuple[str, ...]:
    """The parameters that `target_parameters` may name in a layer that is, or will be, of that `kind`."""
    if issubclass(kind, QuantizedExperts):
        return layer.weight_names if isinstance(layer, QuantizedExperts) else kind.weight_names_of(layer)
    return ("weight",) if issubclass(kind, GroupedLinear) else ()


def _bad_target(name: str) -> ValueError:
    return ValueError(
        f"target_parameters names {name}, but of quantized layers it can name only the experts' "
        "weights; name a Linear layer in target_modules"
    )


def _check(model: nn.Module, config: Any) -> None:
    if tensor_parallel_group(model):
        raise ValueError("tensor_parallel does not split adapters; merge them first, or use expert_parallel")
    _check_method(config)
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
    for full_name, layer, name in _targeted(model, config.target_parameters or ()):
        if name not in _targets(layer, type(layer)):
            raise _bad_target(full_name)
        for option in ("lora_bias", "lora_dropout"):
            if getattr(config, option):
                raise ValueError(f"adapters on experts have no {option}; leave it unset to adapt {full_name}")


def _targeted(model: nn.Module, targets: Iterable[str]) -> Iterator[tuple[str, QuantizedLayer, str]]:
    """The quantized layers' weights that PEFT matches to `targets`: full name, layer, and name there."""
    endings = tuple(f".{target}" for target in targets)
    for path, layer in model.named_modules():
        if isinstance(layer, QuantizedLayer):
            for name in (*layer.storage, *layer._parameters):
                if (full_name := f".{path}.{name}".replace(".base_layer", "")).endswith(endings):
                    yield full_name[1:], layer, name
