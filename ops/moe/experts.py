"""A layer of experts in steps that autograd can follow. It takes any gate, any weights, and adapters."""

import torch

from ..gemm import (
    Activation,
    Projection,
    TrainedWeight,
    activate,
    dense_grouped_gemm,
    fp8_train,
    grouped_gemm,
    low_rank_matmul,
    packed,
)
from .permute import combine, sort_by_expert, spread


def run(
    x: torch.Tensor,
    up: Projection,
    down: Projection,
    gate: Activation,
    expert_ids: torch.Tensor,
    routing_weights: torch.Tensor,
) -> torch.Tensor:
    """`x` has a row for each token, or for each slot."""
    slots = expert_ids if x.shape[0] == expert_ids.shape[0] else expert_ids.reshape(-1, 1)
    sizes, _, row_of_slot = routes = sort_by_expert(slots, up.weight.shape[0])
    hidden = activate(gate, project(up, spread(x, routes), sizes))
    if hidden.shape[-1] != down.weight.shape[2]:
        raise ValueError(
            f"the gate makes {hidden.shape[-1]} values of gate_up's {up.weight.shape[1]} outputs, "
            f"but down takes {down.weight.shape[2]}"
        )
    return combine(project(down, hidden, sizes), row_of_slot.view(expert_ids.shape), routing_weights)


def project(projection: Projection, x: torch.Tensor, group_sizes: torch.Tensor) -> torch.Tensor:
    weight, bias, (activations, kernel, fast_accum), adapter = projection
    if isinstance(weight, torch.Tensor):
        y = dense_grouped_gemm(x, weight, group_sizes)
    elif isinstance(weight, TrainedWeight):
        y = fp8_train.multiply(x, weight, group_sizes)
    else:
        y = grouped_gemm(
            x, weight, group_sizes, activations=activations, kernel=kernel, fast_accum=fast_accum
        )
    if adapter is not None:
        y = y + low_rank_matmul(x, adapter, group_sizes)
    return y if bias is None else packed.add_bias_by_group(y, bias, group_sizes)
