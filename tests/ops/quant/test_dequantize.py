import numpy as np
import pytest
import torch

from narrowcast import ops
from support import BITS, code_values


@pytest.mark.parametrize("format", BITS)
@pytest.mark.parametrize("group_size", ["row", "tensor", 32, 5, (128, 128)], ids=str)
def test_selective_dequantize_equals_indexing(device, format, group_size):
    shapes = [(5, 130, 136), (4, 3, 13), (200, 264), (4, 2, 3, 64)]
    # All are quantized before any is read, so none can lean on what the last call left behind.
    for q in [ops.quantize(torch.randn(shape, device=device), format, group_size) for shape in shapes]:
        last = q.shape[0] - 1
        for indexes in ([3, 0, 3], [last], [-1, 2], [[0, 1], [last, 0]], 2, []):
            for dtype in (torch.int32, torch.int64):
                chosen = torch.tensor(indexes, device=device, dtype=dtype)
                assert torch.equal(ops.selective_dequantize(q, chosen), ops.dequantize(q)[chosen])


def test_indexes_may_be_a_list_or_a_strided_view(device):
    q = ops.quantize(torch.randn(6, 16, device=device), "fp6")
    expected = ops.dequantize(q, torch.float16)[[0, 2, 4]]
    for indexes in ([0, 2, 4], torch.arange(6, device=device)[::2]):
        assert torch.equal(ops.selective_dequantize(q, indexes, torch.float16), expected)
    assert ops.selective_dequantize(q, []).shape == (0, 16)


@pytest.mark.parametrize("index", [4, -5, 2**40])
@pytest.mark.parametrize("columns", [64, 13])
def test_an_index_out_of_range_is_an_error(device, index, columns):
    q = ops.quantize(torch.randn(4, 8, columns, device=device), "fp8")
    with pytest.raises(IndexError, match="out of range"):
        ops.selective_dequantize(q, torch.tensor([0, index], device=device))
        ops.check_errors()


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e5m2"])
@pytest.mark.parametrize("offset", [0, 1])
def test_a_callers_codes_decode_with_their_nans_and_infinities(device, format, offset):
    codes = (torch.arange(256 + offset, device=device) - offset).to(torch.uint8)[offset:].view(2, 128)
    q = ops.QuantizedTensor.from_codes(codes, torch.ones(2, device=device), format)
    np.testing.assert_array_equal(
        ops.dequantize(q, torch.float32).cpu().flatten(), code_values(np.arange(256), format)
    )


@pytest.mark.parametrize(
    ("scales_shape", "group_size"),
    [((3, 200), "row"), ((3, 200, 1), "row"), ((), "tensor"), ((3, 2, 2), (128, 128)), ((3, 200, 4), 64)],
)
def test_from_codes_reads_the_grouping_and_copies_nothing(device, scales_shape, group_size):
    codes, scales = (
        torch.randn(3, 200, 256, device=device).to(torch.float8_e4m3fn),
        torch.rand(scales_shape, device=device),
    )
    q = ops.QuantizedTensor.from_codes(codes, scales, "fp8")
    assert q.group_size == group_size
    assert (q.codes.data_ptr(), q.scales.data_ptr()) == (codes.data_ptr(), scales.data_ptr())
    assert ops.dequantize(q, torch.float32)[-1, -1, -1] == codes.float()[-1, -1, -1] * scales.flatten()[-1]


def test_from_codes_refuses_what_it_would_have_to_guess():
    codes = torch.zeros(4, 192, dtype=torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="pass group_size"):
        ops.QuantizedTensor.from_codes(codes, torch.ones(4, 2), "fp8")  # 96, or 128 and a short group?
    assert ops.QuantizedTensor.from_codes(codes, torch.ones(4, 2), "fp8", 128).group_size == 128
    with pytest.raises(ValueError, match=r"need scales of shape \[4, 3\]"):
        ops.QuantizedTensor.from_codes(codes, torch.ones(4, 2), "fp8", 64)
    with pytest.raises(ValueError, match="cannot tell"):
        ops.QuantizedTensor.from_codes(codes[:, :4], torch.ones(1, 4), "fp8")  # a scale per column
    with pytest.raises(TypeError, match="float8_e4m3fn"):
        ops.QuantizedTensor.from_codes(codes, torch.ones(4), "fp8_e5m2")
    with pytest.raises(ValueError, match="FP8 only"):
        ops.QuantizedTensor.from_codes(codes, torch.ones(4), "fp6")
