from types import SimpleNamespace

import pytest
import torch

from narrowcast.compat import FP_Quantize
from support import FORMATS, code_values, expected_codes, relative_error

KINDS = {"fp8_e4m3": (8, 3), "fp8_e5m2": (8, 2), "fp6_e3m2": (6, 3), "fp4_e2m1": (4, 3), "fp12_e4m7": (12, 3)}


def quantizer(group_size=128):
    return FP_Quantize(SimpleNamespace(group_size=group_size))


def rounded(x, format, group_size):
    groups = x.float().cpu().reshape(-1, group_size)
    scales = groups.abs().amax(1, keepdim=True) / torch.tensor([[FORMATS[format][1]]]).float()
    values = code_values(expected_codes((groups / scales).numpy(), format), format)
    return (torch.from_numpy(values) * scales).to(x).view(x.shape)


@pytest.mark.parametrize("format", KINDS)
@pytest.mark.parametrize("group_size", [8, 120])
def test_a_tensor_packs_to_deepspeeds_shape_and_comes_back_rounded(device, format, group_size):
    x, fpq = torch.randn(5, 3, 40, device=device).bfloat16(), quantizer(group_size)
    kind = dict(zip(("q_bits", "q_mantisa_bits"), KINDS[format], strict=True))
    packed, expected = fpq.quantize(x, **kind), rounded(x, format, group_size)
    assert packed.dtype == torch.uint8
    assert packed.shape == (600 // group_size, group_size * kind["q_bits"] // 8 + 4)
    assert torch.equal(fpq.dequantize(packed, **kind), expected)
    indexes = torch.tensor([3, 0, 3], dtype=torch.int32, device=device)
    assert torch.equal(fpq.selective_dequantize(packed, indexes, **kind), expected[indexes])


def test_the_meta_tensor_holds_the_scales_of_plain_fp8_codes(device):
    x, fpq = torch.randn(4, 2, 256, device=device).bfloat16(), quantizer()
    codes, scale = fpq.quantize(x, return_meta_tensor=True)
    fpq.to(device, torch.bfloat16)
    values = codes.view(torch.float8_e4m3fn).float().view(-1, 128) * fpq.get_scales()
    assert torch.equal(values.bfloat16().view_as(x), rounded(x, "fp8_e4m3", 128))
    assert torch.equal(fpq.dequantize(codes, scale=scale), values.bfloat16().view_as(x))


def test_an_earlier_tensor_needs_an_output_of_its_shape(device):
    fpq, x = quantizer(), torch.randn(2, 256, device=device).half()
    packed, _, out = fpq.quantize(x), fpq.quantize(x[:1]), torch.empty_like(x)
    with pytest.raises(ValueError, match="pass an fp_out"):
        fpq.dequantize(packed)
    assert fpq.dequantize(packed, out) is out and torch.equal(out, rounded(x, "fp8_e4m3", 128))


def test_an_earlier_tensor_of_the_same_size_is_not_given_the_last_ones_shape(device):
    fpq, x = quantizer(), torch.randn(2, 4, 128, device=device)
    earlier, last, expected = fpq.quantize(x), fpq.quantize(x.view(4, 2, 128)), rounded(x, "fp8_e4m3", 128)
    with pytest.raises(ValueError, match="is not the last"):
        fpq.dequantize(earlier)
    with pytest.raises(ValueError, match="is not the last"):
        fpq.selective_dequantize(earlier, torch.tensor([1], device=device))
    assert torch.equal(fpq.dequantize(earlier, torch.empty_like(x)), expected)
    assert torch.equal(fpq.dequantize(last), expected.view(4, 2, 128))


def test_stochastic_rounding_is_unbiased(device):
    fpq, x = quantizer(), torch.randn(128, device=device).repeat(400, 1)
    assert relative_error(fpq.dequantize(fpq.quantize(x, stochastic_mode=True)).mean(0), x[0]) < 0.005


@pytest.mark.parametrize(
    ("group_size", "options", "message"),
    [
        (12, {}, "divisible by 8"),
        (256, {}, "divisible by group_size 256"),
        (8, {"q_bits": 5}, "no format of 5 bits"),
        (8, {"q_bits": 6, "return_meta_tensor": True}, "needs q_bits=8"),
    ],
)
def test_bad_arguments_are_refused(group_size, options, message):
    with pytest.raises(ValueError, match=message):
        quantizer(group_size).quantize(torch.ones(3, 128), **options)


def test_deepspeeds_quantized_linear_runs_on_it(monkeypatch):
    from deepspeed import get_accelerator
    from deepspeed.linear import OptimizedLinear, QuantizationConfig, quantization

    monkeypatch.setattr(quantization, "FP_Quantize", FP_Quantize)
    config, device = QuantizationConfig(q_bits=6, group_size=64), get_accelerator().device_name()
    torch.manual_seed(0)
    plain = torch.nn.Linear(128, 32, bias=False, dtype=torch.bfloat16).to(device)
    torch.manual_seed(0)
    layer = OptimizedLinear(128, 32, quantization_config=config).to(device)
    x = torch.randn(3, 128).to(plain.weight)
    assert layer.weight.shape == (64, 52)
    assert torch.equal(layer(x), torch.nn.functional.linear(x, rounded(plain.weight.data, "fp6_e3m2", 64)))


def test_a_slice_and_deepspeeds_layout_are_refused(device):
    x, packer = torch.randn(64, 128, device=device), quantizer()
    packed = packer.quantize(x)
    as_deepspeed = torch.cat(packer.quantize(x, return_meta_tensor=True), 1)
    for wrong in (packed[:32], packed[:32].clone(), packed[32:], as_deepspeed):
        with pytest.raises(ValueError, match="is a slice, or was packed by DeepSpeed's"):
            packer.dequantize(wrong, fp_out=torch.empty_like(x[: len(wrong)]))
    assert relative_error(packer.dequantize(packed), x) < 0.04
