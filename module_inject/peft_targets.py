"""PEFT looks for `target_parameters` among a module's parameters, where a quantized weight no longer is."""

import inspect
from collections.abc import Iterable, Iterator

from torch import nn

from .storage import StoringModule


def targeted(model: nn.Module, targets: Iterable[str]) -> Iterator[tuple[str, StoringModule, str]]:
    """What they name in quantized layers, by PEFT's rule: its full name, its layer and its name there."""
    endings = tuple(f".{target}" for target in targets)
    for path, layer in model.named_modules():
        if isinstance(layer, StoringModule):
            for name in (*layer.storage, *layer._parameters):
                if (full_name := f".{path}.{name}".replace(".base_layer", "")).endswith(endings):
                    yield full_name[1:], layer, name


def stop_stock_peft() -> None:
    """Stock PEFT would skip those weights in silence, and train the rest.

    It has no hook for a layer to object by. But its search asks each module for `parametrizations`, and the
    layer's `__getattr__` then calls this.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name in ("stop_stock_peft", "__getattr__"):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "_inject_parameters":
        return
    model, config = frame.f_locals["model"], frame.f_locals["peft_config"]
    for full_name, layer, _ in targeted(model, config.target_parameters):
        if not layer.storage.keys() <= layer._parameters.keys():  # as `weights_on_show` makes them
            raise ValueError(
                f"PEFT by itself cannot adapt {full_name}, whose layer is quantized; "
                "use narrowcast.get_peft_model or narrowcast.load_adapter"
            )
