"""What injection reads from transformers' models: their experts' weights, flags and gated activation."""

import copy

import pytest
import torch

import narrowcast
from support import FAMILIES, load_rounded_weights, quantized_names, relative_error, tiny_model

TOKENS = torch.arange(3, 39).view(2, 18)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_every_projection_is_found_and_fused_and_computes_what_the_models_own_does(family):
    stock = tiny_model(family, torch.float32)
    stock.set_experts_implementation("eager")
    model = copy.deepcopy(stock)
    report = narrowcast.inject(model, {"narrowcast": {"weights": "fp6"}})
    matrices = {name for name, p in stock.named_parameters() if p.ndim > 1 and "bias" not in name}
    assert quantized_names(model) == {name for name in matrices if "_proj" in name}
    assert not any("not fused" in row.note for row in report.layers)
    assert relative_error(model(TOKENS).logits, load_rounded_weights(stock, model)(TOKENS).logits) < 1e-4


@pytest.mark.parametrize(("family", "transposed"), [("qwen3_moe", False), ("gpt_oss", True)])
def test_experts_describe_themselves(family, transposed):
    experts = tiny_model(family).model.layers[0].mlp.experts
    assert experts.has_gate and experts.is_transposed == transposed != experts.is_concatenated
    assert experts._apply_gate(torch.ones(3, 8)).shape == (3, 4)
