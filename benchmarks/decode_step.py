"""The decode step of a full-size model with random weights: its rate, launches and share of the bandwidth.

python benchmarks/decode_step.py --deepspeed_config examples/fp8.json [--model NAME] [--unfused]

A rate is that from the 8th to the 136th new token of `engine.generate`, after prompts of 128. The share
counts the bytes of the weights that one token touches.
"""

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import torch

import narrowcast
from full_models import full_model
from narrowcast.generation import Generator
from narrowcast.generation.fused import fusion
from tables import device_name, print_header, print_row, update_json
from timing import PROMPT_TOKENS, step_milliseconds
from whole_model import milliseconds, parser_for_any_model

BANDWIDTH = 3.1e12
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}


def count_launches(engine: Any, prompts: torch.Tensor, new_tokens: int) -> int:
    generate = partial(engine.generate, prompts, max_new_tokens=new_tokens, min_new_tokens=new_tokens)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        generate()
    return sum(event.device_type.name == "CUDA" and "Mem" not in event.name for event in profile.events())


def touched_bytes(model: Any) -> float:
    top_k = getattr(model.config, "num_experts_per_tok", 0)
    shares = ((p, top_k / len(p) if ".experts." in name else 1) for name, p in model.named_parameters())
    return sum(p.nbytes * share for p, share in shares) - model.get_input_embeddings().weight.nbytes


def measure(engine: Any, batches: list[int], repeats: int, weights: float) -> Iterator[tuple[str, float]]:
    for batch in batches:
        prompts = torch.randint(1, 100_000, (batch, PROMPT_TOKENS), device="cuda")
        first = milliseconds(partial(step_milliseconds, engine.generate, prompts, 1))
        step = step_milliseconds(engine.generate, prompts, repeats)
        yield f"tokens a second at batch {batch}", 1e3 * batch / step
        if batch == 1:
            yield "share of the bandwidth, %", 1e5 * weights / step / BANDWIDTH
            yield "first call, s", first / 1e3
            yield "first token, ms", milliseconds(partial(engine.generate, prompts, max_new_tokens=1), 9)
            sampled = step_milliseconds(engine.generate, prompts, repeats, **SAMPLING)
            yield "sampled, against greedy, %", 100 * step / sampled
            yield (
                "launches of a step",
                count_launches(engine, prompts, 3) - count_launches(engine, prompts, 2),
            )


def main() -> None:
    parser = parser_for_any_model(__doc__)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--lora", action="store_true", help="with rank-8 adapters on all layers")
    parser.add_argument("--unfused", action="store_true", help="also time the model's own layers, compiled")
    args = parser.parse_args()
    warnings.filterwarnings("error", "narrowcast")  # a fallback is not what a row claims to time
    torch.manual_seed(0)
    model = full_model(args.model, args.layers)
    narrowcast.inject(model, args.deepspeed_config)
    weights = touched_bytes(model)
    if args.lora:
        lora = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
        with model.device:  # drawing the adapters on the host takes seconds
            model = narrowcast.get_peft_model(model, lora).eval()
    engine = narrowcast.init_inference(model, config=args.deepspeed_config)
    case = f"{args.model}, {Path(args.deepspeed_config).stem}" + ", LoRA" * args.lora

    def report(name: str, batches: list[int]) -> None:
        print_header(device_name(), name)
        figures = {}
        for figure, value in measure(engine, batches, args.repeats, weights):
            print_row([figure, f"{value:.1f}"])
            figures[figure] = round(value, 1)
            update_json(args.results, "decode_step", {name: figures})
        print(engine.generator.report)

    report(case, args.batch)
    if args.unfused:
        engine.generator.free_memory()
        engine.generate = engine.generator = Generator(model)  # which has recognised no layer yet
        with mock.patch.object(fusion, "unsupported_reason", return_value="this is the baseline"):
            report(f"{case}, unfused", args.batch[:1])
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
