"""The GEMM of a decode step, against its formulas in float64."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from narrowcast import ops
from narrowcast.ops import decode
from narrowcast.ops.decode import Adapter, Matrix, Norm, Residual, tiling
from narrowcast.ops.gemm import GatedActivation, parse_activation
from narrowcast.ops.quant import int4
from narrowcast.ops.runtime import is_hopper

SCHEMES = [
    (None, None),
    *(("fp8", size) for size in ("row", "tensor", (128, 128), 32)),
    ("fp8_e5m2", "row"),
    *(("fp6", size) for size in ("row", 64)),
    ("fp6_e2m3", 32),
    ("nvfp4", 16),
    *((f"{kind} int4", size) for kind in ("symmetric bfloat16", "float16") for size in (32, 128)),
    ("symmetric float16 int4", 64),
    *(("fp4", size) for size in (32, 128)),
    *(("int4", size) for size in ("row", 32, 128, 512)),
]
COMPACT = ("float16 int4", 32)
DTYPES = [torch.bfloat16, torch.float16]


def matrix(shape, scheme, dtype, device, rank=0, has_bias=True):
    """With rows and groups of unlike sizes, so that a scale in the wrong place shows."""
    *experts, n, k = shape
    sizes = torch.rand(*experts, n, k // 32).add(0.2).repeat_interleave(32, -1)
    weight = (torch.randn(shape) * sizes / k**0.5).to(device, dtype)
    values = ops.quantize(weight, scheme[0].split()[-1], group_size=scheme[1]) if scheme[0] else weight
    if scheme[0] and scheme[0].endswith("16 int4"):
        *symmetric, scales_type, _ = scheme[0].split()
        values = replace(
            values, scales=int4.compact(values.scales, getattr(torch, scales_type), bool(symmetric))
        )
    a, b = torch.randn(*experts, rank, k) / k**0.5, torch.randn(n, rank, *experts)
    adapter = Adapter(a.to(weight), b.to(weight).movedim((0, 1), (-2, -1)), 0.25) if rank else None
    result = Matrix(values, torch.randn(shape[:-1]).to(weight) if has_bias else None, adapter)
    assert decode.unsupported_reason(result, dtype) is None
    return result


def product(x, matrix, expert=...):
    q, bias, adapter = matrix
    weight = (q if torch.is_tensor(q) else ops.dequantize(q, torch.float32)).double()
    if adapter:
        weight = weight + adapter.b.double() @ adapter.a.double() * adapter.scaling
    return x.double() @ weight[expert].T + (0 if bias is None else bias[expert])


def sum_of_experts(x, up, down, activation, ids, weights):
    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(up.values.shape[0]):
        outputs = product(activation(product(x, up, expert)), down, expert)
        total += (weights * (ids == expert)).sum(1, keepdim=True) * outputs
    return total


def normed(x, norm):
    return F.rms_norm(x.double(), x.shape[1:], norm.weight.double() + norm.offset, norm.epsilon)


def assert_rows_close(given, expected, roundings=1):
    errors = (given - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < roundings * torch.finfo(given.dtype).eps, errors


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_layers_that_share_a_normed_input_come_out_side_by_side(scheme, dtype, device, monkeypatch):
    monkeypatch.setattr(tiling, "tile_m", lambda device, m, n: min(m, tiling.TILE_M))  # as for large weights
    for tokens, k, offset in ((1, 1024, 0), (3, 512, 1), (13, 2560, 0)):
        matrices = [matrix((n, k), scheme, dtype, device, rank) for n, rank in ((136, 8), (1, 0), (24, 3))]
        x = (torch.randn(tokens, k) * torch.logspace(-2, 3, tokens)[:, None]).to(device, dtype)
        norm = Norm(torch.randn(k).to(x), 1e-4, offset)
        expected = torch.cat([product(normed(x, norm), each) for each in matrices], 1)
        assert_rows_close(decode.linear(x, matrices, norm), expected)


@pytest.mark.parametrize(
    "scheme",
    [(None, None), ("fp8", "row"), ("fp6", 64), ("fp4", 32), ("nvfp4", 16), ("int4", 64), COMPACT],
    ids=str,
)
@pytest.mark.parametrize("k", [64, 320, 2880])
def test_a_last_stage_may_be_short(scheme, k, device):
    weight, x = matrix((40, k), scheme, torch.bfloat16, device), torch.randn(2, k).to(device, torch.bfloat16)
    before, gate = torch.randn(2, 40).to(x), torch.randn(2, 1, device=device)
    expected = before + 0.5 * gate.sigmoid() * product(x, weight)
    assert_rows_close(decode.linear(x, [weight], residual=Residual(before, 0.5, gate)), expected)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_tokens_keep_the_range_of_bf16(size, device):
    weight = matrix((16, 512), ("fp8", "row"), torch.bfloat16, device, has_bias=False)
    x = (torch.randn(2, 512) * size).to(device, torch.bfloat16)
    assert_rows_close(decode.linear(x, [weight]), product(x, weight))


def test_a_nan_stays_in_its_token_and_its_row(device):
    weight = matrix((16, 256), ("fp8", "row"), torch.bfloat16, device)
    x = torch.randn(3, 256).to(device, torch.bfloat16)
    x[1, 7], weight.values.codes[5, 200] = torch.nan, 0x7F
    is_nan = decode.linear(x, [weight]).isnan()
    assert is_nan[1].all() and is_nan[:, 5].all() and is_nan.sum() == 16 + 2


@pytest.mark.parametrize("widths", [(44, 44), (88,)])
@pytest.mark.parametrize("scheme", [("fp8", "row"), ("int4", 128)], ids=str)
def test_a_gate_and_an_up_may_be_one_layer_or_two(widths, scheme, device):
    matrices = [matrix((n, 768), scheme, torch.bfloat16, device, rank=4) for n in widths]
    x = torch.randn(5, 768).to(device, torch.bfloat16)
    gate, up = torch.cat([product(x, each) for each in matrices], 1).chunk(2, 1)
    assert_rows_close(decode.linear(x, matrices, activation=GatedActivation("silu")), F.silu(gate) * up)


@pytest.mark.parametrize(
    "scheme", [("fp8", "row"), ("fp8", (128, 128)), ("fp6", 64), ("fp4", 32), ("int4", 64), COMPACT], ids=str
)
@pytest.mark.parametrize(
    ("gate", "tokens", "top_k", "rank"), [("silu", 1, 8, 0), ("gpt_oss", 3, 2, 8), ("gelu", 2, 10, 2)]
)
def test_experts_add_up_by_their_weights(scheme, gate, tokens, top_k, rank, device):
    up, down = (
        matrix((12, *shape), scheme, torch.bfloat16, device, rank) for shape in ((640, 128), (128, 320))
    )
    x, activation = torch.randn(tokens, 128).to(device, torch.bfloat16), parse_activation(gate)
    ids = torch.rand(tokens, 14, device=device).argsort()[:, :top_k].int().contiguous()  # two are elsewhere
    weights, norm = torch.rand(tokens, top_k, device=device), Norm(torch.randn(128).to(x), 1e-6)
    expected = x + sum_of_experts(normed(x, norm), up, down, activation, ids, weights)
    assert_rows_close(decode.experts(x, up, down, activation, ids, weights, norm, Residual(x)), expected)


@pytest.mark.parametrize("scheme", [("fp8", "row"), ("fp6", 64), ("nvfp4", 16), COMPACT], ids=str)
@pytest.mark.parametrize(
    ("gate", "tokens", "top_k", "width", "dtype"),
    [
        ("silu", 8, 8, 128, torch.bfloat16),
        ("gpt_oss", 67, 10, 128, torch.float16),
        ("gelu", 5, 1, 2176, torch.bfloat16),
    ],
)
def test_a_batch_shares_its_experts(scheme, gate, tokens, top_k, width, dtype, device):
    if device == "cuda" and not is_hopper(torch.device(device, 0)):
        pytest.skip("its GEMM needs Hopper")
    up, down = (matrix((20, *shape), scheme, dtype, device) for shape in ((128, width), (width, 64)))
    x, activation = torch.randn(tokens, width).to(device, dtype), parse_activation(gate)
    ids = torch.rand(tokens, 23, device=device).argsort()[:, :top_k].int().contiguous()  # three are elsewhere
    ids[:, 0] = ids[:, 0].clamp(max=19)
    weights, norm = torch.rand(tokens, top_k, device=device), Norm(torch.randn(width).to(x), 1e-6, 1)
    experts = up, down, activation, ids, weights
    expected = x + 0.5 * sum_of_experts(normed(x, norm), *experts)
    assert_rows_close(decode.batch_experts(x, *experts, norm, Residual(x, 0.5)), expected)
    assert_rows_close(decode.batch_experts(x, *experts), sum_of_experts(x, *experts))


@pytest.mark.hopper
def test_only_a_batch_of_few_slots_and_no_adapter_is_dispatched_in_one_launch():
    up, down = (
        matrix((32, *shape), ("fp8", "row"), torch.bfloat16, "cuda", 2) for shape in ((256, 256), (256, 128))
    )
    plain, silu = (up._replace(adapter=None), down._replace(adapter=None)), GatedActivation("silu")
    x = torch.randn(129, 256).cuda().bfloat16()
    assert decode.takes_experts(x[:64], *plain, silu, 8)
    assert not decode.takes_experts(x, *plain, silu, 8)
    assert not decode.takes_experts(x[:64], up, down, silu, 8)


@pytest.mark.parametrize("scheme", SCHEMES[1:], ids=str)
def test_a_batch_goes_through_several_layers_at_once(scheme, device):
    for tokens, k, widths in (
        (17, 512, (1000, 130, 64, 2)),
        (64, 2048, (512, 128, 128)),
        (200, 1536, (300,)),
    ):
        matrices = [matrix((n, k), scheme, torch.bfloat16, device, has_bias=n != 128) for n in widths]
        x = torch.randn(tokens, k).to(device, torch.bfloat16)
        expected = torch.cat([product(x, each) for each in matrices], 1)
        assert_rows_close(torch.cat(decode.batch_linear(x, matrices), 1), expected)
        before = torch.randn(tokens, widths[0]).to(x)
        (added,) = decode.batch_linear(x, matrices[:1], Residual(before, 0.5))
        assert_rows_close(added, before + 0.5 * expected[:, : widths[0]])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [12, 64, 5000])
def test_a_residual_takes_its_scale_and_its_gate(width, dtype, device):
    before, result = torch.randn(2, 3, width).to(device, dtype)
    gate = torch.randn(3, 1, device=device)
    assert_rows_close(Residual(before).add(result), before.double() + result)
    assert_rows_close(
        Residual(before, 0.5, gate).add(result), before + 0.5 * gate.double().sigmoid() * result
    )


@pytest.mark.gpu
@pytest.mark.parametrize("stages", range(1, tiling.MAX_STAGES + 1))
@pytest.mark.parametrize(("slices", "tiles"), [(2, 1), (3, 2), (2, 5)])
@pytest.mark.parametrize("gate", [None, "silu", "gpt_oss"])
def test_every_tiling_gives_the_product(slices, stages, tiles, gate, monkeypatch):
    monkeypatch.setattr(tiling, "choose_tiling", lambda *_: tiling.Tiling(slices, stages, tiles))
    monkeypatch.setattr(tiling, "tile_m", lambda *_: min(slices, 3))
    matrices = [
        matrix((n, 2688), ("int4", 64), torch.bfloat16, "cuda", 2) for n in (106, 40)[: 1 if gate else 2]
    ]
    x, activation = torch.randn(3, 2688).cuda().bfloat16(), gate and parse_activation(gate)
    expected = torch.cat([product(x, each) for each in matrices], 1)
    expected = activation(expected) if gate else expected
    before = torch.randn_like(expected).to(x)
    assert_rows_close(decode.linear(x, matrices, None, activation, Residual(before)), before + expected)
