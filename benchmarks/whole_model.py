"""Full-size Qwen3-30B-A3B with random weights, in bf16 and then quantized: memory, decode and prefill.

deepspeed --num_gpus 1 benchmarks/whole_model.py --deepspeed_config examples/fp8.json
"""

import argparse
import gc
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
from transformers import PreTrainedModel

import narrowcast
from full_models import MODELS, full_model
from narrowcast.footprint import Generation
from narrowcast.generation import Generator
from planned_memory import planned_bytes
from tables import add_results_option, print_header, print_row, save_json
from timing import PROMPT_TOKENS, Call, step_milliseconds

PREFILL_TOKENS = 8192
PREFILL = Generation(1, PREFILL_TOKENS, PREFILL_TOKENS)

Generate = Callable[..., torch.Tensor]


def qwen3_30b_a3b(layers: int | None, device: str = "cuda") -> PreTrainedModel:
    return full_model("Qwen3-30B-A3B", layers, device)


def milliseconds(call: Call, repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def prefill_milliseconds(model: PreTrainedModel, prompt: torch.Tensor) -> float:
    run = partial(model, prompt, logits_to_keep=1)
    run()
    return milliseconds(run, 3)


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--deepspeed_config", required=True)
    parser.add_argument("--local_rank", type=int, help="set by the deepspeed launcher")
    parser.add_argument("--layers", type=int, default=48)
    return parser


def parser_for_any_model(description: str | None) -> argparse.ArgumentParser:
    parser = argument_parser(description)
    parser.add_argument("--model", choices=MODELS, default=next(iter(MODELS)))
    add_results_option(parser)
    parser.set_defaults(layers=None)
    return parser


def measure(
    model: PreTrainedModel, generate: Generate, tokens: torch.Tensor, prefill: bool = True, planned: int = 0
) -> Iterator[tuple[str, float]]:
    gc.collect()
    yield "memory, GB", torch.cuda.memory_allocated() / 1e9
    if prefill:
        torch.cuda.reset_peak_memory_stats()
        yield f"prefill of {PREFILL_TOKENS}, ms", prefill_milliseconds(model, tokens)
        yield "peak in prefill, GB", torch.cuda.max_memory_allocated() / 1e9
    if planned:
        yield "planned peak, GB", planned / 1e9
    yield "tokens a second", 1e3 / step_milliseconds(generate, tokens[:, :PROMPT_TOKENS])


@torch.no_grad()
def main() -> None:
    parser = argument_parser(__doc__)
    kinds = ["grouped_mm", "batched_mm"]
    parser.add_argument(
        "--bf16",
        nargs="*",
        choices=kinds,
        default=kinds,
        help="transformers' experts to time; none skips bf16",
    )
    add_results_option(parser)
    args = parser.parse_args()
    warnings.filterwarnings("error", "narrowcast")  # a fallback is not what a row claims to time
    torch.manual_seed(0)
    model = qwen3_30b_a3b(args.layers)
    tokens = torch.randint(model.config.vocab_size, (1, PREFILL_TOKENS), device="cuda")
    figures: dict[str, dict[str, float]] = {}

    def report(contender: str, rows: Iterator[tuple[str, float]]) -> None:
        print_header(torch.cuda.get_device_name(), contender)
        for name, value in rows:
            print_row([name, f"{value:.1f}"])
            figures.setdefault(contender, {})[name] = round(value, 2)
            save_json(args.results, "whole_model", figures)

    for experts in args.bf16:
        model.set_experts_implementation(experts)
        # What engine.generate runs, on the unquantized model. batched_mm cannot hold a long prefill.
        report(f"bf16, {experts}", measure(model, Generator(model), tokens, experts == "grouped_mm"))

    gc.collect()  # the generators' copies of the layers hold the 16-bit weights
    planned = planned_bytes(model.config, args.deepspeed_config, PREFILL)
    start = time.perf_counter()
    print(narrowcast.inject(model, args.deepspeed_config))
    print(f"injected in {time.perf_counter() - start:.1f} s")
    engine = narrowcast.init_inference(model, config=args.deepspeed_config)
    report("narrowcast", measure(model, engine.generate, tokens, planned=planned))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
