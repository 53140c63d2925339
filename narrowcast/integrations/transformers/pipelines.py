"""Keeps a pipeline from logging that an inference engine is no kind of model that it supports."""

import copy
from typing import Any

from transformers.pipelines.base import Pipeline

from ..patching import Stock, wrap
from . import EngineConfig


@wrap(Pipeline, "check_model_type", when=lambda pipeline: isinstance(pipeline.model.config, EngineConfig))
def _check_model_type(stock: Stock, pipeline: Any, supported_models: Any) -> None:
    unwrapped = copy.copy(pipeline)
    unwrapped.model = pipeline.model.module
    stock(unwrapped, supported_models)
