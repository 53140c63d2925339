import itertools
import math
import random

import pytest
import torch

from narrowcast import ops
from narrowcast.ops import widening_gemm
from narrowcast.ops.problem import Operands
from support import FORMATS, assert_product_close, exact, loop_of_matmuls, relative_error

pytestmark = pytest.mark.gpu
every_format = pytest.mark.parametrize("format", [name for name, (bits, *_) in FORMATS.items() if bits <= 8])
every_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
TILINGS = [widening_gemm.Tiling(*t) for t in itertools.product((16, 32), (8, 16), (1, 3, 16))]


@every_format
@every_dtype
@pytest.mark.parametrize("group_size", ["row", 32])
def test_each_code_widens_to_its_value_in_each_position(format, dtype, group_size):
    largest = FORMATS[format][1]
    weights = (
        torch.randn(512, 128, device="cuda").sign()
        * largest
        * torch.rand(512, 128, device="cuda").mul(-18).exp2()
    )
    weights[torch.arange(512)[:, None], torch.arange(0, 128, 32) + torch.arange(512)[:, None] % 32] = largest
    q = ops.quantize(weights, format, group_size)  # every scale is 1, so nothing rounds
    y = ops.linear(torch.eye(128, device="cuda", dtype=dtype), q, kernel="widening_mma")
    assert torch.equal(y.T, ops.dequantize(q, dtype))


@every_format
@every_dtype
@pytest.mark.parametrize("grouped_scales", [False, True])
def test_random_shapes_equal_a_loop_of_matmuls_under_every_tiling(format, dtype, grouped_scales):
    chance = random.Random(f"{format}{dtype}{grouped_scales}")
    for tiling in TILINGS:
        sizes = [chance.choice([0, 0, 1, 8, 9, chance.randint(2, 40)]) for _ in range(chance.randint(1, 70))]
        features, depth = (
            chance.randint(40, 100),
            chance.choice([32, 576, 1408, 2880, chance.randint(2, 40) * 32]),
        )
        weights = torch.randn(len(sizes), features, depth, device="cuda") * torch.rand(
            depth, device="cuda"
        ).add(0.1)
        q = ops.quantize(weights / 50, format, chance.choice([32, 96, 128]) if grouped_scales else "row")
        x = torch.randn(sum(sizes) + chance.choice([1, 20]), depth, device="cuda").to(dtype)
        x[sum(sizes) :] = math.nan
        guarded = torch.full((len(x) + 2, features), math.nan, dtype=dtype, device="cuda")
        job = Operands(x, q, torch.tensor(sizes, device="cuda"), None, dtype, guarded[1:-1])

        y = widening_gemm.run(job, tiling)

        expected = loop_of_matmuls(x.double(), exact(q), sizes)
        assert_product_close(y, expected)
        assert guarded[[0, -1]].isnan().all()
        assert torch.equal(y, widening_gemm.run(job._replace(out=None), tiling))
        if not grouped_scales:  # the weights are exact, so only the output rounds
            assert relative_error(y, expected) <= 1.05 * relative_error(expected.to(dtype), expected)


@pytest.mark.parametrize("group_size", ["row", 32])
def test_a_poisoned_scale_spoils_its_feature_alone(group_size):
    weights = torch.randn(40, 160, device="cuda")
    weights[7, 159] = math.inf
    y = ops.linear(torch.randn(3, 160, device="cuda").bfloat16(), ops.quantize(weights, "fp6", group_size))
    assert y[:, 7].isnan().all() and y.isnan().sum() == 3


def test_the_number_of_rows_picks_the_kernel():
    q = ops.quantize(torch.ones(64, 10944, device="cuda"), "fp6")
    few = ops.select_kernel(q, rows=1)
    assert few.name == ops.select_kernel(q, rows=few.most_rows).name == "widening_mma"
    assert "slower beyond" in ops.select_kernel(q, rows=few.most_rows + 1).passed_over["widening_mma"]
    assert ops.select_kernel(q, rows=10**6, kernel="widening_mma").name == "widening_mma"
