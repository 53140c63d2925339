"""An injected layer of experts beside transformers' own in bf16, from bf16 in to bf16 out, in microseconds.

python benchmarks/moe_layer.py [--schemes fp8 int4] [--results FOLDER]
"""

import argparse
import copy
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import narrowcast
from tables import Table, add_results_option, print_header, print_row, save_json
from timing import WORKLOADS, Call, check_close, microseconds

# The scheme, and how far quantizing may take the layer from bf16's result.
SCHEMES = {
    "fp8": ({"weights": "fp8"}, 0.08),
    "fp8 blocks": ({"weights": "fp8", "group_size": [128, 128]}, 0.08),
    "fp6": ({"weights": "fp6"}, 0.11),
    "fp4": ({"weights": "fp4"}, 0.21),
    "int4": ({"weights": "int4"}, 0.21),
}
EAGER_CALLS = 200


class Result(NamedTuple):
    model: str
    tokens: int
    mode: str  # "graph" or "eager"
    times: dict[str, float]


def stock_layer(
    experts: int, top_k: int, hidden: int, intermediate: int, device: str = "cuda"
) -> torch.nn.Module:
    config = MixtralConfig(
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_local_experts=experts,
        num_experts_per_tok=top_k,
    )
    config._experts_implementation = "grouped_mm"
    with torch.device(device):
        layer: torch.nn.Module = MixtralExperts(config).bfloat16()
    for weight in layer.parameters():
        weight.data.normal_(std=weight.shape[-1] ** -0.5)
    return layer


def eager_microseconds(call: Call) -> float:
    """By the wall clock, over calls in a row: the host's time or the GPU's, whichever is longer."""
    times = []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(EAGER_CALLS):
            call()
        torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - start) / EAGER_CALLS)
    return statistics.median(times)


def measure(model: str, shape: dict[str, int], schemes: list[str]) -> Iterator[Result]:
    layers = {"bf16": stock_layer(**shape)}
    for scheme in schemes:
        layers[scheme] = copy.deepcopy(layers["bf16"])
        narrowcast.inject(layers[scheme], {"narrowcast": SCHEMES[scheme][0]})
    for tokens in WORKLOADS["moe_tokens"]:
        x = torch.randn(tokens, shape["hidden"], device="cuda", dtype=torch.bfloat16)
        logits, ids = torch.randn(tokens, shape["experts"], device="cuda").topk(shape["top_k"])
        calls = {
            name: partial(layer, x, ids, logits.softmax(-1).bfloat16()) for name, layer in layers.items()
        }
        for scheme in schemes:
            check_close(scheme, calls[scheme](), calls["bf16"](), SCHEMES[scheme][1])
        yield Result(model, tokens, "graph", microseconds(calls))
        if tokens == 1:
            yield Result(model, 1, "eager", {name: eager_microseconds(call) for name, call in calls.items()})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    add_results_option(parser)
    args = parser.parse_args()
    torch.manual_seed(0)

    print(torch.cuda.get_device_name())
    table = Table(args.results, "moe_layer", "model", "tokens", "mode", "bf16", *args.schemes)
    results = []
    for model, shape in WORKLOADS["moe"].items():
        for result in measure(model, shape, args.schemes):
            table.add(model, result.tokens, result.mode, *(f"{time:.0f}" for time in result.times.values()))
            results.append(result)

    in_graphs = [result for result in results if result.mode == "graph"]
    print_header("speed against bf16", *map(str, WORKLOADS["moe_tokens"]), "all", "worst")
    figures = {}
    for scheme in args.schemes:
        ratios = [(result.tokens, result.times["bf16"] / result.times[scheme]) for result in in_graphs]
        figures[scheme] = {
            tokens: statistics.geometric_mean(ratio for count, ratio in ratios if count == tokens)
            for tokens in WORKLOADS["moe_tokens"]
        }
        means, worst = figures[scheme].values(), min(ratio for _, ratio in ratios)
        print_row([scheme, *(f"{ratio:.2f}" for ratio in (*means, statistics.geometric_mean(means), worst))])
    save_json(args.results, "moe_layer", figures)


if __name__ == "__main__":
    main()
