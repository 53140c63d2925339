import itertools
from dataclasses import replace

import pytest
import torch

from narrowcast import ops
from narrowcast.ops.quant import Slicing


def shard_by_hand(values, slicing, index):
    sections = values.chunk(slicing.sections, slicing.axis)
    return torch.cat([part.chunk(slicing.count, slicing.axis)[index] for part in sections], slicing.axis)


def assert_shards_keep_values_and_join(q, slicing):
    shards = [slicing.take_quantized(q, index) for index in range(slicing.count)]
    for index, shard in enumerate(shards):
        expected = shard_by_hand(ops.dequantize(q, torch.float32), slicing, index)
        assert ops.dequantize(shard, torch.float32).equal(expected)
        fresh = ops.quantize(expected, q.format, q.group_size)  # shows the layout that the kernels expect
        for given, wanted in ((shard.codes, fresh.codes), (shard.scales, fresh.scales)):
            assert (given.shape, given.dtype) == (wanted.shape, wanted.dtype)
            assert given.is_contiguous() and given.untyped_storage().nbytes() == given.nbytes
    joined = slicing.join_quantized(shards)
    assert joined.shape == q.shape and joined.scales.dtype == q.scales.dtype
    assert joined.perm is q.perm or joined.perm.equal(q.perm)
    assert joined.codes.equal(q.codes) and joined.scales.equal(q.scales)


@pytest.mark.parametrize("format", ["fp8", "fp8_e5m2", "fp6", "fp6_e2m3", "fp4", "fp12", "int4"])
def test_shards_keep_their_values_and_join_to_the_same_bytes(format, device):
    # Shards of 64 columns keep the bit order, those of 16 lose it, and those of 5 and 10 begin inside a byte.
    for columns, group_size in ((256, 32), (256, 64), (256, 128), (64, "row"), (20, "row"), (40, "tensor")):
        q = ops.quantize(torch.randn(4, 8, columns, device=device), format, group_size)
        for slicing in (Slicing(0, 2), Slicing(1, 4), Slicing(1, 2, sections=2), Slicing(2, 4)):
            assert_shards_keep_values_and_join(q, slicing)


def test_nvfp4_shards_keep_the_global_scale(device):
    q = ops.quantize(torch.randn(2, 8, 192, device=device), "nvfp4")
    for slicing in (Slicing(0, 2), Slicing(1, 2, sections=2), Slicing(2, 2), Slicing(2, 4), Slicing(2, 24)):
        assert_shards_keep_values_and_join(q, slicing)


def test_a_weight_in_activation_order_is_cut_along_any_axis_but_its_inputs(device):
    perm = torch.rand(2, 64, device=device).argsort().int()
    q = replace(ops.quantize(torch.randn(2, 8, 64, device=device), "int4", 32), perm=perm)
    for slicing in (Slicing(0, 2), Slicing(1, 2)):
        assert_shards_keep_values_and_join(q, slicing)
    with pytest.raises(ValueError, match="activation order"):
        Slicing(2, 2).take_quantized(q, 0)


def test_blocks_are_cut_between_blocks_or_inside_one(device):
    q = ops.quantize(torch.randn(2, 512, 256, device=device), "fp8", (128, 128))
    for axis, count in itertools.product((1, 2), (2, 8)):
        assert_shards_keep_values_and_join(q, Slicing(axis, count))
    assert_shards_keep_values_and_join(q, Slicing(1, 2, sections=2))


@pytest.mark.parametrize(
    ("slicing", "complaint"),
    [
        (Slicing(0, 5), "384 does not divide by 5"),
        (Slicing(1, 2), "384 / 2 is no multiple of the 128"),
        (Slicing(0, 3, sections=2), "192 / 3 is no multiple of the 128"),
    ],
)
def test_a_cut_that_would_change_values_is_refused(slicing, complaint):
    with pytest.raises(ValueError, match=complaint):
        slicing.take_quantized(ops.quantize(torch.randn(384, 384), "fp8", (128, 128)), 0)
