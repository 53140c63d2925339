import inspect
import math

import pytest
import torch

from narrowcast import compat, ops
from support import assert_matmul_close, loop_of_matmuls

listed, cat = compat.f8f8bf16_rowwise_grouped, compat.f8f8bf16_rowwise_grouped_cat
stacked, padded = compat.f8f8bf16_rowwise_grouped_stacked, compat.f8f8bf16_rowwise_grouped_dynamic


def operands(device, x_shape, w_shape):
    """The scales differ, so that one taken from the wrong row shows."""
    XQ, WQ = (torch.randn(shape, device=device).to(torch.float8_e4m3fn) for shape in (x_shape, w_shape))
    x_scale, w_scale = (torch.rand(codes.shape[:-1], device=device) + 0.2 for codes in (XQ, WQ))
    return {"XQ": XQ, "WQ": WQ, "x_scale": x_scale, "w_scale": w_scale}


def list_arguments(device, shapes):
    groups = [operands(device, (m, k), (n, k)) for m, n, k in shapes]
    return {name: [group[name] for group in groups] for name in groups[0]}


def stacked_arguments(device, sizes, rows, n=72, k=160):
    return operands(device, (rows, k), (len(sizes), n, k)) | {"M_sizes": torch.tensor(sizes, device=device)}


def padded_arguments(device, counts, rows, n=72, k=160):
    given = operands(device, (len(counts), rows, k), (len(counts), n, k))
    return given | {"zero_start_index_M": torch.tensor(counts, device=device)}


def values(codes, scales):
    return codes.float().double() * scales.double()[..., None]


def list_oracle(XQ, WQ, x_scale, w_scale):
    groups = zip(XQ, WQ, x_scale, w_scale, strict=True)
    return [values(x, of_x) @ values(w, of_w).T for x, w, of_x, of_w in groups]


def stacked_oracle(XQ, WQ, x_scale, w_scale, M_sizes):
    return loop_of_matmuls(values(XQ, x_scale), values(WQ, w_scale), M_sizes.tolist())


def padded_oracle(XQ, WQ, x_scale, w_scale, zero_start_index_M):
    y = values(XQ, x_scale) @ values(WQ, w_scale).mT
    for group, count in enumerate(zero_start_index_M.tolist()):
        y[group, count:] = 0
    return y


def assert_result(y, expected):
    assert y.dtype == torch.bfloat16 and y.is_contiguous()
    assert_matmul_close(y, expected.double())


def fill_with_nan(codes, scales):
    codes.view(torch.uint8).fill_(0x7F)
    scales.fill_(math.nan)


with_counts = pytest.mark.parametrize(
    ("function", "arguments", "oracle"),
    [(stacked, stacked_arguments, stacked_oracle), (padded, padded_arguments, padded_oracle)],
    ids=["stacked", "padded"],
)


def test_listed_groups_may_differ_in_every_size(device):
    given = list_arguments(device, [(5, 72, 160), (0, 64, 32), (300, 136, 256), (1, 75, 133)])
    results = listed(**given)
    assert isinstance(results, list)
    for y, expected in zip(results, list_oracle(**given), strict=True):
        assert_result(y, expected)


def test_cat_joins_the_results_of_groups_that_share_n(device):
    given = list_arguments(device, [(5, 72, 160), (0, 72, 160), (17, 72, 64)])
    assert_result(cat(*map(tuple, given.values())), torch.cat(list_oracle(**given)))


@pytest.mark.parametrize("sizes", [[5, 0, 17, 0], [1, 7, 8, 17], [0, 0, 0, 0], [0, 300, 0]], ids=str)
@pytest.mark.parametrize("trailing", [0, 3])
def test_stacked_groups_equal_a_loop_of_matmuls_and_trailing_rows_are_zero(device, sizes, trailing):
    given = stacked_arguments(device, sizes, sum(sizes) + trailing)
    fill_with_nan(given["XQ"][sum(sizes) :], given["x_scale"][sum(sizes) :])
    assert_result(stacked(**given), stacked_oracle(**given))


@pytest.mark.parametrize(
    ("counts", "rows"),
    [([5, 0, 17, 0], 17), ([9, 9], 9), ([0, 0, 0], 4), ([1, 290, 33], 300), ([1], 1), ([0, 0], 0)],
    ids=str,
)
@pytest.mark.parametrize("zeroing", [True, False])
def test_padding_comes_out_zero_whatever_it_holds(device, counts, rows, zeroing):
    given = padded_arguments(device, counts, rows)
    for group, count in enumerate(counts):
        fill_with_nan(given["XQ"][group, count:], given["x_scale"][group, count:])
    assert_result(padded(**given, zeroing_output_tensor=zeroing), padded_oracle(**given))


@with_counts
@pytest.mark.parametrize("shape", [(-1,), (-1, 1), (1, -1), (3, -1), (3, -1, 1)], ids=str)
def test_scales_may_have_any_shape(device, function, arguments, oracle, shape):
    given = arguments(device, [4, 1, 7], 12)
    reshaped = {name: given[name].view(shape) for name in ("x_scale", "w_scale")}
    assert_result(function(**given | reshaped), oracle(**given))


