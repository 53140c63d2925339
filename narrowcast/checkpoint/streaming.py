"""Saves a model while the pipeline is loading it, so that only a layer and a shard are in memory."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.utils.hub import list_repo_templates

from ..module_inject.planning import Plan, stored_view
from . import saving
from .directory import Directory
from .formats.base import Encoder
from .source import TOKENIZER_FILES, Source
from .writer import Writer

PROCESSOR_FILES = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "normalizer.json", "source.spm", "target.spm"),
)
TEMPLATES = "additional_chat_templates"


class LayerWriter:
    """The pipeline's sink: it writes each layer, and then frees it."""

    def __init__(self, plan: Plan, encoder: type[Encoder], directory: Directory, source: Source) -> None:
        """The tokenizer and the processors are copied from `source`."""
        model: Any = plan.model
        weights = {
            site.name: (step.scheme, stored_view(site).shape) for step in plan.steps for site in step.sites
        }
        self._encoder = encoder(model, weights)
        config, files = saving.describe(model, self._encoder.quantization_config())
        self.writer = Writer(directory, config, _companions(source) | files, saving.SHARD_BYTES)
        self._done = saving.unsaved_keys(model)
        self._prefixes = defaultdict(list)  # a module may be in the model twice
        for path, module in model.named_modules(remove_duplicate=False):
            self._prefixes[module].append(path and f"{path}.")
        self._blanks = (
            WeakTensorKeyDictionary()
        )  # tied weights share one, so that the report counts them once

    def add(self, layer: nn.Module) -> None:
        for module in layer.modules():
            for prefix in self._prefixes.pop(module, ()):
                state = {k: t for k, t in module.state_dict(prefix=prefix).items() if k not in self._done}
                self._done.update(state)
                for own in saving.by_module(state):
                    self.writer.add(self._encoder.encode(own))
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                if not parameter.is_meta:
                    blank = nn.Parameter(torch.empty_like(parameter, device="meta"), False)
                    setattr(module, name, self._blanks.setdefault(parameter, blank))


def _companions(source: Source) -> dict[str, bytes]:
    """The tokenizer's and the processors' files, by their names."""
    if source.directory:
        templates = [path.stem for path in (source.directory / TEMPLATES).glob("*.jinja")]
    else:
        templates = list_repo_templates(source.name, local_files_only=False, revision=source.hub["revision"])
    files = (
        *TOKENIZER_FILES,
        *PROCESSOR_FILES,
        *(f"{TEMPLATES}/{name.removesuffix('.jinja')}.jinja" for name in templates),
    )
    return {file: Path(path).read_bytes() for file in files if (path := source.find(file))}
