"""Patches a library without importing it first: most are optional, and each takes seconds."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Stock = Callable[..., Any]  # a library's own function


def wrap(owner: object, name: str, when: Callable[[Any], bool] | None = None) -> Callable[[Stock], None]:
    """Replaces `owner.name` by the decorated function, which gets the original as its first argument.

    A method is replaced only for the objects that `when` accepts.
    """

    def install(wrapper: Callable[..., Any]) -> None:
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            applies = when is None or when(args[0])
            return wrapper(stock, *args, **kwargs) if applies else stock(*args, **kwargs)

        setattr(owner, name, patched)

    return install


@contextmanager
def assigned(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def import_after(library: str, ours: str) -> None:
    """Imports the module `ours` as soon as the module `library` has run, which may be now."""
    if sys.modules.get(library):
        importlib.import_module(ours)
    else:
        sys.meta_path.insert(0, _AfterImport(library, ours))


class _AfterImport:
    def __init__(self, library: str, ours: str) -> None:
        self.library, self.ours = library, ours

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name != self.library:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.origin is None:  # a namespace package is only a folder of that name
            return spec
        loader: Any = spec.loader
        run = loader.exec_module

        def run_and_import(module: ModuleType) -> None:
            run(module)
            if module.__name__ == name:  # a loader may serve other modules too
                importlib.import_module(self.ours)

        loader.exec_module = run_and_import
        return spec
