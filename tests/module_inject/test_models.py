import copy
import pickle
import warnings

import peft
import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import narrowcast
from support import FAMILIES, load_rounded_weights, quantized_names, relative_error, tiny_model

FP8 = {"narrowcast": {"weights": "fp8"}}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("rules", [{}, {"re:.*gate_up_proj": None}], ids=["all", "down only"])
@pytest.mark.parametrize("gradients", [False, True], ids=["fused", "with gradients"])
def test_a_model_equals_its_stock_self_with_the_rounded_weights(device, family, rules, gradients):
    stock = tiny_model(family, torch.float32).to(device)
    stock.set_experts_implementation("eager")
    model = copy.deepcopy(stock)
    narrowcast.inject(model, {"narrowcast": {"weights": "fp6", "group_size": 16, "rules": rules}})

    projections = {
        name for name, p in stock.named_parameters() if "_proj" in name and p.ndim > 1 and "bias" not in name
    }
    assert quantized_names(model) == {name for name in projections if not (rules and "gate_up" in name)}
    tokens = torch.randint(128, (2, 9), device=device)
    with torch.set_grad_enabled(gradients):
        logits = model(tokens).logits
    assert relative_error(logits, load_rounded_weights(stock, model)(tokens).logits) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_experts_in_bf16_stay_within_fp8_rounding_of_the_originals(device, family):
    model = tiny_model(family).to(device)
    name, experts = next(
        (name, module) for name, module in model.named_modules() if name.endswith(".experts")
    )
    stock, calls = copy.deepcopy(experts), []
    experts.register_forward_hook(lambda _, inputs, output: calls.append((inputs, output.clone())))

    report = narrowcast.inject(model, FP8)
    model(torch.randint(128, (2, 40), device=device))

    [(inputs, output)] = calls
    if family == "llama4_text":  # whose own experts take every token, scaled by its score
        x, ids, weights = inputs
        scores = x.new_zeros(len(x), 4).scatter(1, ids, weights)
        expected = stock((scores.T[..., None] * x).flatten(0, 1)).view(4, *x.shape).sum(0)
    else:
        expected = stock(*inputs)
    assert 0.01 < relative_error(output, expected) < 0.08
    assert not any("not fused" in row.note for row in report.layers)
    hopper = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    assert all(
        (row.kernel == "fp8_wgmma") == hopper
        for row in report.layers
        if row.name.startswith(name) and row.scheme
    )


@pytest.mark.parametrize(
    "change",
    [
        nn.Module.half,
        nn.Module.float,
        lambda model: model.to(torch.bfloat16),
        lambda model: model.type(torch.float32),
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: narrowcast.inject(model, FP8) and model,
    ],
    ids=["half", "float", "to", "type", "deepcopy", "pickle", "second inject"],
)
def test_codes_and_scales_survive(device, change):
    model = tiny_model().to(device)
    narrowcast.inject(model, FP8)
    packed = {name: p.clone() for name, p in model.named_parameters() if name.endswith(("_codes", "_scales"))}

    model = change(model)

    assert len(packed) == 24
    torch.testing.assert_close({name: model.get_parameter(name) for name in packed}, packed, rtol=0, atol=0)
    assert model.generate(
        torch.tensor([[5, 6]], device=device), max_new_tokens=2, min_new_tokens=2, disable_compile=True
    ).shape == (1, 4)


def test_layers_of_awkward_k_each_get_a_kernel_that_runs_them(device):
    stock = nn.Sequential(
        nn.Linear(2048, 10944), nn.Linear(10944, 576), nn.Linear(576, 100), nn.Linear(100, 8)
    )
    model = copy.deepcopy(stock.to(device, torch.bfloat16))
    report = narrowcast.inject(model, FP8)

    x = torch.randn(5, 2048, device=device, dtype=torch.bfloat16)
    assert relative_error(model(x), stock(x)) < 0.08
    if device == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        assert [row.kernel for row in report.layers] == ["fp8_wgmma"] * 2 + ["dequantize_matmul"] * 2
        assert ["widening_mma runs up to" in row.note for row in report.layers] == [True, True, True, False]


class OwnExperts(nn.Module):
    """Written by a user, with none of transformers' flags."""

    def __init__(self, gate_first):
        super().__init__()
        self.gate_up_proj, self.down_proj = (
            nn.Parameter(torch.randn(3, 32, 24)),
            nn.Parameter(torch.randn(3, 24, 16)),
        )
        self.act_fn, self.gate_first = nn.GELU(), gate_first

    def forward(self, x, ids, weights):
        gate, up = torch.einsum("th,tkoh->tko", x, self.gate_up_proj[ids]).chunk(2, -1)[
            :: 1 if self.gate_first else -1
        ]
        return torch.einsum("tki,tkhi,tk->th", self.act_fn(gate) * up, self.down_proj[ids], weights)


def test_unknown_experts_are_quantized_only_if_they_compute_what_ours_do():
    model = nn.ModuleDict({"usual": OwnExperts(True), "swapped": OwnExperts(False)})
    report = narrowcast.inject(model, FP8)
    assert quantized_names(model) == {"usual.gate_up_proj", "usual.down_proj"}
    assert [row.note for row in report.layers if not row.scheme] == ["its forward is not a gated MLP"] * 2


