import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from narrowcast import ops
from narrowcast.ops.gemm import TrainedWeight
from narrowcast.ops.gemm.fp8_cast import CHUNK, cast_matrices, cast_rows, cut_into_chunks
from narrowcast.ops.gemm.kernels import fp8_sm90, heuristics
from support import assert_matmul_close, exact, loop_of_matmuls, relative_error

SIZES = [[1, 7, 8, 17], [5, 0, 17, 0], [0, 0], [0, 300, 128, 129], [3] * 70]


def rounded(x):
    return exact(ops.quantize(x, "fp8"))


def uneven(*shape, device, dtype=torch.bfloat16):
    """Rows and columns differ in size, so that a scale from the wrong one shows."""
    values = torch.randn(shape) * (1 + 3 * torch.rand(*shape[:-1], 1)) * (1 + 3 * torch.rand(shape[-1]))
    return values.to(device, dtype)


def step(x, values, sizes, gradient, **options):
    inputs = x.detach().requires_grad_(), values.detach().requires_grad_()
    group_sizes = None if sizes is None else torch.tensor(sizes, device=x.device)
    y = TrainedWeight(inputs[1], **options).matmul(inputs[0], group_sizes)
    return y, *torch.autograd.grad(y, inputs, gradient)


def expected_step(x, values, sizes, gradient):
    """Each GEMM's operands are quantized along the axis that it reduces."""
    of_values = [
        rounded(own_gradient.T) @ rounded(own_x.T).T
        for own_gradient, own_x in zip(*(t[: sum(sizes)].split(sizes) for t in (gradient, x)), strict=True)
    ]
    y = loop_of_matmuls(rounded(x), rounded(values), sizes)
    return y, loop_of_matmuls(rounded(gradient), rounded(values.mT), sizes), torch.stack(of_values)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_gives_the_quantizers_codes_both_ways(hopper_or_cpu, sizes, dtype):
    x = uneven(sum(sizes) + 5, 208, device=hopper_or_cpu, dtype=dtype)
    x[0], x[1, 0], x[:, 1], x[:, 2] = 0, torch.finfo(dtype).max, x[:, 1] * 1e-30, 0
    chunks = cut_into_chunks(torch.tensor(sizes, device=x.device), len(x), x.device)
    along_rows, transposed = cast_rows(x, chunks)

    expected, grouped = ops.quantize(x, "fp8"), slice(sum(sizes))
    assert torch.equal(along_rows.codes[grouped], expected.codes[grouped])
    assert torch.equal(along_rows.scales[grouped], expected.scales[grouped])
    firsts = chunks.firsts.tolist()
    for group, rows in enumerate(x[grouped].split(sizes)):
        codes = transposed.codes[firsts[group] : firsts[group + 1]].transpose(0, 1).flatten(1)
        assert 0 <= codes.shape[1] - max(len(rows), 1) < CHUNK and not codes[:, len(rows) :].any()
        if len(rows):
            expected = ops.quantize(rows.T, "fp8")
            assert torch.equal(codes[:, : len(rows)], expected.codes)
            assert torch.equal(transposed.scales[group], expected.scales[:, 0])


@pytest.mark.parametrize("shape", [(16, 16), (400, 144), (3, 272, 48), (40, 128, 256)], ids=str)
def test_weights_are_cast_as_the_quantizer_would(hopper_or_cpu, shape):
    x = uneven(*shape, device=hopper_or_cpu)
    for given, source in zip(
        (*cast_matrices(x, True), cast_matrices(x, False)[1]), (x, x.mT, x.mT), strict=True
    ):
        expected = ops.quantize(source, "fp8")
        assert torch.equal(given.codes, expected.codes) and torch.equal(given.scales, expected.scales)


def check_step(device, sizes, n, k, transposed=False, kept=None, dtype=torch.bfloat16, spare_rows=3):
    x, gradient = (uneven(sum(sizes) + spare_rows, i, device=device, dtype=dtype) for i in (k, n))
    values = uneven(len(sizes), n, k, device=device, dtype=dtype) / 8
    expected = expected_step(x, values, sizes, gradient)
    x[sum(sizes) :], gradient[sum(sizes) :] = torch.nan, torch.nan
    stored = values.mT.contiguous() if transposed else values
    y, of_x, of_values = step(x, stored, sizes, gradient, transposed=transposed, kept=kept)
    for given, wanted in zip((y, of_x, of_values.mT if transposed else of_values), expected, strict=True):
        assert_matmul_close(given, wanted)  # which allows no error in a row of zeros


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("keeps", [False, True])
def test_all_three_gemms_are_right_and_an_idle_expert_gets_zeros(hopper_or_cpu, sizes, transposed, keeps):
    check_step(hopper_or_cpu, sizes, 80, 144, transposed, [] if keeps else None)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_are_right(hopper_or_cpu, seed):
    draw = random.Random(seed)
    sizes = [draw.choice([0, draw.randrange(40), draw.randrange(700)]) for _ in range(draw.randint(1, 5))]
    n, k = (16 * draw.randint(4, 40) for _ in range(2))
    dtype = draw.choice([torch.bfloat16, torch.float16])
    check_step(hopper_or_cpu, sizes, n, k, dtype=dtype, spare_rows=draw.randrange(2))


