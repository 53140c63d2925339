"""The table of checkpoint formats. Reading one rearranges its codes and scales, and changes no value."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import regex

from ..reader import USE_ORIGINAL, Checkpoint
from . import (
    auto_round,
    awq,
    compressed_tensors,
    compressed_tensors_export,
    fp8,
    gptq,
    modelopt,
    mxfp4,
    native,
)
from .base import Encoder, Finder, StoredWeight, Unsupported


class Format(NamedTuple):
    finder: Callable[[Mapping[str, Any]], Finder]  # checks a quantization_config
    encoder: type[Encoder] | None = None
    is_state_dict: bool = False  # its tensors are the model's own, and need none of transformers' conversions


FORMATS = {  # by quant_method
    native.METHOD: Format(native.finder, native.Encoder, is_state_dict=True),
    compressed_tensors.METHOD: Format(compressed_tensors.finder, compressed_tensors_export.Encoder),
    "fp8": Format(fp8.finder),
    "awq": Format(awq.finder),
    "gptq": Format(gptq.finder),
    "auto-round": Format(auto_round.finder),
    modelopt.METHOD: Format(modelopt.finder),
    "mxfp4": Format(mxfp4.finder),
}
# A key by which to know a method whose checkpoints may have no quant_method.
TELLTALE_KEYS = {
    "quant_algo": modelopt.METHOD,
    "producer": modelopt.METHOD,
    "desc_act": "gptq",
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
}


class Quantization:
    """A checkpoint's `quantization_config`. Making one refuses what that alone shows to be unreadable."""

    def __init__(self, name: str, config: Mapping[str, Any]) -> None:
        self._name, method = name, _method_of(config)
        if not method:
            raise self._unreadable("a quantization_config that names no quant_method, as MLX's do")
        if method not in FORMATS:
            raise self._unreadable(f"the method {method!r}, which is none of {', '.join(FORMATS)}")
        self.format = FORMATS[method]
        try:
            self._find = self.format.finder(config)
        except Unsupported as what:
            raise self._unreadable(what) from None
        except (AttributeError, TypeError, regex.error) as error:  # as from a list in place of an object
            raise ValueError(
                f"the quantization_config of {name} is damaged ({error}); fetch config.json again"
            ) from error

    def find_weights(self, checkpoint: Checkpoint) -> dict[str, StoredWeight]:
        """A layer that the checkpoint leaves out has none of the format's tensors, so no list is read."""
        try:
            if found := dict(self._find(checkpoint)):
                return found
        except Unsupported as what:
            raise self._unreadable(what) from None
        raise ValueError(
            f"config.json says that {self._name} is already quantized, but it has no weight in that format; "
            "remove its quantization_config if the weights are unquantized"
        )

    def _unreadable(self, what: object) -> ValueError:
        return ValueError(f"{self._name} is already quantized, with {what}; {USE_ORIGINAL}")


def _method_of(config: Mapping[str, Any]) -> str:
    guess = next((method for key, method in TELLTALE_KEYS.items() if key in config), "")
    return str(config.get("quant_method") or guess).lower().removeprefix("intel/")


def encoder_of(format: str) -> type[Encoder]:
    encoders = {name: each.encoder for name, each in FORMATS.items() if each.encoder}
    if format not in encoders:
        raise ValueError(f"format is {format!r}, but must be {' or '.join(map(repr, encoders))}")
    return encoders[format]