def test_experts_that_have_no_down_projection_are_left_alone():
    model = nn.Sequential(OwnExperts(True), OwnExperts(True))
    model[1].down_proj = nn.Parameter(torch.randn(2, 24, 16))
    assert "differ in their number" in narrowcast.inject(model, FP8).layers[-1].note


def test_a_model_that_multiplies_by_a_weight_itself_gets_its_values_and_a_warning():
    layer = nn.Linear(16, 4)
    original = layer.weight.detach()
    narrowcast.inject(layer, FP8)
    with warnings.catch_warnings(action="error"):
        assert (layer.half().weight.shape, layer.weight.dtype) == ((4, 16), torch.float16)
    with pytest.warns(UserWarning, match="dequantized each time"):
        assert relative_error(torch.eye(4).half() @ layer.weight, original) < 0.04


WRITES = {
    "an initializer": lambda layer: nn.init.zeros_(layer.weight),
    "an initializer of a view": lambda layer: nn.init.normal_(layer.weight[1]),
    ".data": lambda layer: layer.weight.data.mul_(2),
    "an item": lambda layer: layer.weight.__setitem__(0, 1),
    "a slice of .data": lambda layer: layer.weight.data[:2].zero_(),
    ".data of a view of a view": lambda layer: layer.weight.T.chunk(2)[1].data.add_(1),
    "out=": lambda layer: torch.add(layer.weight, 1, out=layer.weight),
    "out= a view": lambda layer: torch.ones(16, out=layer.weight[0], device=layer.weight.device),
    "inplace=True": lambda layer: nn.functional.relu(layer.weight, inplace=True),
    "foreach": lambda layer: torch._foreach_zero_([layer.weight]),
    "foreach of a view": lambda layer: torch.ops.aten._foreach_mul_.Scalar([layer.weight[1]], 2),
    "an operator": lambda layer: torch.ops.aten.zero_.default(layer.weight),
    "a new tensor": lambda layer: setattr(layer, "weight", torch.ones(4, 16)),
    "a new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(4, 16))),
}


@pytest.mark.filterwarnings("ignore:a quantized weight is used outside")
@pytest.mark.parametrize("write", WRITES)
def test_writing_to_a_quantized_weight_is_an_error(write, device):
    layer = nn.Linear(16, 4, device=device)
    narrowcast.inject(layer, FP8)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), pytest.raises(RuntimeError, match="cannot be changed"):
            WRITES[write](layer)


@pytest.mark.filterwarnings("ignore:a quantized weight is used outside")
def test_a_view_of_a_quantized_weight_can_be_read_and_a_copy_can_be_changed():
    layer, x = nn.Linear(16, 4, bias=False), torch.eye(16, requires_grad=True)
    narrowcast.inject(layer, FP8)
    (x @ layer.weight.T).sum().backward()
    torch.testing.assert_close(x.grad[0], layer(x).sum(1))
    for own in (layer.weight[:2].clone(), copy.deepcopy(layer.weight[:2]), layer.weight[:2] + 0):
        assert type(own) is torch.Tensor and not own.zero_().any()
    with pytest.raises(ValueError, match="read-only"):
        layer.weight[:2].numpy().fill(0)


def test_a_state_dict_loads_under_its_own_scheme_only(device):
    saved, same, other = (nn.Linear(16, 8, device=device) for _ in range(3))
    for layer, format in ((saved, "fp8"), (same, "fp8"), (other, "fp8_e5m2")):
        narrowcast.inject(layer, {"narrowcast": {"weights": format}})
    same.load_state_dict(saved.state_dict())
    x = torch.randn(16, device=device)
    assert torch.equal(same(x), saved(x))
    with pytest.raises(ValueError, match="saved as fp8_e4m3/row, layout 3, but the model holds fp8_e5m2"):
        other.load_state_dict(saved.state_dict())


def test_lora_adapters_stay_trainable_and_are_not_lost_in_a_merge():
    model = tiny_model()
    narrowcast.inject(model, FP8)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    narrowcast.inject(model, FP8)
    tokens = torch.arange(8)[None]
    model(tokens, labels=tokens).loss.backward()
    assert [bool(p.grad.any()) for p in model.parameters() if p.requires_grad] == [True] * 4
    adapted = model(tokens).logits
    with model.disable_adapter():
        plain = model(tokens).logits
    merged = model.merge_and_unload()(tokens).logits
    assert (merged - adapted).norm() < 0.2 * (plain - adapted).norm()


@pytest.mark.parametrize("average", [None, swa_utils.get_ema_multi_avg_fn(0.5)], ids=["swa", "ema"])
def test_a_running_average_leaves_packed_weights_as_they_are(device, average):
    layer, x = nn.Linear(64, 16, device=device), torch.randn(3, 64, device=device)
    narrowcast.inject(layer, FP8)
    averaged, before = swa_utils.AveragedModel(layer, multi_avg_fn=average), layer(x)
    averaged.update_parameters(layer)
    layer.bias.data += 2
    averaged.update_parameters(layer)
    assert torch.equal(averaged.module.weight_scales, layer.weight_scales)
    torch.testing.assert_close(averaged(x), before + 1)


def test_autocast_sets_a_layers_dtype(device):
    layer = nn.Linear(16, 8, device=device)
    narrowcast.inject(layer, FP8)
    with torch.autocast(device, torch.bfloat16):
        assert layer(torch.ones(16, device=device)).dtype == torch.bfloat16
