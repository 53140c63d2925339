import copy
import pickle

import pytest
import torch
from torch import nn

import narrowcast
from narrowcast import ops
from support import assert_unchanged, exact, snapshot

LAYERS = {  # name: (format, inputs)
    "fp4": ("fp4", 64),
    "fp4_odd": ("fp4", 96),
    "fp6": ("fp6", 128),
    "fp8": ("fp8", 64),
    "fp4_stream": ("fp4", 48),
}


def fresh_model(device="cpu"):
    model = nn.ModuleDict({"plain": nn.LayerNorm(4)})
    nn.init.normal_(model.plain.weight)
    model.update({name: nn.Linear(inputs, 2, bias=False) for name, (_, inputs) in LAYERS.items()})
    rules = {name: {"weights": format} for name, (format, _) in LAYERS.items()}
    narrowcast.inject(model, {"narrowcast": {"rules": rules}})
    return model.to(device)


def assert_same_values(model, other):
    for name in LAYERS:
        assert torch.equal(*(exact(each[name].quantized("weight")) for each in (model, other))), name


def tag(text):
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


@pytest.mark.parametrize("outputs", [1, 5])
@pytest.mark.parametrize(("inputs", "words"), [(32, 1), (64, 1), (96, 3), (128, 2)])
def test_scales_are_held_as_int32_words_that_no_cast_touches(device, outputs, inputs, words):
    layer = nn.Linear(inputs, outputs, bias=False, device=device)
    expected = ops.quantize(layer.weight, "fp4")
    [row] = narrowcast.inject(layer, {"narrowcast": {"weights": "fp4"}}).layers

    scales = layer.half().quantized("weight").scales
    torch.testing.assert_close(scales, expected.scales, rtol=0, atol=0)
    assert (layer.weight_scales.dtype, layer.weight_scales.shape) == (torch.int32, (outputs, words))
    assert row.bytes_after == outputs * (inputs // 2 + 4 * words)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_loads_with_its_values_and_names_its_layout(device, assign):
    model, loaded = fresh_model(device), fresh_model(device)
    state = model.state_dict()
    loaded.load_state_dict(state, assign=assign)
    assert_same_values(loaded, model)
    assert torch.equal(state["fp4.weight_layout"], tag("fp4_e2m1/32, layout 3"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "fp6_e3m2/row, layout 4",
            "layout 4, but the model holds fp6_e3m2/row, layout 3; use .* the release",
        ),
        ("fp6_e2m3/row, layout 3", "saved as fp6_e2m3/row, layout 3, but"),
        (None, "weight_codes but no .*weight_layout"),
    ],
)
@pytest.mark.parametrize("made_by", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_state_dict_that_does_not_fit_is_refused_before_anything_changes(text, message, made_by):
    model, state = made_by(fresh_model()), fresh_model().state_dict()
    del state["fp6.weight_layout"]
    state |= {"fp6.weight_layout": tag(text)} if text else {}
    before = snapshot(model)

    with pytest.raises(ValueError, match=message):
        model.load_state_dict(state)
    with pytest.raises(ValueError, match=message):
        model.fp6.load_state_dict({key.removeprefix("fp6."): value for key, value in state.items()})
    assert_unchanged(model, before)


def test_the_other_parameters_load_without_the_codes():
    model, weight = fresh_model(), torch.randn(4)
    state = {"plain.weight": weight, "fp4.weight_layout": tag("fp4_e2m1/32, layout 3")}
    model.load_state_dict(state, strict=False)
    assert torch.equal(model.plain.weight, weight)


@pytest.mark.parametrize("strict", [False, True])
def test_unquantized_values_for_a_packed_weight_are_refused_and_not_dropped(strict):
    model = fresh_model()
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"fp8\.weight unquantized.* load it before injecting"):
        model.load_state_dict({"plain.weight": torch.randn(4), "fp8.weight": torch.randn(2, 64)}, strict)
    assert_unchanged(model, before)


def test_a_layer_whose_parameters_were_cast_one_by_one_refuses_to_run():
    layer = fresh_model().fp8
    for parameter in layer.parameters():
        parameter.data = parameter.data.float()
    with pytest.raises(RuntimeError, match=r"weight_scales was cast to torch\.float32"):
        layer(torch.ones(1, 64))


def test_codes_of_a_byte_each_need_their_tag_too():
    state = fresh_model().state_dict()
    del state["fp8.weight_layout"]
    with pytest.raises(ValueError, match=r"no fp8\.weight_layout"):
        fresh_model().load_state_dict(state)


def test_an_export_of_each_modules_parameters_and_buffers_keeps_its_tags():
    model, loaded = fresh_model(), fresh_model()
    state = dict(model.named_parameters())
    for name, layer in model.items():  # as zero_to_fp32 does
        state |= {key: buffer.float() for key, buffer in layer.named_buffers(name, recurse=False)}
    loaded.load_state_dict(state)
    assert_same_values(loaded, model)
