import pytest
import torch
from torch import nn

import narrowcast
from narrowcast import ops
from support import exact, relative_error


def injected_and_usual(device, format, group_size):
    layer = nn.Linear(256, 64, device=device)
    weight = nn.init.normal_(layer.weight).detach()
    narrowcast.inject(layer, {"narrowcast": {"weights": format, "group_size": group_size}})
    return weight, exact(layer.quantized("weight")), exact(ops.quantize(weight, format, group_size))


@pytest.mark.parametrize(("format", "group_size"), [("fp8", "row"), ("fp6_e2m3", None), ("fp6_e2m3", "row")])
def test_injection_beats_the_usual_scales_where_it_searches(device, format, group_size):
    weight, injected, usual = injected_and_usual(device, format, group_size)
    assert relative_error(injected, weight) < 0.98 * relative_error(usual, weight)


@pytest.mark.parametrize(
    ("format", "group_size"),
    [("fp8", 128), ("fp8_e5m2", None), ("fp6", None), ("int4", None), ("fp4", None), ("fp6_e2m3", "tensor")],
    ids=str,
)
def test_elsewhere_injection_equals_quantize(device, format, group_size):
    _, injected, usual = injected_and_usual(device, format, group_size)
    assert torch.equal(injected, usual)
