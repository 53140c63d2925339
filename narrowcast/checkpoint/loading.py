"""Opens a checkpoint as a model without weights, and fills that as the pipeline asks."""

import os
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ..integrations.transformers.conversions import Transforms
from ..integrations.transformers.hub import HUB_OPTIONS, Repository
from ..integrations.transformers.models import (
    load_generation_config,
    meta_model,
    read_config,
    take_quantization,
)
from ..module_inject.config import BLOCK, ConfigError, Scheme
from ..module_inject.layers import STORED_UNQUANTIZED
from ..module_inject.planning import Step, check_values, find_sites
from ..module_inject.quantizers import Quantized
from ..ops import QuantizedTensor
from ..ops.runtime import FLOAT_DTYPES
from .conversion import Conversion
from .formats import Quantization, modelopt
from .reader import NO_GGUF, NO_PICKLES, WEIGHTS_KEY, Checkpoint, check_not_gguf

# Arguments of transformers' that cannot be honoured, and what serves in their place.
REFUSED = {
    "quantization_config": "give the DeepSpeed config as the second argument",
    "device_map": "call model.to afterwards, or use ZeRO-3 or offload_experts",
    **dict.fromkeys(("distributed_config", "tp_plan", "tp_size"), "use tensor_parallel or ZeRO-3"),
    "gguf_file": f"that would be GGUF, {NO_GGUF}",
}


class Pretrained:
    """A checkpoint, with the arguments of transformers' `from_pretrained`.

    Making one reads only config.json, so that what is wrong can be refused before the weights are downloaded.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        /,
        *,
        dtype: torch.dtype | str | None = None,
        torch_dtype: torch.dtype | str | None = None,
        trust_remote_code: bool | None = False,
        key_mapping: dict[str, str] | None = None,
        use_safetensors: bool | None = None,
        low_cpu_mem_usage: bool | None = None,  # always so, as in transformers
        **overrides: Any,
    ) -> None:
        for key, advice in REFUSED.items():
            if overrides.pop(key, None) is not None:
                raise TypeError(f"narrowcast.from_pretrained does not take {key}; {advice}")
        if use_safetensors is False:
            raise ValueError(f"use_safetensors is False, but {NO_PICKLES}")
        self._dtype, self._key_mapping = _parse_dtype(dtype or torch_dtype), key_mapping
        hub = {key: overrides.pop(key, None) for key in HUB_OPTIONS}
        if os.fspath(name).lower().endswith(".gguf"):
            raise ValueError(f"{name} is GGUF, {NO_GGUF}")
        self.repository = Repository(name, bool(trust_remote_code), **hub)
        try:
            self.config = read_config(self.repository, **overrides)
        except (OSError, ValueError):
            check_not_gguf(self.repository)
            raise
        vars(self.config).pop(WEIGHTS_KEY, None)
        described = take_quantization(self.config) or modelopt.read_config_file(self.repository)
        self.quantization = Quantization(self.repository.name, described) if described else None

    def check_is_quantized(self) -> None:
        if not self.quantization:
            raise ConfigError(
                f'{self.repository.name} is not quantized; give a config with "{BLOCK}": {{"weights": "fp8"}}'
            )

    @cached_property
    def model(self) -> Any:
        """The model, on the meta device."""
        dtype = self._dtype or self.config.dtype or Checkpoint(self.repository).first_float_dtype()
        return meta_model(self.config, dtype, self.repository)

    @cached_property
    def loader(self) -> "Loader":
        """The pipeline's source. Making it downloads the weights."""
        transforms = Transforms.of(self.model, self._key_mapping)
        loader = Loader(Conversion(self.model, Checkpoint(self.repository), self.quantization, transforms))
        load_generation_config(self.model, self.repository)
        return loader

    @property
    def schemes(self) -> dict[str, Scheme]:
        """The schemes of the weights that are stored quantized.

        Only the tensors' headers say which those are.
        """
        return self.loader.schemes if self.quantization else {}


class Loader:
    """The pipeline's source: it reads each of the model's tensors when its turn comes."""

    def __init__(self, conversion: Conversion) -> None:
        conversion.untie_what_differs()
        self._conversion, self._model = conversion, conversion.model
        self.schemes = {name: packed.scheme for name, packed in conversion.packed.items()}
        for site in find_sites(self._model) if self.schemes else ():
            if site.name not in self.schemes:  # from now on, it needs a rule
                vars(site.module).setdefault(STORED_UNQUANTIZED, set()).add(site.attribute)

        state, names_of = self._model.state_dict(keep_vars=True), defaultdict(list)
        self._unread = defaultdict(
            list
        )  # by module: an attribute, its blank, and all its names if it is tied
        for name, blank in state.items():
            names_of[id(blank)].append(name)
            self._unread[self._holder(name)].append((name.rpartition(".")[2], blank, names_of[id(blank)]))

    def load_weight(self, step: Step) -> Quantized | None:
        names = [site.name for site in step.sites]
        value = self.peek(names)
        if isinstance(q := value, QuantizedTensor):
            if any(name in self.schemes and self.schemes[name].has_format_of(step.scheme) for name in names):
                return Quantized(q)
            value = step.site.dequantized(q)  # to be requantized, so its values take the original's place
        check_values(names[0], self._put(names, value))
        return None

    def load_rest(self, layer: nn.Module) -> None:
        for module in layer.modules():
            for attribute, blank, names in self._unread.pop(module, ()):
                if (module._parameters | module._buffers).get(attribute) is blank:
                    self._put(names, self.peek(names))

    def peek(self, names: list[str]) -> torch.Tensor | QuantizedTensor:
        if packed := next(filter(None, map(self._conversion.packed.get, names)), None):
            return packed.read()
        return self._conversion.read(next(name for name in names if name in self._conversion.recipe_of))

    def leave_all_but(self, weights: Collection[str]) -> None:
        """Another loader is going to read the other tensors, so this only checks their digests."""
        self._unread.clear()
        self._conversion.verify(self._conversion.inputs.keys() - weights)

    def _put(self, names: list[str], value: Any) -> Any:
        parameter = nn.Parameter(value, requires_grad=value.is_floating_point())
        for name in names:
            module, attribute = self._holder(name), name.rpartition(".")[2]
            setattr(module, attribute, value if attribute in module._buffers else parameter)
        return value

    def _holder(self, name: str) -> Any:
        return self._model.get_submodule(name.rpartition(".")[0])


def _parse_dtype(given: torch.dtype | str | None) -> torch.dtype | None:
    if given in (None, "auto"):
        return None
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if not isinstance(dtype, torch.dtype) or dtype not in FLOAT_DTYPES:
        raise ValueError(f'dtype is {given!r}, but must be bfloat16, float16, float32 or "auto"')
    return dtype
