"""Finds which of the kernels' gates a model's own gate is, by trying it out."""

import itertools
import math

import torch
from torch import nn

from ...ops.gemm import POLYNOMIALS, Activation, GatedActivation


def recognise_gate(experts: nn.Module, gate: Activation, features: int) -> GatedActivation | None:
    """Its slope and its limit must be among the numbers that `experts` holds."""
    # A gate may depend on any tensor but the weights and their biases, and that may change.
    tensors = (name for name, _ in (*experts.named_parameters(), *experts.named_buffers()))
    if features % 2 or any("_proj" not in name for name in tensors):
        return None
    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-1, 4, 16, dtype=torch.float32, device="cpu")[
        :, None
    ]  # up to where any clamp shows
    probe = torch.randn(16, features, generator=generator, dtype=torch.float32, device="cpu") * sizes
    try:
        expected = gate(probe.clone())
    except Exception:  # whatever it needs, it is more than its input
        return None
    numbers = {float(value) for value in vars(experts).values() if type(value) in (int, float) and value > 0}
    for interleaved, activation, shift in itertools.product((False, True), POLYNOMIALS, (0.0, 1.0)):
        slopes = [1.0, *sorted(numbers)] if activation == "silu" else [1.0]
        for alpha, limit in itertools.product(slopes, [math.inf, *sorted(numbers)]):
            candidate = GatedActivation(activation, alpha, limit, shift, interleaved)
            given = candidate(probe)
            if given.shape == expected.shape and torch.allclose(
                given, expected.float(), rtol=1e-5, atol=1e-5
            ):
                return candidate
    return None
