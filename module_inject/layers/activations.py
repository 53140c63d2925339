"""Finds which of the kernels' gated activations a model's own is, by trying it out."""

import itertools
import math

import torch
from torch import nn

from ...ops.gemm import POLYNOMIALS, Activation, GatedActivation


def recognise_activation(experts: nn.Module, own: Activation, width: int) -> GatedActivation | None:
    """The kernels' activation that equals `own`, if there is one.

    Its slope and its limit must be among the numbers that `experts` holds.
    """
    # An activation may depend on any tensor but the weights and their biases, and that may change.
    tensors = (name for name, _ in (*experts.named_parameters(), *experts.named_buffers()))
    if width % 2 or any("_proj" not in name for name in tensors):
        return None
    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-1, 4, 16, dtype=torch.float32, device="cpu")[
        :, None
    ]  # up to where any clamp shows
    probe = torch.randn(16, width, generator=generator, dtype=torch.float32, device="cpu") * sizes
    try:
        expected = own(probe.clone())
    except Exception:  # whatever it needs, it is more than its input
        return None
    numbers = {float(value) for value in vars(experts).values() if type(value) in (int, float) and value > 0}
    for interleaved, function, shift in itertools.product((False, True), POLYNOMIALS, (0.0, 1.0)):
        slopes = [1.0, *sorted(numbers)] if function == "silu" else [1.0]
        for alpha, limit in itertools.product(slopes, [math.inf, *sorted(numbers)]):
            candidate = GatedActivation(function, alpha, limit, shift, interleaved)
            given = candidate(probe)
            if given.shape == expected.shape and torch.allclose(
                given, expected.float(), rtol=1e-5, atol=1e-5
            ):
                return candidate
    return None
