"""transformers' renamings and conversions between a checkpoint's tensors and a model's."""

from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, WeightConverter


def only_stacks(converter: WeightConverter) -> bool:
    """Whether it stacks the experts, and at most puts the gate's rows before the others."""
    steps = [(type(operation), getattr(operation, "dim", None)) for operation in converter.operations]
    return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


def only_transposes(converter: WeightConverter) -> bool:
    """Whether it transposes a stack of experts if its shape calls for that, and does no more."""
    first, *others = converter.operations
    return (
        isinstance(first, Transpose)
        and not others
        and first.check_dims
        and {first.dim0, first.dim1} == {1, 2}
    )
