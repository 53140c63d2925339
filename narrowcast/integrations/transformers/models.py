"""Builds a checkpoint's model without its weights, and describes a model for saving."""

import copy
import json
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, initialization
from transformers.core_model_loading import build_glob_alternation
from transformers.dynamic_module_utils import custom_object_save, get_class_from_dynamic_module
from transformers.modeling_utils import set_zero3_state
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

from .hub import Repository

IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


def read_config(repository: Repository, **overrides: Any) -> Any:
    """Reads the model's config.

    `overrides` replace values of config.json, or choose among `IMPLEMENTATIONS`.
    """
    name, folder = repository.name, repository.directory
    if folder and (folder / ADAPTER_CONFIG_NAME).exists() and not (folder / CONFIG_NAME).exists():
        raise ValueError(f"{name} holds an adapter; load its model, then call narrowcast.load_adapter")
    if repository.find(ADAPTER_CONFIG_NAME):  # which transformers would attach
        warnings.warn(f"{name} also holds an adapter; call narrowcast.load_adapter to add it", stacklevel=4)
    chosen = {key: overrides.pop(key) for key in IMPLEMENTATIONS if key in overrides}
    options = repository.hub | {
        "trust_remote_code": repository.trust_remote_code,
        "return_unused_kwargs": True,
    }
    try:
        config, unused = AutoConfig.from_pretrained(name, **options, **overrides)
    except OSError:
        raise
    except Exception as error:  # a config's class may raise anything on a bad value
        raise ValueError(f"cannot use the config.json of {name}: {error}") from error
    if unknown := sorted(overrides.keys() & unused.keys()):
        raise TypeError(
            f"from_pretrained does not take {unknown[0]}, and {type(config).__name__} has no such key; "
            "leave it out"
        )
    for key, value in chosen.items():
        setattr(config, f"_{key}", value)  # which reaches the configs inside it too
    return config


def take_quantization(config: Any) -> Any:
    """Removes the `quantization_config` and returns it. From then on, the layers say how they are stored."""
    found = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())]
    return found[0] or found[1]


def meta_model(
    config: Any, dtype: torch.dtype | None = None, repository: Repository | None = None
) -> PreTrainedModel:
    """The model of the class that the config names, with its state dict on the meta device.

    If no such class is known, it is the causal language model for that config. `dtype` defaults to the one
    that the config names, or else to fp32. The code in `repository` is run only if that is trusted.
    """
    dtype = dtype or config.dtype or torch.float32
    named = (repository and _remote_class(config, repository)) or _local_class(config)
    # While the Trainer's ZeRO-3 config lives, transformers enters zero.Init, unless told that it has.
    with torch.device("meta"), initialization.meta_device_safe_creation_ops(), set_zero3_state():
        model: PreTrainedModel = (
            named._from_config(config, dtype=dtype)
            if named
            else AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
        )

    kept = list(model._get_dtype_plan(dtype))
    in_fp32 = build_glob_alternation(kept)[0] if kept else None
    for name, tensor in model.state_dict(keep_vars=True).items():
        vars(tensor)["_is_hf_initialized"] = True
        if in_fp32 and in_fp32.search(name):
            tensor.data = tensor.data.float()
    # No checkpoint holds these, such as the rotary frequencies; the model computes them.
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()
    model.eval()
    return model


def load_generation_config(model: Any, repository: Repository) -> None:
    if model.can_generate():
        model.adjust_generation_fn(
            generation_config=None,
            from_auto_class=False,
            from_pipeline=None,
            pretrained_model_name_or_path=repository.name,
            trust_remote_code=repository.trust_remote_code,
            **repository.hub,
        )


def without_ignored(model: Any, unused_keys: set[str]) -> set[str]:
    """Drops the keys that the model's class knows its checkpoints to have, and does not need."""
    keys = SimpleNamespace(missing_keys=set(), unexpected_keys=unused_keys)
    model._adjust_missing_and_unexpected_keys(keys)
    return set(keys.unexpected_keys)


def saved_config(model: Any) -> tuple[dict[str, Any], dict[str, bytes]]:
    """What config.json would hold, and the other files that the model needs, by their names."""
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    with tempfile.TemporaryDirectory() as folder:
        if model.can_generate():  # its config's save_pretrained refuses settings that many checkpoints have
            path = Path(folder, GENERATION_CONFIG_NAME)
            model.generation_config.to_json_file(path, keys_to_pop=["compile_config"])
        for custom in (model, config):
            if custom._auto_class is not None:
                custom_object_save(custom, folder, config)
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    return json.loads(config.to_json_string()), files


def _local_class(config: Any) -> Any:
    """One of transformers' own, or else one that this program has defined."""
    for name in config.architectures or ():
        getattr(transformers, name, None)  # imports it
        known = [
            each
            for each in _subclasses(PreTrainedModel)
            if each.__name__ == name and each.config_class is type(config)
        ]
        if known:
            return next((each for each in known if not each.is_custom_code()), known[-1])
    return None


def _subclasses(base: type[Any]) -> Iterator[Any]:
    for each in base.__subclasses__():
        if not each.__module__.startswith("transformers_modules."):  # code from a checkpoint
            yield each
            yield from _subclasses(each)


def _remote_class(config: Any, repository: Repository) -> Any:
    references = getattr(config, "auto_map", {}) if repository.trust_remote_code else {}
    models = {auto: reference for auto, reference in references.items() if auto.startswith("AutoModel")}
    named = (auto for auto in models if models[auto].rpartition(".")[2] in (config.architectures or ()))
    auto = next(named, AutoModelForCausalLM.__name__)
    if auto not in models:
        return None
    found: Any = get_class_from_dynamic_module(models[auto], repository.name, **repository.hub)
    found.register_for_auto_class(auto)  # so that a save takes the code along
    return add_generation_mixin_to_remote_model(found)
