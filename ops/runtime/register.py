"""Registers an op with autograd and torch.compile.

PyTorch's dispatcher takes longer than a small GEMM, so only a traced call goes through it. The dispatcher
knows only tensors and scalars, so a dataclass or a named tuple is then passed field by field.
"""

import ast
import inspect
import operator
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar, get_args

import torch

from .checks import is_traced, needs_gradient

Result = TypeVar("Result")


def register_op(
    name: str,
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    backward: Callable[..., tuple[torch.Tensor | None, ...]] | None = None,
    mutates: tuple[str, ...] = (),
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Decorates a function of annotated, positional arguments. Those that get gradients come first.

    `fake(*arguments)` makes an empty result, `save(ctx, *arguments)` keeps what the backward pass needs, and
    `backward(ctx, gradient)` returns the gradients of the first arguments. `mutates` names the tensors that
    the op writes to, a field as `argument_field`.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        signature = inspect.signature(function)
        kinds = {key: parameter.annotation for key, parameter in signature.parameters.items()}
        leaves = [(i, *leaf) for i, (key, kind) in enumerate(kinds.items()) for leaf in _leaves((key,), kind)]
        paths = [(i, path[1:], _is_text(kind)) for i, path, kind in leaves]

        def rebuild(flat: tuple[Any, ...]) -> list[Any]:
            remaining = iter(flat)
            return [_rebuild(kind, remaining) for kind in kinds.values()]

        def of_leaves(*flat: Any) -> Result:
            return function(*rebuild(flat))

        of_leaves.__signature__ = signature.replace(parameters=[_parameter(*leaf[1:]) for leaf in leaves])  # type: ignore[attr-defined]
        op = torch.library.custom_op(f"narrowcast::{name}", of_leaves, mutates_args=mutates)
        op.register_fake(lambda *flat: fake(*rebuild(flat)))
        eager: Any = None
        if save and backward:

            def forward(ctx: Any, *arguments: Any) -> Result:
                save(ctx, *arguments)
                return function(*arguments)

            def gradients(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
                first = backward(ctx, gradient)
                return first + (None,) * (len(ctx.needs_input_grad) - len(first))

            op.register_autograd(
                gradients, setup_context=lambda ctx, inputs, output: save(ctx, *rebuild(inputs))
            )
            methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
            eager = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)

        def call(*arguments: Any) -> Any:
            if isinstance(arguments[0], torch.Tensor) and is_traced(arguments[0]):
                return op(*[_leaf(arguments[i], path, as_text) for i, path, as_text in paths])
            return (eager.apply if eager and needs_gradient(*arguments) else function)(*arguments)

        return call

    return decorate


@cache
def _fields(kind: Any) -> dict[str, Any]:
    """The types of its fields, if it has any."""
    return kind.__annotations__ if hasattr(kind, "__match_args__") else {}


def _is_text(kind: Any) -> bool:
    """Whether it is a union that no schema can state, such as a group size."""
    return str in get_args(kind) and int in get_args(kind)


def _leaves(path: tuple[str, ...], kind: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not (fields := _fields(kind)):
        yield path, kind
    for name, field in fields.items():
        yield from _leaves((*path, name), field)


def _parameter(path: tuple[str, ...], kind: Any) -> inspect.Parameter:
    kind = str if _is_text(kind) else list[int] if kind is torch.Size else kind
    return inspect.Parameter("_".join(path), inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=kind)


def _leaf(value: Any, path: tuple[str, ...], as_text: bool) -> Any:
    for name in path:
        value = getattr(value, name)
    if not as_text:
        return value
    return f"{operator.index(value) if isinstance(value, int) else value}"  # Dynamo may have made it symbolic


def _rebuild(kind: Any, leaves: Iterator[Any]) -> Any:
    if fields := _fields(kind):
        return kind(*(_rebuild(field, leaves) for field in fields.values()))
    leaf = next(leaves)
    if _is_text(kind) and not leaf.isalpha():
        return ast.literal_eval(leaf)
    return torch.Size(leaf) if kind is torch.Size else leaf
