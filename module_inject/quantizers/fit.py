"""Chooses each weight's format to fit a size, by its effect on a language model's predictions.

Rounding errors are close to independent, so to second order the KL divergence that they cause is half the sum
of each squared error times its weight's Fisher information. That is the squared gradient of the
log-probability of tokens drawn from the model itself, which one backward pass gives for every weight.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ... import ops
from ..config import Scheme
from ..planning import Plan, Site, Step
from .replay import Batch, model_inputs
from .streamed import Reader, StreamedModel

# From the smallest up. All have the fast kernels.
CANDIDATES = [
    Scheme(weights=format, group_size=group_size)
    for format, group_size in (
        ("int4", 128),
        ("int4", 64),
        ("fp4", 32),
        ("int4", 32),
        ("fp6_e2m3", 64),
        ("fp8", "row"),
    )
]
CHUNK_VALUES, GPU_CHUNK_VALUES = 1 << 20, 1 << 26


class Option(NamedTuple):
    bytes: int
    divergence: float


def measure_divergences(plan: Plan, batch: Batch, read: Reader | None = None) -> dict[str, list[float]]:
    """For each weight and each of `CANDIDATES`, the divergence if that alone were rounded to nearest.

    It is in nats a token. A layer's weights are read once for each direction, and not kept.
    """
    streamed = StreamedModel(plan, read)
    totals = {step.site.name: torch.zeros(len(CANDIDATES), device=plan.device) for step in plan.steps}

    def add(site: Site, weight: torch.Tensor) -> None:
        assert weight.grad is not None
        totals[site.name] += _weighted_errors(
            site.stored_view(weight.detach()), site.stored_view(weight.grad)
        )
        weight.grad = None

    def watch(steps: list[Step]) -> None:
        for site in (step.site for step in steps):
            weight = site.parameter.requires_grad_()
            weight.register_post_accumulate_grad_hook(partial(add, site))

    watch(streamed.steps_in(streamed.rest))
    args, kwargs = model_inputs(batch, plan.device)
    with (
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.MATH),  # the others' gradients vary from run to run on a GPU
        streamed.loading_on_demand(lambda layer: watch(streamed.steps_in(layer.modules()))),
    ):
        logits = streamed.model(*args, **kwargs).logits.flatten(0, -2)
        logits.backward(_gradient_of_drawn_tokens(logits.detach()))
    if not all(total.isfinite().all() for total in totals.values()):
        raise ValueError("the model's gradients are not finite, so no formats can be chosen; load it in bf16")
    return {name: (total / (2 * len(logits))).tolist() for name, total in totals.items()}


def _gradient_of_drawn_tokens(logits: torch.Tensor) -> torch.Tensor:
    """The gradient, by `logits`, of the loss of a token drawn from each row."""
    generator = torch.Generator(logits.device).manual_seed(0)
    gradient = torch.empty_like(logits)
    for rows, result in zip(logits.split(256), gradient.split(256), strict=True):
        probabilities = rows.float().softmax(-1).nan_to_num_(1.0)
        drawn = probabilities.multinomial(1, generator=generator)
        result.copy_(probabilities.scatter_(1, drawn, probabilities.gather(1, drawn) - 1))
    return gradient


def _weighted_errors(weight: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """For each of `CANDIDATES`, the sum of (error x gradient)^2."""
    rows = max((GPU_CHUNK_VALUES if weight.is_cuda else CHUNK_VALUES) // weight.shape[-1], 1)
    sums = torch.zeros(len(CANDIDATES), device=weight.device)
    for values, slopes in zip(*(t.flatten(0, -2).split(rows) for t in (weight, gradient)), strict=True):
        for i, scheme in enumerate(CANDIDATES):
            q = ops.quantize(values, scheme.weights, scheme.group_size)
            sums[i] += ops.dequantize(q, torch.float32).sub_(values).mul_(slopes).square_().sum()
    return sums


def choose(options: Mapping[str, Sequence[Option]], max_bytes: int) -> dict[str, int]:
    """The index of an option for each weight, for a small sum of divergences. The smallest must fit.

    From those, it keeps making the change that gains most for each added byte, among those that still fit.
    """
    chosen = {name: each.index(min(each)) for name, each in options.items()}
    spare = max_bytes - sum(options[name][index].bytes for name, index in chosen.items())
    while True:
        changes = [
            ((now.divergence - option.divergence) / max(option.bytes - now.bytes, 1), name, index)
            for name, each in options.items()
            for now in [each[chosen[name]]]
            for index, option in enumerate(each)
            if option.divergence < now.divergence and option.bytes - now.bytes <= spare
        ]
        if not changes:
            return chosen
        _, name, index = max(changes)
        spare -= options[name][index].bytes - options[name][chosen[name]].bytes
        chosen[name] = index
