"""layout_1.safetensors holds a state dict that commit bc5f6cc saved, and the values that it read from it."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import narrowcast
from narrowcast import ops
from support import ROOT, tiny_model, unpacked_codes

LAYERS = {  # name: (format, inputs)
    "fp4": ("fp4", 64),
    "fp6": ("fp6", 128),
    "fp6_e2m3": ("fp6_e2m3", 64),
    "fp8": ("fp8", 64),
    "fp4_stream": ("fp4", 48),
    "fp6_stream": ("fp6", 96),
}


def fresh_model(device="cpu"):
    model = nn.ModuleDict({name: nn.Linear(inputs, 2, bias=False) for name, (_, inputs) in LAYERS.items()})
    rules = {name: {"weights": format} for name, (format, _) in LAYERS.items()}
    narrowcast.inject(model, {"narrowcast": {"rules": rules}})
    return model.to(device)


def saved(values=False):
    tensors = load_file(ROOT / "tests/module_inject/layout_1.safetensors")
    return {key: tensor for key, tensor in tensors.items() if key.endswith(".values") == values}


def assert_holds_the_saved_values(model):
    for name, layer in model.items():
        values = ops.dequantize(layer.quantized("weight"), torch.float32)
        assert torch.equal(values.cpu(), saved(values=True)[f"{name}.values"]), name


def tag(text):
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


@pytest.mark.parametrize("assign", [False, True])
def test_layout_1_loads_with_its_values_and_is_saved_as_layout_2(device, assign):
    model, again, state = fresh_model(device), fresh_model(device), saved()
    model.load_state_dict(state, assign=assign)
    again.load_state_dict(model.state_dict())

    assert_holds_the_saved_values(model)
    assert_holds_the_saved_values(again)
    assert torch.equal(model.state_dict()["fp4.weight_layout"], tag("fp4_e2m1/32, layout 2"))
    torch.testing.assert_close(state, saved(), rtol=0, atol=0)


def test_experts_in_layout_1_are_repacked_too():
    model, loaded = tiny_model(), tiny_model(initializer_range=0.2)
    for each in (model, loaded):
        narrowcast.inject(each, {"narrowcast": {"weights": "fp4"}})
    name = "model.layers.0.mlp.experts"
    codes = torch.from_numpy(unpacked_codes(model.get_submodule(name).quantized("down_proj"))).byte()
    old = {
        f"{name}.down_proj_codes": codes[..., ::2] + 16 * codes[..., 1::2],
        f"{name}.down_proj_layout": tag("fp4_e2m1/32, layout 1"),
    }
    loaded.load_state_dict(model.state_dict() | old)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("then", ["use", "save", "copy"])
def test_layout_1_survives_zero_2_writing_the_frozen_parameters_again(device, then):
    model = fresh_model(device)
    model.load_state_dict(saved())
    for name, parameter in model.named_parameters():
        parameter.data.copy_(saved()[name])

    if then == "save":
        state, model = model.state_dict(), fresh_model(device)
        model.load_state_dict(state)
    assert_holds_the_saved_values(copy.deepcopy(model) if then == "copy" else model)


def test_layout_1_is_refused_in_zero_3s_shards():
    with pytest.raises(ValueError, match="cannot be repacked in ZeRO-3's shards"):
        fresh_model().load_state_dict(saved() | {"fp4.weight_codes": torch.empty(0, dtype=torch.uint8)})
    model = fresh_model()
    model.fp4.weight_codes.ds_id = 0
    with pytest.raises(ValueError, match="cannot be repacked in ZeRO-3's shards"):
        model.load_state_dict(saved())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fp8.weight_layout": tag("fp8_e4m3/row, layout 3")}, "layouts 1 to 2; upgrade narrowcast"),
        ({"fp4.weight_layout": tag("fp4_e2m1/64, layout 1")}, "saved as fp4_e2m1/64, layout 1, but"),
        ({"fp4.weight_codes": torch.zeros(64, dtype=torch.uint8)}, r"shape \[64\], not \[2, 32\]"),
    ],
)
def test_what_cannot_be_migrated_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        fresh_model().load_state_dict(saved() | change)


def test_codes_without_their_tag_load_only_where_the_layouts_agree():
    model, state = fresh_model(), saved()
    del state["fp8.weight_layout"], state["fp4_stream.weight_layout"]
    model.load_state_dict(state)
    assert_holds_the_saved_values(model)
    del state["fp6.weight_layout"]
    with pytest.raises(ValueError, match="order of its bits is unknown"):
        model.load_state_dict(state)


def test_an_export_of_each_modules_parameters_and_buffers_keeps_its_tags():
    model, loaded = fresh_model(), fresh_model()
    model.load_state_dict(saved())
    state = dict(model.named_parameters())
    for name, layer in model.items():  # as zero_to_fp32 does
        state |= {key: buffer.float() for key, buffer in layer.named_buffers(name, recurse=False)}
    loaded.load_state_dict(state)
    assert_holds_the_saved_values(loaded)


def test_a_layer_pickled_in_layout_1_is_refused_unless_the_layouts_agree():
    model = fresh_model()
    for layer in model.values():
        del layer.layout_1_digests
    assert pickle.loads(pickle.dumps(model.fp8))(torch.ones(64)).shape == (2,)
    with pytest.raises(ValueError, match="pickled with its codes in layout 1"):
        pickle.loads(pickle.dumps(model.fp4))
