"""DeepSpeed's marks on the parameters of `deepspeed.moe`'s experts.

It takes a parameter without them to be the same on every rank: the first rank's overwrites the others', and
their gradients are averaged.
"""

from collections.abc import Iterable

from torch import nn

MARKS = ("allreduce", "group_name")


def copy_marks(original: nn.Parameter, others: Iterable[nn.Parameter]) -> None:
    marks = {key: value for key, value in vars(original).items() if key in MARKS}
    for parameter in others:
        vars(parameter).update(marks)


def mark_adapters(model: nn.Module) -> None:
    """Gives each of PEFT's adapters the marks of the layer that it wraps."""
    for module in model.modules():
        base = module._modules.get("base_layer")
        if base is not None and (original := next(base.parameters(), None)) is not None:
            copy_marks(original, module.parameters())
