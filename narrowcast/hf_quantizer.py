"""Lets transformers' `from_pretrained` open our checkpoints, and quantize others while it loads them.

transformers loads everything but the weights to be held quantized. Those are hidden from it, and read
afterwards as `narrowcast.from_pretrained` reads them.

This module is imported while transformers is importing its models' base class, so it imports little itself.
"""

import re
from functools import partial
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .injection import checked_block, inject_from, target_of
from .loading import keeping_packed, load_weight
from .module_inject.config import BLOCK
from .module_inject.plan import make_plan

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
        from .checkpoint.formats import native

        given = self.quantization_config.to_dict()
        self.stored = given if self.pre_quantized else None
        if self.stored:
            native.check("the checkpoint", given)
        keys = {} if self.stored else {key: value for key, value in given.items() if key != "quant_method"}
        self.whole = keys if BLOCK in keys else {BLOCK: keys}
        checked_block(self.whole)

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
        from .checkpoint.conversion import Conversion
        from .checkpoint.reader import Checkpoint

        if not kwargs.get("checkpoint_files"):
            raise ValueError(
                "narrowcast reads weights from files; load the state dict, then narrowcast.inject"
            )
        for name, source in model.all_tied_weights_keys.items():  # transformers ties only after loading
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, model.get_parameter_or_buffer(source))
        with torch.device("cpu"):  # planning tries out some layers
            checkpoint = Checkpoint(model.config.name_or_path, kwargs["checkpoint_files"])
            self.conversion = Conversion(model, checkpoint, self.stored, may_lack=NEW_HEADS)
            self.conversion.untie_what_differs()
            self.whole = keeping_packed(self.conversion, self.whole)
            plan = make_plan(model, checked_block(self.whole), target_of(model, self.whole))

        self.hidden = [site for step in plan.steps for site in step.sites]
        for site in self.hidden:
            blank = site.module.get_parameter(site.attribute)
            vars(blank)["_is_hf_initialized"] = True
            vars(site.module)[site.attribute], site.module._parameters[site.attribute] = blank, None
        self.ignored = model._keys_to_ignore_on_load_unexpected
        ours = (re.escape(site.name) + "(_codes|_scales|_layout)?$" for site in self.hidden)
        model._keys_to_ignore_on_load_unexpected = {*(self.ignored or ()), *ours}

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        """Leaves the model as `narrowcast.from_pretrained` would, with no mark of transformers' on it."""
        from .checkpoint.meta import take_quantization

        self.remove_quantization_config(model)
        take_quantization(model.config)
        model._keys_to_ignore_on_load_unexpected = self.ignored
        for site in self.hidden:
            site.module._parameters[site.attribute] = vars(site.module).pop(site.attribute)
        inject_from(model, self.whole, partial(map, partial(load_weight, model, self.conversion)))
        return model if self.device is None else model.to(self.device)
