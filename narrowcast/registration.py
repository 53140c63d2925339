"""Registers our quantizer with transformers, without importing that: it is optional, and takes seconds."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

REGISTRY = "transformers.quantizers.auto"


def register_with_transformers() -> None:
    if REGISTRY in sys.modules:
        importlib.import_module(".hf_quantizer", __package__)
    else:
        sys.meta_path.insert(0, _AfterImport())


class _AfterImport:
    """Registers as soon as the registry's module has run."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != REGISTRY or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        run = loader.exec_module

        def run_and_register(module: ModuleType) -> None:
            run(module)
            register_with_transformers()

        loader.exec_module = run_and_register
        return spec
