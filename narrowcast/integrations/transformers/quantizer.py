"""Lets transformers' `from_pretrained` open our checkpoints, and quantize others while it loads them.

transformers loads everything but the weights to be held quantized. Those are hidden from it, and read
afterwards as `narrowcast.from_pretrained` reads them.

This module is imported while transformers is importing its models' base class, so it imports little itself.
"""

import copy
import re
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...injection import run_pipeline
from ...module_inject.config import BLOCK
from ...module_inject.planning import Site, make_plan
from ...module_inject.settings import Settings

NEW_HEADS = ("score.", "classifier.")  # which transformers initializes itself


@register_quantization_config(BLOCK)
class NarrowcastConfig(QuantizationConfigMixin):
    """A checkpoint's `quantization_config`, or else a block or a whole DeepSpeed config."""

    def __init__(self, **keys: Any) -> None:
        vars(self).update(keys)


@register_quantizer(BLOCK)
class NarrowcastQuantizer(HfQuantizer):
    is_trainable = True
    device: Any = None

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        from ...checkpoint import Quantization

        given = self.quantization_config.to_dict()
        self.stored = Quantization("the checkpoint", given) if self.pre_quantized else None
        keys = {} if self.stored else {key: value for key, value in given.items() if key != "quant_method"}
        self.settings = Settings.parse(keys if BLOCK in keys else {BLOCK: keys})

    def update_device_map(self, device_map: Any) -> Any:
        if device_map is None:
            return None
        if isinstance(device_map, str):  # "auto" and its like
            devices: set[Any] = set(range(torch.cuda.device_count())) or {"cpu"}
        else:
            devices = set(device_map.values())
        if len(devices) > 1 or "disk" in devices:
            raise ValueError(
                f"narrowcast cannot spread a model by device_map={device_map!r}; name one device, "
                "or use narrowcast.from_pretrained with ZeRO-3 or offload_experts"
            )
        self.device = devices.pop()
        return {"": self.device}

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError(
                "narrowcast cannot spread a model by distributed_config; "
                "use narrowcast.from_pretrained with tensor_parallel or ZeRO-3"
            )
        self.model, self.files = model, kwargs.get("checkpoint_files") or []
        if not self.files:
            raise ValueError(
                "narrowcast reads weights from files; load the state dict, then narrowcast.inject"
            )
        self.pre_quantized = False  # or transformers would not cast the tensors that it renames

    def update_weight_conversions(self, weight_conversions: Any, *_: Any) -> Any:
        """The first hook that sees `key_mapping`, and the last before the weights are read."""
        from ...checkpoint import Checkpoint, Conversion, Loader
        from .conversions import Transforms
        from .hub import Repository, check_one_commit

        model, transforms = self.model, Transforms(self.model, copy.deepcopy(weight_conversions))
        check_one_commit(model.config, self.files)
        for name, source in model.all_tied_weights_keys.items():  # transformers ties only after loading
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, model.get_parameter_or_buffer(source))
        with torch.device("cpu"):  # planning tries out some layers
            checkpoint = Checkpoint(Repository(model.config.name_or_path), self.files)
            conversion = Conversion(model, checkpoint, self.stored, transforms, may_lack=NEW_HEADS)
            self.loader = Loader(conversion)
            plan = make_plan(model, self.settings, self.loader.schemes)
            self._hide([site for step in plan.steps for site in step.sites])
            self.loader.leave_all_but({site.name for site in self.hidden})
        # Our checkpoints hold tensors as they are in memory, and a conversion must not run on them again.
        return [] if conversion.is_verbatim else weight_conversions

    def _hide(self, sites: list[Site]) -> None:
        self.hidden, names = sites, {site.name for site in sites}
        for site in sites:
            blank = getattr(site.module, site.attribute)
            vars(blank)["_is_hf_initialized"] = True
            vars(site.module)[site.attribute], site.module._parameters[site.attribute] = blank, None

        def is_hidden(key: str) -> bool:
            parts = re.sub("_(codes|scales|perm|layout)$", "", key).split(
                "."
            )  # it may have a prefix more or less
            ends = (".".join(parts[start:]) for start in range(len(parts)))
            return any(end in names or f"{self.model.base_model_prefix}.{end}" in names for end in ends)

        # A pattern for each in _keys_to_ignore_on_load_unexpected would take quadratic time.
        def adjust(keys: Any) -> None:
            keys.unexpected_keys = {key for key in keys.unexpected_keys if not is_hidden(key)}
            stock(keys)

        stock = self.model._adjust_missing_and_unexpected_keys
        self.model._adjust_missing_and_unexpected_keys = adjust

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        """Leaves the model as `narrowcast.from_pretrained` would, with no mark of transformers' on it."""
        from .models import take_quantization

        self.remove_quantization_config(model)
        take_quantization(model.config)
        del model._adjust_missing_and_unexpected_keys
        if self.stored:
            model._weight_conversions = None  # so that, once merged, it saves under the original names
        for site in self.hidden:
            if site.attribute in vars(site.module):  # a module may be in the model twice
                site.module._parameters[site.attribute] = vars(site.module).pop(site.attribute)
        run_pipeline(make_plan(model, self.settings, self.loader.schemes), self.loader)
        if unread := [site.name for site in self.hidden if not site.storage and site.parameter.is_meta]:
            raise ValueError(f"{unread[0]} was replaced while loading, as use_kernels does; leave that out")
        return model if self.device is None else model.to(self.device)
