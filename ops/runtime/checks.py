"""Argument checks that several ops share."""

import difflib
from collections.abc import Iterable

import torch

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)  # in the order of DType in csrc/common/types.h
INDEX_DTYPES = (torch.int32, torch.int64)


def suggestion(given: object, known: Iterable[str]) -> str:
    """The end of an error message about an unknown name."""
    known = list(known)
    if near := difflib.get_close_matches(str(given), known, n=1):
        return f"did you mean {near[0]!r}?"
    return f"choose from {', '.join(known[:12])}{', ...' if len(known) > 12 else ''}"


def check_dtype(name: str, dtype: torch.dtype, allowed: tuple[torch.dtype, ...]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} is {dtype}, but must be one of {', '.join(map(str, allowed))}")


def check_tensor(
    name: str,
    tensor: torch.Tensor,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None = None,
    **axes: int | None,
) -> None:
    """`axes`, if there are any, name each of the tensor's in order, with its size or None for any."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not a {type(tensor).__name__}")
    check_dtype(name, tensor.dtype, dtypes)
    if device is not None:
        check_device(name, tensor.device, device)
    if not axes or tensor.shape == tuple(axes.values()):
        return
    sizes = zip(axes.values(), tensor.shape, strict=False)
    if tensor.ndim != len(axes) or any(needed is not None and needed != size for needed, size in sizes):
        wanted = ", ".join(axis if size is None else f"{size} {axis}" for axis, size in axes.items())
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be [{wanted}]")


def check_device(name: str, given: torch.device, needed: torch.device) -> None:
    if given != needed:
        raise ValueError(
            f"{name} is on {given}, but the quantized tensor is on {needed}; move one with .to()"
        )


def needs_gradient(*tensors: object) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:  # a generator takes twice as long, in every eager call
            if getattr(tensor, "requires_grad", False):
                return True
    return False


def full_precision() -> torch.autocast:
    """Turns autocast off for a reference on the CPU, whose fp32 matmuls it would round."""
    return torch.autocast("cpu", enabled=False)


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether the compiler is tracing `tensor`.

    After Dynamo, only the tensors' class says so: `is_compiling` is true in every thread meanwhile.
    """
    return torch.compiler.is_dynamo_compiling() or type(tensor) not in (torch.Tensor, torch.nn.Parameter)
