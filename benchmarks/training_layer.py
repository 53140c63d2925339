"""A layer of experts, forward and backward, in milliseconds: in bf16, in our FP8, and in DeepSpeed's.

python benchmarks/training_layer.py [--results FOLDER]

Each pass gives the gradients of the input, the routing weights and both weights. DeepSpeed's GEMMs take
the place of ours in our layer, so the two share their routing and their gated activation.
"""

import argparse
import copy
import statistics
import time
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from unittest import mock

import torch

import narrowcast
from moe_layer import stock_layer
from narrowcast.module_inject.layers.fp8_weight_cache import TRIAL_STEPS
from narrowcast.ops.gemm import TrainedWeight
from tables import Table, add_results_option, device_name, print_header, print_row
from timing import WORKLOADS, check_close

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONTENDERS = ("bf16", "fp8", "fp8, kept", "subchannel")
RESULTS = ("output", "input's gradient", "routing's gradient", "gate_up's gradient", "down's gradient")
TOLERANCE = 0.1  # a matmul of two E4M3 operands is off by 4%, and a result has passed through up to four
HEAD_START_CYCLES = 30_000_000  # about 15 ms
MAX_COMPARED = 2**26  # values; the fp32 copies of a whole gradient would be large

Pass = Callable[[], list[torch.Tensor]]


def subchannel_matmul(weight: TrainedWeight, x: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
    from deepspeed.runtime.quantization.config import SubchannelQuantizedMatmulConfig
    from deepspeed.runtime.quantization.subchannel import subchannel_grouped_matmul

    # Rounding to nearest, as we do; its default for gradients is stochastic.
    gemm = {"format": "e4m3", "block_size": 0}
    recipe = SubchannelQuantizedMatmulConfig(enabled=True, forward=gemm, dx=gemm, dw=gemm)
    ends = sizes.cumsum(0, dtype=torch.int32)
    y: torch.Tensor = subchannel_grouped_matmul(x, weight.values, ends, recipe)
    return y


def make_passes(shape: dict[str, int], tokens: int) -> dict[str, Pass]:
    stock = stock_layer(**shape, device=DEVICE)
    each_time, kept = copy.deepcopy(stock), copy.deepcopy(stock)
    for layer in (each_time, kept):
        narrowcast.inject(layer, {"narrowcast": {"training": "fp8"}})
    each_time.eval()  # in which nothing is kept
    x, gradient = torch.randn(2, tokens, shape["hidden"], device=DEVICE, dtype=torch.bfloat16)
    logits, ids = torch.randn(tokens, shape["experts"], device=DEVICE).topk(shape["top_k"])
    x, weights = x.clone().requires_grad_(), logits.softmax(-1).bfloat16().requires_grad_()

    def run(layer: torch.nn.Module) -> list[torch.Tensor]:
        y = layer(x, ids, weights)
        return [y.detach(), *torch.autograd.grad(y, (x, weights, *layer.parameters()), gradient)]

    def run_subchannel() -> list[torch.Tensor]:
        with mock.patch.object(TrainedWeight, "gemm", subchannel_matmul):
            return run(each_time)

    optimizer = torch.optim.SGD(kept.parameters())
    for _ in range(TRIAL_STEPS):  # without gradients, these change no weight
        kept.as_experts()
        optimizer.step()
    assert kept.as_experts().down.kept is not None, "there is no room for the FP8 weight cache"
    passes = (*(partial(run, layer) for layer in (stock, each_time, kept)), run_subchannel)
    return dict(zip(CONTENDERS, passes, strict=True))


def those_that_are_right(passes: Mapping[str, Pass]) -> dict[str, Pass]:
    def sample(result: torch.Tensor) -> torch.Tensor:
        return result[:: -(-result.numel() // MAX_COMPARED)].clone()

    expected, right = list(map(sample, passes["bf16"]())), {}
    for name, run in passes.items():
        try:
            for what, given, wanted in zip(RESULTS, map(sample, run()), expected, strict=True):
                check_close(f"{name}: the {what}", given, wanted, TOLERANCE)
            right[name] = run
        except Exception:  # the others are still worth timing
            traceback.print_exc(limit=-3)
    return right


def milliseconds(run: Pass, head_start: bool) -> float:
    """With a head start, the GPU's time alone, as in a graph: it waits while the host queues the pass."""
    run()
    if DEVICE == "cpu":
        began = time.perf_counter()
        run()
        return 1e3 * (time.perf_counter() - began)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    if head_start:
        torch.cuda._sleep(HEAD_START_CYCLES)
    else:
        torch.cuda.synchronize()
    start.record()
    run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def measure(passes: Mapping[str, Pass], repeats: int, head_start: bool) -> dict[str, float]:
    names = list(passes)
    times: dict[str, list[float]] = {name: [] for name in names}
    for repeat in range(repeats):
        first = repeat % len(names)  # nobody always follows the hottest contender
        for name in names[first:] + names[:first]:
            times[name].append(milliseconds(passes[name], head_start))
    return {name: statistics.median(each) for name, each in times.items()}


def speeds_against_bf16(rows: list[dict[str, float]]) -> dict[str, float]:
    complete = [name for name in CONTENDERS if all(name in times for times in rows)]
    return {
        name: statistics.geometric_mean(times["bf16"] / times[name] for times in rows) for name in complete
    }


def cells(name: str, *columns: Mapping[str, float]) -> list[str]:
    return [f"{column[name]:.2f}" if name in column else "failed" for column in columns]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS["moe"], default=list(WORKLOADS["moe"]))
    parser.add_argument("--peers", nargs="*", choices=["subchannel"], default=["subchannel"])
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--shrink", type=int, default=1, help="divides the widths, for a trial on the CPU")
    parser.add_argument("--repeats", type=int, default=5)
    add_results_option(parser)
    args = parser.parse_args()
    torch.manual_seed(0)

    print(f"{device_name()}; milliseconds")
    names = [*CONTENDERS[:-1], *args.peers]
    table = Table(args.results, "training_layer", "model", "contender", "queued", "from idle")
    figures: dict[str, dict[str, float]] = {}
    from_idle: dict[str, dict[str, float]] = {}
    for model in args.models:
        shape = WORKLOADS["moe"][model]
        widths = {key: shape[key] // args.shrink for key in ("hidden", "intermediate")}
        passes = make_passes(shape | widths, args.tokens)
        passes = those_that_are_right({name: passes[name] for name in names})
        figures[model] = measure(passes, args.repeats, head_start=True)
        from_idle[model] = measure(passes, args.repeats, head_start=False)
        del passes
        torch.cuda.empty_cache()
        for name in names:
            table.add(model, name, *cells(name, figures[model], from_idle[model]))

    means = [speeds_against_bf16(list(by_model.values())) for by_model in (figures, from_idle)]
    print_header("speed against bf16, geometric mean", "queued", "from idle")
    for name in names:
        print_row([name, *cells(name, *means)])


if __name__ == "__main__":
    main()
