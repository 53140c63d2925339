"""The FP8 grouped GEMM beside PyTorch's, FBGEMM's and DeepGEMM's, in microseconds, on quantized operands.

python benchmarks/grouped_gemm.py [--skewed] [--other-models] [--results FOLDER]
"""

import argparse
import importlib
import importlib.util
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import torch
import torch.nn.functional as F

from narrowcast import ops
from tables import Table, add_results_option, print_header, print_row, save_json
from timing import WORKLOADS, check_close, microseconds, roofline_microseconds

OTHER_MODELS = {
    "granite-1b": {"experts": 32, "top_k": 8, "hidden": 1024, "intermediate": 512},
    "gpt-oss-20b": {"experts": 32, "top_k": 4, "hidden": 2880, "intermediate": 2880},
    "deepseek-v2-lite": {"experts": 64, "top_k": 6, "hidden": 2048, "intermediate": 1408},
}
OPTIONAL_PEERS = {"FBGEMM": "fbgemm_gpu", "DeepGEMM": "deep_gemm"}

Gemm = Callable[[], torch.Tensor]


class Case(NamedTuple):
    name: str
    tokens: int
    x: torch.Tensor
    weight: torch.Tensor
    sizes: torch.Tensor | None  # of the groups; None for a dense layer


def route(tokens: int, experts: int, top_k: int, skewed: bool) -> torch.Tensor:
    """Group sizes from a seeded top-k. Skewed, expert e is chosen in proportion to 1 / (e + 1)."""
    odds = 1 / torch.arange(1, experts + 1) if skewed else torch.ones(experts)
    ids = torch.multinomial(odds.expand(tokens, -1), top_k, generator=torch.Generator().manual_seed(tokens))
    return ids.flatten().bincount(minlength=experts).cuda()


def cases(
    models: dict[str, dict[str, int]], skewed: bool, token_counts: Sequence[int] = WORKLOADS["moe_tokens"]
) -> Iterator[Case]:
    for model, shape in models.items():
        experts, hidden, intermediate = shape["experts"], shape["hidden"], shape["intermediate"]
        for projection, n, k in (("up", 2 * intermediate, hidden), ("down", hidden, intermediate)):
            weights = torch.randn(experts, n, k, device="cuda", dtype=torch.bfloat16)
            for tokens in token_counts:
                x = torch.randn(tokens * shape["top_k"], k, device="cuda", dtype=torch.bfloat16)
                sizes = route(tokens, experts, shape["top_k"], skewed)
                yield Case(f"{model} {projection}", tokens, x, weights, sizes)


def deep_gemm_call(x: torch.Tensor, weights: torch.Tensor, sizes: torch.Tensor) -> tuple[Gemm, torch.Tensor]:
    """It takes block scales, and groups padded (untimed) to 128 rows. Also gives the real rows."""
    deep_gemm = importlib.import_module("deep_gemm")
    padded = (sizes + 127) // 128 * 128
    rows = torch.arange(len(x), device="cuda") + (
        padded.cumsum(0) - padded - sizes.cumsum(0) + sizes
    ).repeat_interleave(sizes)
    group_of_row = torch.arange(len(sizes), device="cuda", dtype=torch.int32).repeat_interleave(padded)
    a, b = in_blocks(x.new_zeros(len(group_of_row), x.shape[1]).index_copy_(0, rows, x), weights)
    operands = (float8(a), a.scales.T.contiguous().T), (float8(b), b.scales)
    out = x.new_empty(len(group_of_row), weights.shape[1])

    def call() -> torch.Tensor:
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*operands, out, group_of_row)
        return out

    return call, rows


def in_blocks(x: torch.Tensor, weights: torch.Tensor) -> tuple[ops.QuantizedTensor, ops.QuantizedTensor]:
    return ops.quantize(x, "fp8", 128), ops.quantize(weights, "fp8", (128, 128))


def float8(q: ops.QuantizedTensor) -> torch.Tensor:
    return q.codes.view(torch.float8_e4m3fn)