@with_counts
def test_strided_tensors_and_int32_counts_are_accepted(device, function, arguments, oracle):
    def strided(tensor):
        if tensor.dtype == torch.float8_e4m3fn:
            return strided(tensor.view(torch.uint8)).view(tensor.dtype)
        return torch.stack([tensor, torch.zeros_like(tensor)], dim=-1)[..., 0]

    *tensors, counts = arguments(device, [4, 1, 7], 12).values()
    assert_result(function(*map(strided, [*tensors, counts.int()])), oracle(*tensors, counts))


@pytest.mark.parametrize(
    ("function", "arguments", "counts", "on_cpu", "on_gpu"),
    [
        (stacked, stacked_arguments, [4, -1, 2], "M_sizes holds a negative", "negative"),
        (stacked, stacked_arguments, [4, 5, 12], "M_sizes sum to 21, but XQ has 12", "more than the rows"),
        (padded, padded_arguments, [4, -1, 2], "zero_start_index_M holds a negative", "negative"),
        (padded, padded_arguments, [0, 13, 0], "holds 13, but XQ has 12 rows", "more than the rows"),
    ],
)
def test_a_count_out_of_range_is_an_error(device, function, arguments, counts, on_cpu, on_gpu):
    given = arguments(device, counts, 12)
    with pytest.raises(ValueError, match=on_cpu if device == "cpu" else on_gpu):
        function(**given)
        ops.check_errors()


def zero_codes(*shape, dtype=torch.float8_e4m3fn, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("function", "change", "message"),
    [
        (stacked, {"XQ": zero_codes(4, 160, dtype=torch.float8_e5m2)}, "XQ is torch.float8_e5m2"),
        (stacked, {"XQ": zero_codes(2, 2, 160)}, r"must be \[total_M, K\]"),
        (stacked, {"XQ": zero_codes(4, 160, device="meta")}, "XQ is on meta"),
        (stacked, {"WQ": zero_codes(144, 160)}, r"must be \[G, N, K\]"),
        (stacked, {"WQ": zero_codes(2, 72, 32)}, "XQ has K = 160, but WQ has K = 32"),
        (stacked, {"w_scale": torch.ones(72)}, "w_scale has shape .* needs 144 scales"),
        (stacked, {"M_sizes": [2, 2]}, "M_sizes must be a tensor"),
        (stacked, {"M_sizes": torch.tensor([4])}, r"must be \[2 groups\]"),
        (padded, {"XQ": zero_codes(8, 160)}, r"must be \[G, M, K\]"),
        (padded, {"XQ": zero_codes(4, 2, 160)}, "XQ has 4 groups, but WQ has 2"),
        (padded, {"zero_start_index_M": torch.ones(2)}, "zero_start_index_M is torch.float32"),
        (listed, {"WQ": zero_codes(2, 72, 160)}, "WQ must be a list"),
        (listed, {"x_scale": [torch.ones(4)]}, "x_scale has 1 groups, but XQ has 2"),
        (listed, {"x_scale": [torch.ones(4), torch.ones(1)]}, r"x_scale\[1\] has shape \[1\]"),
        (cat, {"XQ": [], "WQ": [], "x_scale": [], "w_scale": []}, "at least one group"),
        (cat, {}, r"N of \[8, 72\]"),
    ],
)
def test_a_bad_argument_is_named(function, change, message):
    lists = list_arguments("cpu", [(4, 72, 160), (4, 8, 160)])
    given = {stacked: stacked_arguments("cpu", [2, 2], 4), padded: padded_arguments("cpu", [2, 2], 4)}
    with pytest.raises((TypeError, ValueError), match=message):
        function(**given.get(function, lists) | change)


@pytest.mark.hopper
@with_counts
@pytest.mark.parametrize("rows", [3, 300, 3000])  # PyTorch sorts long tensors with another kernel
def test_a_graph_replays_with_other_counts(function, arguments, oracle, rows):
    *tensors, counts = arguments("cuda", [1, 1, 1, 0], rows).values()
    function(*tensors, counts)  # builds the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = function(*tensors, counts)
    for other in ([0, 0, 0, rows], [rows - 2, 0, 1, 0], [0, 0, 0, 0]):
        counts.copy_(torch.tensor(other))
        graph.replay()
        assert_result(y, oracle(*tensors, counts))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (listed, lambda: list_arguments("cuda", [(64, 256, 512), (20, 512, 256), (300, 256, 512)])),
        (cat, lambda: list_arguments("cuda", [(64, 256, 512), (20, 256, 512), (300, 256, 512)])),
        # No trailing rows, which FBGEMM leaves unwritten.
        (stacked, lambda: stacked_arguments("cuda", [64, 0, 20, 300], 384, n=256, k=512)),
        (padded, lambda: padded_arguments("cuda", [64, 320, 20, 300], 320, n=256, k=512)),
    ],
    ids=["listed", "cat", "stacked", "padded"],
)
def test_signature_and_result_are_those_of_fbgemm(function, arguments):
    pytest.importorskip("fbgemm_gpu.experimental.gen_ai")
    original = getattr(torch.ops.fbgemm, function.__name__)
    assert [(ours.name, ours.default) for ours in inspect.signature(function).parameters.values()] == [
        (theirs.name, theirs.default_value if theirs.has_default_value() else inspect.Parameter.empty)
        for theirs in original.default._schema.arguments
    ]
    given = arguments()
    y, expected = function(**given), original(**given)
    for ours, theirs in zip(y, expected, strict=True) if function is listed else [(y, expected)]:
        assert ours.dtype == theirs.dtype
        assert_result(ours, theirs)
