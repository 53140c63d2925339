import itertools
import math
import random

import pytest
import torch

from narrowcast import ops
from narrowcast.ops import widening_mma, widening_wgmma
from narrowcast.ops.problem import Operands
from support import FORMATS, exact, loop_of_matmuls, relative_error

pytestmark = pytest.mark.gpu
every_kernel = pytest.mark.parametrize(
    "kernel", ["widening_mma", pytest.param("widening_wgmma", marks=pytest.mark.hopper)]
)
FLOATS = [name for name in FORMATS if name.startswith(("fp8", "fp6", "fp4"))]
every_format = pytest.mark.parametrize("format", [*FLOATS, "int4"])
every_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def tilings(kernel, chance):
    if kernel == "widening_mma":
        return [widening_mma.Tiling(*t) for t in itertools.product((16, 32), (8, 16), (1, 3, 8))]
    return [
        widening_wgmma.Tiling(tokens, consumers, chance.choice([1, 2, 3, 7, 16]), chance.choice([5, 50, 114]))
        for tokens, consumers in itertools.product((16, 80, 128), (1, 2, 3, 4))
    ]


@every_kernel
@every_format
@every_dtype
@pytest.mark.parametrize("group_size", ["row", 32])
def test_each_code_widens_to_its_value_in_each_position(kernel, format, dtype, group_size):
    q = ops.quantize(torch.ones(512, 128, device="cuda"), format, group_size)
    q.codes.random_(256)
    q.scales.fill_(1)  # so nothing rounds
    if format == "int4":
        q.scales.view(torch.int32).add_(torch.randint_like(q.scales, 16).int())
    if format.startswith("fp8"):
        values = ops.dequantize(q).abs()
        q.codes.mul_(values.isfinite() & (values >= 2**-7 * (format == "fp8_e5m2")))
    y = ops.linear(torch.eye(128, device="cuda", dtype=dtype), q, kernel=kernel)
    assert torch.equal(y.T, ops.dequantize(q, dtype))


@every_kernel
@every_format
@every_dtype
@pytest.mark.parametrize("group_sizes", [["row", "tensor"], [32, 96, 128, (128, 128)]], ids=["rows", "groups"])
def test_random_shapes_equal_a_loop_of_matmuls_under_every_tiling(kernel, format, dtype, group_sizes):
    chance = random.Random(f"{kernel}{format}{dtype}{group_sizes}")
    run = {"widening_mma": widening_mma, "widening_wgmma": widening_wgmma}[kernel].run
    for tiling in tilings(kernel, chance):
        groups = chance.choice([1, 3, chance.randint(4, 70)])
        sizes = [chance.choice([0, 1, 8, 9, chance.randint(2, 300 // groups + 40)]) for _ in range(groups)]
        features = chance.randint(100, 300) * 2 + (kernel == "widening_mma")
        depth = chance.choice([64, 576, 1408, 2880, chance.randint(2, 20) * (64 if "fp6" in format else 32)])
        if kernel == "widening_wgmma":
            tiling = tiling._replace(most_parts=min(tiling.most_parts, math.ceil(depth / 128)))
        weights = torch.randn(groups, features, depth, device="cuda") * torch.rand(depth, device="cuda").add(0.1)
        q = ops.quantize(weights / 50, format, chance.choice(group_sizes))
        x = torch.randn(sum(sizes) + chance.choice([1, 20]), depth, device="cuda").to(dtype)
        x[sum(sizes) :] = math.nan
        guarded = torch.full((len(x) + 4, features), math.nan, dtype=dtype, device="cuda")
        job = Operands(x, q, torch.tensor(sizes, device="cuda"), None, dtype, guarded[2:-2])

        y = run(job, tiling)

        assert y is job.out and guarded[[0, 1, -2, -1]].isnan().all()
        assert torch.equal(y, run(job._replace(out=None), tiling))
        expected = loop_of_matmuls(x.double(), exact(q), sizes)
        assert ((y - expected).norm(dim=1) <= torch.finfo(dtype).eps * expected.norm(dim=1)).all()
        if "row" in group_sizes and format != "int4":  # the weights are exact, so only the output rounds
            assert relative_error(y, expected) <= 1.05 * relative_error(expected.to(dtype), expected)


@every_kernel
@pytest.mark.parametrize("format", ["fp6", "int4"])
@pytest.mark.parametrize("group_size", ["row", 32])
def test_a_poisoned_scale_spoils_its_feature_alone(kernel, format, group_size):
    weights = torch.randn(40, 192, device="cuda")
    weights[7, 191] = math.inf
    q = ops.quantize(weights, format, group_size)
    y = ops.linear(torch.randn(3, 192, device="cuda").bfloat16(), q, kernel=kernel)
    assert y[:, 7].isnan().all() and y.isnan().sum() == 3
