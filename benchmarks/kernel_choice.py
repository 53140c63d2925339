"""Each GEMM kernel's time when it is forced, over that of the kernel which "auto" picks.

python benchmarks/kernel_choice.py [--formats fp8/row fp4/32] [--results FOLDER]
"""

import argparse
from collections import defaultdict
from functools import partial
from itertools import groupby
from statistics import geometric_mean

import torch

from grouped_gemm import Case
from narrowcast import ops
from narrowcast.ops.gemm import KERNELS
from tables import Table, add_results_option
from timing import WORKLOADS, check_close, microseconds
from weight_formats import FORMATS, cases_of

TOKENS = {"dense": [1, 16, 32, 128, 256, 2048, 4096], "grouped": WORKLOADS["moe_tokens"]}
TIMED = [name for name in KERNELS if name != "reference"]
TOLERANCE = 0.04  # some kernels round to FP8, and others do not


def can_run(q: ops.QuantizedTensor, kernel: str) -> bool:
    try:
        ops.select_kernel(q, kernel=kernel)
    except ValueError:
        return False
    return True


def times_over_the_chosen(case: Case, q: ops.QuantizedTensor) -> dict[str, float]:
    x, sizes = case.x, case.sizes
    gemm = partial(ops.linear, x, q) if sizes is None else partial(ops.grouped_gemm, x, q, sizes)
    calls = {name: partial(gemm, kernel=name) for name in TIMED if can_run(q, name)}
    expected = gemm()
    for name, call in calls.items():
        check_close(name, call(), expected, TOLERANCE)
    times = microseconds(calls)
    chosen = times[ops.select_kernel(q, rows=len(x)).name]
    return {name: time / chosen for name, time in times.items()}


def summarize(by_shape: dict[str, dict[str, float]]) -> list[str]:
    """Each kernel's geometric mean, and the largest miss: its ratio, its kernel and its shape."""
    columns = ([ratios[name] for ratios in by_shape.values() if name in ratios] for name in TIMED)
    means = [f"{geometric_mean(column):.2f}" if column else "" for column in columns]
    least, kernel, shape = min((r, k, shape) for shape, ratios in by_shape.items() for k, r in ratios.items())
    return [*means, *((f"{least:.2f}", kernel, shape) if least < 1 else ("", "", ""))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["fp8/row", "fp6/row"])
    add_results_option(parser)
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}; time over the chosen kernel's, in geometric mean over the shapes")

    torch.manual_seed(0)
    rows: dict[tuple[str, str, int], dict[str, dict[str, float]]] = defaultdict(dict)
    for kind, token_counts in TOKENS.items():
        for shape, group in groupby(cases_of(kind, token_counts), lambda case: case.name):
            of_weight = list(group)
            for format in args.formats:
                q = ops.quantize(of_weight[0].weight, *FORMATS[format])
                for case in of_weight:
                    rows[format, kind, case.tokens][shape] = times_over_the_chosen(case, q)
    miss = "largest miss", "by kernel", "on shape"
    table = Table(args.results, "kernel_choice", "format", "kind", "tokens", *TIMED, *miss)
    for key in sorted(rows, key=lambda key: args.formats.index(key[0])):
        table.add(*key, *summarize(rows[key]))


if __name__ == "__main__":
    main()