def checked_contenders(
    x: torch.Tensor, weights: torch.Tensor, sizes: torch.Tensor, peers: list[str]
) -> dict[str, Gemm]:
    xq, wq, ends = ops.quantize(x, "fp8"), ops.quantize(weights, "fp8"), sizes.cumsum(0, dtype=torch.int32)
    scales = xq.scales.squeeze(-1), wq.scales.squeeze(-1)
    scaled_mm = partial(
        torch._scaled_grouped_mm, float8(xq), float8(wq).mT, *scales, ends, out_dtype=torch.bfloat16
    )
    calls: dict[str, Gemm] = {
        "ours": partial(ops.grouped_gemm, xq, wq, sizes),
        "ours, fp32 sums": partial(ops.grouped_gemm, xq, wq, sizes, fast_accum=False),
        "ours, blocks": partial(ops.grouped_gemm, *in_blocks(x, weights), sizes),
        "bf16": partial(F.grouped_mm, x, weights.mT, offs=ends),
        "torch FP8": scaled_mm,
        "torch FP8 fast": partial(scaled_mm, use_fast_accum=True),
    }
    if "FBGEMM" in peers:
        importlib.import_module("fbgemm_gpu.experimental.gen_ai")
        calls["FBGEMM"] = partial(
            torch.ops.fbgemm.f8f8bf16_rowwise_grouped_stacked, float8(xq), float8(wq), *scales, sizes
        )
    expected = scaled_mm()
    for name, call in calls.items():
        check_close(name, call(), expected, 0.07 if name in ("bf16", "ours, blocks") else 0.006)
    if "DeepGEMM" in peers:
        calls["DeepGEMM"], rows = deep_gemm_call(x, weights, sizes)
        check_close("DeepGEMM", calls["DeepGEMM"]()[rows], expected, 0.07)
    return calls


def errors_of(
    calls: dict[str, Gemm], x: torch.Tensor, weights: torch.Tensor, sizes: torch.Tensor
) -> dict[str, float]:
    """Of those that take row scales, against an fp32 matmul of the same codes, over the first group."""
    group = int(sizes.nonzero()[0])
    a, b = (
        ops.dequantize(ops.quantize(t, "fp8"), torch.float32) for t in (x[: sizes[group]], weights[group])
    )
    exact = a @ b.T
    names = [name for name in ("ours", "ours, fp32 sums", "FBGEMM") if name in calls]
    return {name: check_close(name, calls[name]()[: len(a)], exact, 0.01) for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_results_option(parser)
    parser.add_argument("--skewed", action="store_true", help="route most tokens to a few experts")
    parser.add_argument("--other-models", action="store_true", help="shapes that are not in workloads.json")
    args = parser.parse_args()
    peers = [name for name, module in OPTIONAL_PEERS.items() if importlib.util.find_spec(module)]
    print(f"{torch.cuda.get_device_name()}; not installed: {sorted(OPTIONAL_PEERS.keys() - peers) or 'none'}")

    torch.manual_seed(0)
    shares: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    errors, leads, table = [], [], None
    stem = "grouped_gemm" + "_skewed" * args.skewed + "_other_models" * args.other_models
    for name, tokens, x, weights, sizes in cases(
        OTHER_MODELS if args.other_models else WORKLOADS["moe"], args.skewed
    ):
        calls = checked_contenders(x, weights, sizes, peers)
        errors.append(errors_of(calls, x, weights, sizes))
        times = microseconds(calls)
        roofline = roofline_microseconds(
            int(sizes.count_nonzero()) * weights[0].numel(), 2 * len(x) * weights[0].numel()
        )
        table = table or Table(args.results, stem, "shape", "tokens", "roofline", *times)
        table.add(name, tokens, *(f"{time:.0f}" for time in (roofline, *times.values())))
        times["best peer"] = min(time for contender, time in times.items() if "ours" not in contender)
        leads.append(times["best peer"] / times["ours"])
        for contender, time in times.items():
            shares[contender][tokens].append(roofline / time)

    print_header("share of the roofline", *map(str, WORKLOADS["moe_tokens"]), "all")
    figures = {
        name: {n: geometric_mean(values) for n, values in by_tokens.items()}
        for name, by_tokens in shares.items()
    }
    for contender, means in figures.items():
        print_row([contender, *(f"{mean:.3f}" for mean in (*means.values(), geometric_mean(means.values())))])
    print(
        f"\nagainst the best peer: {geometric_mean(leads):.3f} in geometric mean, {min(leads):.3f} at worst"
    )

    print_header("relative error", "least", "most", "least share of ours")
    for name in errors[0]:
        own = [case[name] for case in errors]
        print_row(
            [
                name,
                f"{min(own):.2e}",
                f"{max(own):.2e}",
                f"{min(case[name] / case['ours'] for case in errors):.4f}",
            ]
        )
    save_json(args.results, stem, figures)


if __name__ == "__main__":
    main()
