"""Makes transformers' `from_pretrained` quantize as the DeepSpeed config says, if that is known by then."""

from typing import Any

from transformers import modeling_utils
from transformers.integrations.deepspeed import deepspeed_config, is_deepspeed_zero3_enabled

from ...module_inject.config import BLOCK
from ...module_inject.settings import Settings
from .. import script
from ..patching import Stock, wrap


@wrap(modeling_utils, "get_hf_quantizer")
def _get_quantizer(stock: Stock, config: Any, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
    if quantization_config is None and (known := _packing_config()) and not _is_quantized(config):
        from .quantizer import NarrowcastConfig  # transformers may be importing that as it imports this

        quantization_config = NarrowcastConfig(quant_method=BLOCK, **known)
    return stock(config, quantization_config, *args, **kwargs)


def _packing_config() -> dict[str, Any] | None:
    config: dict[str, Any] | None = deepspeed_config()
    if script.current is not None:
        config = config or script.current.config
    elif not is_deepspeed_zero3_enabled():  # which would shard the model before its engine could quantize it
        return None
    if config is None or BLOCK not in config:
        return None
    block = Settings.parse(config).block
    return config if block.changes_weights and block.training != "fp8" else None


def _is_quantized(config: Any) -> bool:
    return any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
