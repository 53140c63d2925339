import itertools

import pytest
import torch
import torch.nn.functional as F

from narrowcast import ops
from narrowcast.module_inject.planning import make_plan
from narrowcast.module_inject.quantizers import CANDIDATES, Option, choose, measure_divergences
from narrowcast.module_inject.settings import Settings
from support import assert_unchanged, snapshot, tiny_model


@torch.no_grad()
def test_the_estimate_is_near_the_divergence_from_quantizing_one_weight(device):
    model = tiny_model("mixtral", torch.float32, num_experts_per_tok=4).to(device)  # no token changes experts
    tokens, before = torch.randint(128, (16, 32), device=device), snapshot(model)
    settings = Settings.parse({"narrowcast": {"weights": "int4", "rules": {"lm_head": {}}}})
    estimates = measure_divergences(make_plan(model, settings), tokens)
    assert_unchanged(model, before)
    assert len(estimates) == 13 and all(parameter.grad is None for parameter in model.parameters())

    expected = model(tokens).logits.flatten(0, 1).log_softmax(-1)
    for name, index in itertools.product(estimates, (0, -1)):
        q = ops.quantize(model.get_parameter(name), CANDIDATES[index].weights, CANDIDATES[index].group_size)
        logits = torch.func.functional_call(model, {name: ops.dequantize(q, torch.float32)}, (tokens,)).logits
        given = logits.flatten(0, 1).log_softmax(-1)
        divergence = F.kl_div(given, expected, reduction="batchmean", log_target=True).item()
        assert estimates[name][index] == pytest.approx(divergence, rel=0.5), name


@pytest.mark.parametrize(
    ("size", "expected"), [(110, (0, 0)), (113, (0, 2)), (130, (0, 3)), (163, (1, 2)), (999, (1, 3))]
)
def test_bytes_go_where_they_gain_most(size, expected):
    options = {
        "large": [Option(100, 9.0), Option(150, 1.0), Option(200, 2.0)],
        "small": [Option(10, 3.0), Option(12, 3.5), Option(13, 1.0), Option(20, 0.5)],
    }
    assert tuple(choose(options, size).values()) == expected