@pytest.mark.hopper
@pytest.mark.parametrize("tiling", [(64, 1, 1, 5), (128, 2, 1, 132), (128, 2, 1, 7), (128, 2, 2, 6)], ids=str)
def test_every_tiling_gives_the_weights_gradient(monkeypatch, tiling):
    monkeypatch.setattr(fp8_sm90, "ragged_tiling", lambda *_: heuristics.Fp8Tiling(*tiling))
    check_step("cuda", [1000, 0, 130, 2], 592, 400)


def test_a_steady_signal_adds_up_over_many_tokens(hopper_or_cpu):
    """The tensor cores' own sums would lose a fifth of it."""
    x, gradient = (1 + torch.randn(2, 32768, 32, device=hopper_or_cpu)).bfloat16()
    *_, of_values = step(x, uneven(32, 32, device=x.device), None, gradient)
    assert relative_error(of_values, gradient.double().T @ x.double()) < 0.01


def test_the_gradients_are_within_fp8s_rounding_of_autograds(hopper_or_cpu):
    x, gradient, values = (uneven(*s, device=hopper_or_cpu) for s in [(33, 64), (33, 96), (4, 96, 64)])
    inputs = x.double().requires_grad_(), values.double().requires_grad_()
    y = loop_of_matmuls(*inputs, SIZES[0])
    expected = y, *torch.autograd.grad(y, inputs, gradient.double())
    assert max(map(relative_error, step(x, values, SIZES[0], gradient), expected)) < 0.04


@pytest.mark.parametrize("rows", [0, 1, 300])
def test_a_dense_weight_is_one_group_and_zero_strides_change_nothing(hopper_or_cpu, rows):
    x, values = uneven(rows, 64, device=hopper_or_cpu), uneven(96, 64, device=hopper_or_cpu)
    ones = x.new_ones(()).expand(rows, 96)
    given, expected = step(x, values, None, ones), step(x, values[None], [rows], ones.contiguous())
    assert all(map(torch.equal, given, (*expected[:2], expected[2][0])))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["x", "gradient"])
def test_an_overflow_reaches_the_weights_gradient_of_its_expert_alone(hopper_or_cpu, bad, where):
    given = {name: uneven(33, 32, device=hopper_or_cpu) for name in ("x", "gradient")}
    given[where][10, 3] = bad
    *_, of_values = step(values=uneven(4, 32, 32, device=hopper_or_cpu), sizes=SIZES[0], **given)
    assert of_values.isnan().flatten(1).any(1).tolist() == [False, False, True, False]


def test_a_kept_copy_serves_the_backward_pass_and_no_forward_pass(hopper_or_cpu):
    x = uneven(9, 32, device=hopper_or_cpu).requires_grad_()
    weight = TrainedWeight(uneven(48, 32, device=hopper_or_cpu), kept=[])
    first = weight.matmul(x)
    weight.values.mul_(2)
    second = weight.matmul(x)
    assert torch.equal(second, 2 * first)
    old, new = (torch.autograd.grad(y.sum(), x)[0] for y in (first, second))
    assert torch.equal(new, 2 * old) and not weight.kept


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(hopper_or_cpu, reentrant):
    x, values, gradient = (uneven(*s, device=hopper_or_cpu) for s in [(200, 64), (96, 64), (200, 96)])
    expected = step(x, values, None, gradient)
    weight = TrainedWeight(values.requires_grad_())
    y = checkpoint(weight.matmul, x.requires_grad_(), use_reentrant=reentrant)
    y.backward(gradient)
    assert all(map(torch.equal, (y, x.grad, values.grad), expected))


@pytest.mark.parametrize(("shape", "message"), [((24, 32), "multiples of 16"), ((32, 48), "do not fit")])
def test_an_unsuitable_weight_is_refused(shape, message):
    with pytest.raises(ValueError, match=message):
        TrainedWeight(torch.ones(shape)).matmul(torch.ones(2, 32))


@pytest.mark.parametrize(("sizes", "message"), [([4, -1], "negative"), ([200, 200], "sum to more")])
def test_bad_sizes_are_an_error(hopper_or_cpu, sizes, message):
    x = uneven(9, 32, device=hopper_or_cpu)
    with pytest.raises(ValueError, match=message):
        cast_rows(x, cut_into_chunks(torch.tensor(sizes, device=x.device), len(x), x.device))
        ops.check_errors()
