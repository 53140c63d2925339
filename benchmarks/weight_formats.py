"""Dense and grouped layers in each format beside PyTorch's bf16 and Humming's, from bf16 in to bf16 out.

python benchmarks/weight_formats.py [--kinds dense] [--tokens 1 16] [--formats fp4/32] [--no-humming]
    [--many-tokens | --imports] [--other-models] [--results FOLDER]
"""

import argparse
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby
from statistics import geometric_mean
from typing import NamedTuple

import torch
import torch.nn.functional as F

import humming_peer
from grouped_gemm import OTHER_MODELS, Case, Gemm, cases
from narrowcast import ops
from narrowcast.ops.gemm.kernels.mixed_input import as_multiplied
from narrowcast.ops.quant import GroupSize, int4
from tables import Table, add_results_option, print_header, print_row
from timing import WORKLOADS, check_close, microseconds, roofline_microseconds

FORMATS: dict[str, tuple[str, GroupSize]] = {
    "fp8/row": ("fp8", "row"),
    "fp6/row": ("fp6", "row"),
    "fp6_e2m3/64": ("fp6_e2m3", 64),
    "fp4/32": ("fp4", 32),
    "fp4/128": ("fp4", 128),
    "int4/128": ("int4", 128),
    "nvfp4/16": ("nvfp4", 16),
    "int4/128/symmetric": ("int4", 128),
    "int4/32": ("int4", 32),
    "int4/32/compact": ("int4", 32),
    "int4/128/act_order": ("int4", 128),
}
# Imported layouts are compared with one of ours, in place of Humming. Plain GPTQ is int4/128 itself.
BASELINES = {
    "nvfp4/16": "fp4/32",
    "int4/128/symmetric": "int4/128",
    "int4/32/compact": "int4/32",
    "int4/128/act_order": "int4/128",
}
OUR_FORMATS = [format for format in FORMATS if format not in (*BASELINES, "int4/32")]
FEW_TOKENS = {"dense": [1, 16, 64, 128], "grouped": [1, 16, 128]}
MANY_TOKENS = {"dense": [256, 1024, 4096], "grouped": [1024, 8192]}
IMPORT_TOKENS = {"dense": [1, 16, 4096], "grouped": [1, 16, 4096]}
# Of Qwen2.5-7B, Qwen2.5-14B and Llama-3.2-1B.
OTHER_DENSE = [(3584, 3584), (37888, 3584), (5120, 13824), (2048, 8192)]
DECODE_TOKENS = (1, 16)
LARGE_BYTES = 50e6
# Ours is held to its own dequantized weight, and Humming, whose codes are not ours, to the original.
OUR_TOLERANCE, HUMMING_TOLERANCE = 0.01, 0.16


class Result(NamedTuple):
    """One format in one case. Times are in microseconds."""

    kind: str
    shape: str
    tokens: int
    format: str
    kernel: str
    stored_bytes: int
    touched_bytes: int
    roofline: float
    ours: float
    bf16: float
    humming: float | None


def cases_of(kind: str, token_counts: list[int], other_models: bool = False) -> Iterator[Case]:
    if kind == "grouped":
        yield from cases(
            OTHER_MODELS if other_models else WORKLOADS["moe"], skewed=False, token_counts=token_counts
        )
        return
    for n, k in OTHER_DENSE if other_models else WORKLOADS["dense_out_in"]:
        weight = torch.randn(n, k, device="cuda", dtype=torch.bfloat16)
        for tokens in token_counts:
            x = torch.randn(tokens, k, device="cuda", dtype=torch.bfloat16)
            yield Case(f"{n} x {k}", tokens, x, weight, None)


