"""A layer of experts in steps that autograd can follow. It takes any gate, and unquantized weights."""

import torch

from . import product
from .dequantized_gemm import unquantized_grouped_gemm
from .gates import AnyGate
from .gemm import grouped_gemm
from .problem import Projection
from .routing import combine, sort_by_expert


def run(
    x: torch.Tensor,
    up: Projection,
    down: Projection,
    gate: AnyGate,
    expert_ids: torch.Tensor,
    routing_weights: torch.Tensor,
) -> torch.Tensor:
    """`x` has a row for each token, or for each slot."""
    slots = expert_ids if x.shape[0] == expert_ids.shape[0] else expert_ids.reshape(-1, 1)
    sizes, token_of_row, row_of_slot = sort_by_expert(slots, up.weight.shape[0])
    hidden = gate(project(up, x.index_select(0, token_of_row), sizes))
    if hidden.shape[-1] != down.weight.shape[2]:
        raise ValueError(
            f"the gate makes {hidden.shape[-1]} values of gate_up's {up.weight.shape[1]} outputs, "
            f"but down takes {down.weight.shape[2]}"
        )
    return combine(project(down, hidden, sizes), row_of_slot.view(expert_ids.shape), routing_weights)


def project(projection: Projection, x: torch.Tensor, group_sizes: torch.Tensor) -> torch.Tensor:
    weight, bias, (activations, kernel, fast_accum) = projection
    if isinstance(weight, torch.Tensor):
        y = unquantized_grouped_gemm(x, weight, group_sizes)
    else:
        y = grouped_gemm(
            x, weight, group_sizes, activations=activations, kernel=kernel, fast_accum=fast_accum
        )
    return y if bias is None else product.add_bias_by_group(y, bias, group_sizes)
