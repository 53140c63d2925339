"""What `layer.weight` gives once the weight is quantized."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from .watched import WatchedTensor, Watcher

METADATA = {"shape", "dtype", "device", "ndim", "is_cuda", "is_meta", "requires_grad", "size", "dim", "numel"}
ALIASES = {"data", "detach"}
WRITES = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class WeightProxy(torch.Tensor):
    """A proxy for a packed weight.

    Asking for its shape or dtype is free, computing with it dequantizes, and writing to it is an error.
    """

    read: Callable[[], torch.Tensor]

    @classmethod
    def of(
        cls, read: Callable[[], torch.Tensor], shape: torch.Size, dtype: torch.dtype, device: torch.device
    ) -> "WeightProxy":
        proxy = torch.full((), math.nan, dtype=dtype, device=device).expand(shape).as_subclass(cls)
        proxy.read = read
        return proxy

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in METADATA:
            return super().__torch_function__(function, types, args, kwargs)
        if name in ALIASES:
            return args[0]
        in_place = name in WRITES or (name.endswith("_") and not name.endswith("__"))
        if in_place and isinstance(args[0] if args else kwargs.get("tensor"), cls):
            refuse_write()
        # Any other write, as by `out=` or to a view, would change only the dequantized copy.
        args, kwargs = tree_map_only(
            cls, lambda proxy: WatchedTensor.of(proxy.read(), Watcher(refuse_write)), (args, kwargs or {})
        )
        result = function(*args, **kwargs)
        warnings.warn(
            "a quantized weight is used outside its layer, so it is dequantized each time; "
            "if that is in the forward pass, a null rule for the layer is faster",
            stacklevel=2,
        )
        return result


def refuse_write() -> NoReturn:
    raise RuntimeError(
        "a quantized weight cannot be changed; initialise it before injecting, "
        "and merge adapters by merge_and_unload on a model from narrowcast.get_peft_model"
    )