@contextmanager
def noting_failure(what: str, failures: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failures.append(what)
        print(f"{what} failed, and is left out: {error!r:.300}", file=sys.stderr, flush=True)


def pytorch_gemm(x: torch.Tensor, weight: torch.Tensor, sizes: torch.Tensor | None) -> Gemm:
    if sizes is None:
        return partial(F.linear, x, weight)
    return partial(F.grouped_mm, x, weight.mT, offs=sizes.cumsum(0, dtype=torch.int32))


def quantized(weight: torch.Tensor, format: str) -> ops.QuantizedTensor:
    q = ops.quantize(weight, *FORMATS[format])
    if format.endswith("symmetric"):
        return replace(q, scales=int4.compact(q.scales, torch.bfloat16, symmetric=True))
    if format.endswith("compact"):  # as GPTQ's are in groups of 32
        return replace(q, scales=int4.compact(q.scales, torch.float16, symmetric=False))
    if format.endswith("act_order"):
        return replace(q, perm=torch.rand(*q.shape[:-2], q.shape[-1], device=q.device).argsort().int())
    return q


def our_checked_gemm(case: Case, q: ops.QuantizedTensor) -> Gemm:
    x, sizes = case.x, case.sizes
    call = partial(ops.linear, x, q) if sizes is None else partial(ops.grouped_gemm, x, q, sizes)
    choice = ops.select_kernel(q, rows=len(x))
    is_converted = choice.name in ("mixed_input", "convert_matmul")
    weight = as_multiplied(q).bfloat16() if is_converted else ops.dequantize(q)
    if choice.activations == "fp8":
        x = ops.dequantize(ops.quantize(x, "fp8", "row"))
    check_close(choice.name, call(), pytorch_gemm(x, weight, sizes)(), OUR_TOLERANCE)
    return call


def time_case(
    case: Case, ours: dict[str, ops.QuantizedTensor], peers: dict[str, torch.nn.Module], failures: list[str]
) -> dict[str, float]:
    calls = {"bf16": pytorch_gemm(case.x, case.weight, case.sizes)}
    for format, q in ours.items():
        with noting_failure(f"{format} on {case.name} at {case.tokens}", failures):
            calls[format] = our_checked_gemm(case, q)
        if format in peers:
            with noting_failure(f"Humming {format} on {case.name} at {case.tokens}", failures):
                call = humming_peer.gemm(peers[format], case.x, case.sizes)
                check_close("Humming", call(), calls["bf16"](), HUMMING_TOLERANCE)
                calls[f"Humming {format}"] = call
    return microseconds(calls)


def measure_weight(
    kind: str,
    of_weight: list[Case],
    formats: list[str],
    with_humming: bool,
    many_tokens: bool,
    failures: list[str],
    table: Table,
) -> Iterator[Result]:
    weight = of_weight[0].weight
    ours = {format: quantized(weight, format) for format in formats}
    peers = {}
    if with_humming and weight.shape[-1] % 128 == 0:  # it takes whole groups only
        for format in with_peers(formats):
            with noting_failure(f"Humming {format} on {of_weight[0].name}", failures):
                peers[format] = humming_peer.quantize(weight, *FORMATS[format], fp8_input=many_tokens)

    for case in of_weight:
        times = time_case(case, ours, peers, failures)
        pairs = [(times.get(format), times.get(f"Humming {format}")) for format in formats]
        cells = (time_cell(times.get(name)) for name in contenders(formats, with_humming))
        table.add(kind, case.name, case.tokens, *cells)
        share_touched = 1 if case.sizes is None else int(case.sizes.count_nonzero()) / len(case.sizes)
        for (format, q), (time, humming) in zip(ours.items(), pairs, strict=True):
            if time is not None:
                touched = round(share_touched * q.nbytes)
                yield Result(
                    kind=kind,
                    shape=case.name,
                    tokens=case.tokens,
                    format=format,
                    kernel=ops.select_kernel(q, rows=len(case.x)).name,
                    stored_bytes=q.nbytes,
                    touched_bytes=touched,
                    roofline=roofline_microseconds(touched, 2 * len(case.x) * weight.shape[-2:].numel()),
                    ours=time,
                    bf16=times["bf16"],
                    humming=humming,
                )


def with_peers(formats: list[str]) -> list[str]:
    return [format for format in formats if format not in BASELINES]


def contenders(formats: list[str], with_humming: bool) -> list[str]:
    return ["bf16", *formats, *(f"Humming {format}" for format in with_peers(formats) if with_humming)]


def time_cell(time: float | None) -> str:
    return "" if time is None else f"{time:.1f}" if time < 100 else f"{time:.0f}"


def print_means(
    title: str, formats: list[str], ratios: Iterable[tuple[Result, float]], with_totals: bool = True
) -> None:
    """A table of geometric means: a row for each kind and number of tokens, and a column for each format."""
    rows: dict[str, list[tuple[Result, float]]] = {}
    for kind, group in groupby(ratios, lambda pair: pair[0].kind):
        pairs = sorted(group, key=lambda pair: pair[0].tokens)
        rows |= {f"{kind}, {n}": list(row) for n, row in groupby(pairs, lambda pair: pair[0].tokens)}
        if with_totals:
            rows[f"{kind}, together"] = pairs
    if rows:
        print_header(title, *formats)
    for label, pairs in rows.items():
        columns = [[ratio for result, ratio in pairs if result.format == format] for format in formats]
        print_row([label, *(f"{geometric_mean(column):.3f}" if column else "" for column in columns)])


def print_summaries(results: list[Result], formats: list[str]) -> None:
    shares = [(r, r.roofline / r.ours) for r in results if r.tokens in DECODE_TOKENS]
    title = f"share of the roofline, {LARGE_BYTES / 1e6:.0f} MB or more"
    print_means(
        f"{title} stored", formats, [(r, share) for r, share in shares if r.stored_bytes >= LARGE_BYTES]
    )
    touched = [(r, share) for r, share in shares if r.kind == "grouped" and r.touched_bytes >= LARGE_BYTES]
    print_means(f"{title} touched", formats, touched)
    print_means("speed against Humming", formats, [(r, r.humming / r.ours) for r in results if r.humming])
    times = {(r.shape, r.tokens, r.format): r.ours for r in results}
    baselines = [(r, times.get((r.shape, r.tokens, BASELINES.get(r.format, "")))) for r in results]
    over_baselines = [(r, r.ours / baseline) for r, baseline in baselines if baseline]
    print_means("time over our own format's", list(BASELINES), over_baselines, with_totals=False)
    print_means("speed against bf16", formats, [(r, r.bf16 / r.ours) for r in results], with_totals=False)

    print_header("worst case", "time over bf16's", "shape", "tokens", "kernel")
    for (kind, format), group in groupby(
        sorted(results, key=lambda r: (r.kind, formats.index(r.format))), lambda r: (r.kind, r.format)
    ):
        worst = max(group, key=lambda r: r.ours / r.bf16)
        ratio = f"{worst.ours / worst.bf16:.3f}"
        print_row([f"{kind} {format}", ratio, worst.shape, worst.tokens, worst.kernel])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=FEW_TOKENS, default=list(FEW_TOKENS))
    parser.add_argument("--tokens", type=int, nargs="+")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--many-tokens", action="store_true", help="with FP8 activations for Humming")
    modes.add_argument("--imports", action="store_true", help="NVFP4 and GPTQ beside our FP4 and INT4")
    parser.add_argument("--formats", nargs="+", choices=FORMATS)
    parser.add_argument("--no-humming", action="store_true")
    parser.add_argument("--other-models", action="store_true", help="shapes that are not in workloads.json")
    add_results_option(parser)
    args = parser.parse_args()
    imports = [*dict.fromkeys(BASELINES.values()), *BASELINES]
    args.formats = args.formats or (imports if args.imports else OUR_FORMATS)
    with_humming = not (args.no_humming or args.imports) and humming_peer.is_installed()
    peer = "with Humming" if with_humming else "without Humming"
    print(f"{torch.cuda.get_device_name()}; microseconds, {peer}")

    torch.manual_seed(0)
    results: list[Result] = []
    failures: list[str] = []
    name, tokens = (
        ("weight_formats_many_tokens", MANY_TOKENS) if args.many_tokens else ("weight_formats", FEW_TOKENS)
    )
    if args.imports:
        name, tokens = "weight_formats_imports", IMPORT_TOKENS
    name += "_other_models" * args.other_models
    table = Table(args.results, name, "kind", "shape", "tokens", *contenders(args.formats, with_humming))
    for kind in args.kinds:
        of_kind = cases_of(kind, args.tokens or tokens[kind], args.other_models)
        for _, of_weight in groupby(of_kind, lambda case: case.name):
            results += measure_weight(
                kind, list(of_weight), args.formats, with_humming, args.many_tokens, failures, table
            )
    print_summaries(results, args.formats)
    if failures:
        sys.exit(f"\nfailed, and left out of these means: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
