"""Gives a function its gradient, both as a registered op and as a plain autograd function."""

from collections.abc import Callable
from typing import Any

import torch

from .checks import is_traced, needs_gradient


def differentiable(
    name: str,
    function: Callable[..., torch.Tensor],
    fake: Callable[..., torch.Tensor],
    remember: Callable[..., None],
    backward: Callable[..., Any],
) -> Callable[..., torch.Tensor]:
    """PyTorch's dispatcher takes longer than a small product, so only a traced call goes through it."""
    op = torch.library.custom_op(f"narrowcast::{name}", function, mutates_args=())
    op.register_fake(fake)
    op.register_autograd(backward, setup_context=remember)

    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        remember(ctx, inputs, None)
        return function(*inputs)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    eager: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)

    def call(*inputs: Any) -> torch.Tensor:
        run = op if is_traced(inputs[0]) else eager.apply if needs_gradient(*inputs) else function
        result: torch.Tensor = run(*inputs)
        return result

    return call
