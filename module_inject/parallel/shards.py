"""What a module records of how it is split, and how its tensors are made whole again."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import nn

from ...ops import QuantizedTensor
from ...ops.quant import Slicing
from ..layers import CODES, PERM, SCALES, QuantizedLayer, packed_tensors
from .group import Group

CUT = "narrowcast_cut"  # on a module of which this rank holds a part


class Style(Enum):
    """What a layer exchanges. The first four are the styles of transformers' plans."""

    COLWISE = auto()  # nothing: its outputs are the inputs of a rowwise layer
    COLWISE_GATHER_OUTPUT = auto()
    ROWWISE = auto()  # an all-reduce
    ROWWISE_SPLIT_INPUT = auto()
    GATHER_INPUT_AND_OUTPUT = auto()  # colwise, for a rowwise layer whose inputs are in activation order
    EXPERTS_BY_INDEX = auto()  # an all-reduce
    EXPERTS_BY_INTERMEDIATE = auto()  # an all-reduce
    EXPERT_PARALLEL = auto()  # tokens, by two all-to-alls


@dataclass(frozen=True)
class Cut:
    """How one module is split."""

    # By the original parameter's name; a packed weight's axes are as stored. None is for a bias that is
    # added before an all-reduce, which the first rank keeps while the others hold zeros.
    slicings: Mapping[str, Slicing | None]
    style: Style | None = None  # if it is a layer that multiplies
    attributes: Mapping[str, int] = field(default_factory=dict)  # such as the number of heads on a rank
    group: Any = None  # the `Group`, once the cut has been made


def cut_of(module: nn.Module) -> Cut | None:
    cut: Cut | None = vars(module).get(CUT)
    return cut


def shard_index(slicing: Slicing, group: Group) -> int:
    """This rank's shard. Where there are fewer shards than ranks, as of KV heads, neighbours share one."""
    return group.rank * slicing.count // group.size


def shard_keys(model: nn.Module) -> set[str]:
    """The keys of the state dict whose values differ between the ranks."""
    return {
        f"{path}.{name}".removeprefix(".")
        for path, module in model.named_modules(remove_duplicate=False)
        for name in _held_names(module)
    }


def mark_shards(model: nn.Module) -> None:
    """Marks the shards as DeepSpeed marks experts, or it would overwrite them with the first rank's."""
    for module in model.modules():
        for name in _held_names(module):
            vars(module._parameters[name]).update(allreduce=False, group_name=vars(module)[CUT].group.name)


def whole_weight_shape(layer: QuantizedLayer, name: str) -> torch.Size:
    """The stored shape of a packed weight, as one process would hold it."""
    shape, cut = layer.storage[name].shape, cut_of(layer)
    return slicing.whole_shape(shape) if cut and (slicing := cut.slicings.get(name)) else shape


def gather(module: nn.Module, prefix: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A module's `tensors`, whose keys start with `prefix`, made whole. Every rank must make the call."""
    result, cut = dict(tensors), cut_of(module)
    for name, slicing in cut.slicings.items() if cut else ():
        key, group = prefix + name, vars(module)[CUT].group
        if key in tensors:
            shards = _from_each_rank(tensors[key], group)
            result[key] = slicing.join(shards[:: group.size // slicing.count]) if slicing else shards[0]
        elif slicing and isinstance(module, QuantizedLayer) and key + CODES in tensors:
            own = module.quantized(name, {k.removeprefix(prefix): t for k, t in tensors.items()})
            whole = slicing.join_quantized(_packed_from_each_rank(own, group)[:: group.size // slicing.count])
            result |= {key + suffix: tensor for suffix, tensor in packed_tensors(whole).items()}
    return result


def _held_names(module: nn.Module) -> list[str]:
    cut = cut_of(module)
    names = (name + suffix for name in (cut.slicings if cut else ()) for suffix in ("", CODES, SCALES, PERM))
    return [name for name in names if module._parameters.get(name) is not None]


def _from_each_rank(tensor: torch.Tensor, group: Group) -> list[torch.Tensor]:
    return list(group.all_gather(tensor.detach().to(group.device)).cpu())


def _packed_from_each_rank(q: QuantizedTensor, group: Group) -> list[QuantizedTensor]:
    fields: dict[str, Any] = {
        name: _from_each_rank(value, group) for name, value in vars(q).items() if torch.is_tensor(value)
    }
    return [replace(q, **{name: each[rank] for name, each in fields.items()}) for rank in range(group.size)]
