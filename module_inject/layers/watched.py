"""A tensor that reports writes to itself and to its views."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._C import _is_alias_of  # type: ignore[attr-defined]
from torch.utils._pytree import tree_leaves, tree_map_only

COLLECTIVES = {"broadcast", "all_reduce", "reduce", "recv", "irecv", "scatter"}


class Watcher(NamedTuple):
    after_write: Callable[[], None]
    before_use: Callable[[], None] = lambda: None


def _writes_unseen(function: Any) -> bool:
    """Whether it may write to its first argument and leave the version counter as it is."""
    name: str = function.__name__.partition(".")[0]
    if name.startswith(("_foreach_", "_fused_", "_amp_foreach_")):  # on a GPU, one kernel for a whole list
        return name.endswith("_")
    return name in COLLECTIVES and "distributed" in function.__module__


class WatchedTensor(torch.Tensor):
    """A tensor that reports writes. Its views and its `.data` are watched too. Its copies are plain tensors.

    A write is known by the version counter, so it does not matter which function makes it.
    """

    watcher: Watcher

    @classmethod
    def of(cls, tensor: torch.Tensor, watcher: Watcher) -> "WatchedTensor":
        with torch.inference_mode(False):
            if tensor.is_inference():  # and so has no version counter
                layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                tensor = tensor.new_empty(0).set_(tensor.untyped_storage(), *layout)
            watched = tensor.as_subclass(cls)
        watched.watcher = watcher
        return watched

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            versions = [(t, t._version) for t in tree_leaves((args, kwargs)) if isinstance(t, cls)]
            for tensor, _ in versions:
                tensor.watcher.before_use()
            result = function(*args, **kwargs or {})
            targets = tree_leaves(args[:1]) if _writes_unseen(function) else []
            for tensor, version in versions:
                if tensor._version != version or any(tensor is target for target in targets):
                    tensor.watcher.after_write()
            if function.__name__ in ("numpy", "__array__"):  # nobody would see a write to the array
                result.flags.writeable = result.flags.owndata

            def watch(output: torch.Tensor) -> torch.Tensor:
                base = next((t for t, _ in versions if _is_alias_of(t, output)), None)
                return output if base is None or isinstance(output, cls) else cls.of(output, base.watcher)

            return tree_map_only(torch.Tensor, watch, result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()
