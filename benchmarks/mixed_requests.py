"""Full-size models with random weights: requests of mixed lengths, batched continuously or padded.

deepspeed --num_gpus 1 benchmarks/mixed_requests.py --deepspeed_config examples/fp8.json

There are 256 prompts of 100 to 1024 random tokens, each asking for 100 to 1024 new ones at temperature 0.6.
The rate is the tokens asked for over the wall time, with the prefills and the captures, once compiled.
"""

import random
import warnings
from functools import partial
from typing import Any

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import narrowcast
from tables import add_results_option, print_header, print_row, save_json
from whole_model import FEW_TOKENS, MANY_TOKENS, PROMPT_TOKENS, argument_parser, milliseconds, qwen3_30b_a3b

PADDED_BATCH = 128
SAMPLING = {"do_sample": True, "temperature": 0.6, "eos_token_id": -1, "pad_token_id": 0}


def qwen35_35b_a3b(layers: int) -> Any:
    config = AutoConfig.for_model("qwen3_5_moe_text", num_hidden_layers=min(layers, 40))
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


MODELS = {"Qwen3-30B-A3B": qwen3_30b_a3b, "Qwen3.5-35B-A3B": qwen35_35b_a3b}


def in_padded_batches(engine: Any, prompts: list[list[int]], counts: list[int]) -> None:
    for first in range(0, len(prompts), PADDED_BATCH):
        batch = prompts[first : first + PADDED_BATCH]
        width = max(map(len, batch))
        tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in batch], device="cuda")
        new = max(counts[first : first + PADDED_BATCH])
        engine.generate(tokens, attention_mask=(tokens != 0).long(), max_new_tokens=new, **SAMPLING)


def batch_1_rate(generate: Any) -> float:
    """Two lengths of generation differ by nothing but steps."""
    generate(max_new_tokens=MANY_TOKENS)
    few, many = (milliseconds(partial(generate, max_new_tokens=n), 3) for n in (FEW_TOKENS, MANY_TOKENS))
    return 1e3 * (MANY_TOKENS - FEW_TOKENS) / (many - few)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", choices=MODELS, default=next(iter(MODELS)))
    parser.add_argument("--requests", type=int, default=256, help="0 times only batch 1")
    parser.add_argument("--padded", action="store_true", help="time padded batches too, which takes minutes")
    parser.add_argument("--lora", action="store_true", help="with rank-8 adapters on all layers")
    add_results_option(parser)
    args = parser.parse_args()
    warnings.filterwarnings("error", "narrowcast")  # a fallback is not what a row claims to time
    torch.manual_seed(0)
    random.seed(0)
    model = MODELS[args.model](args.layers)
    narrowcast.inject(model, args.deepspeed_config)
    if args.lora:
        lora = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
        model = narrowcast.get_peft_model(model, lora).eval()
    engine = narrowcast.init_inference(model, config=args.deepspeed_config)
    figures: dict[str, float] = {}
    print_header(torch.cuda.get_device_name(), args.model)

    def report(name: str, value: float) -> None:
        figures[name] = round(value, 1)
        print_row([name, f"{value:.1f}"])
        save_json(args.results, f"mixed_requests_{args.model}" + "_lora" * args.lora, figures)

    prompt, greedy = list(range(1, PROMPT_TOKENS + 1)), {"eos_token_id": -1, "pad_token_id": 0}
    padded = partial(engine.generate, torch.tensor([prompt], device="cuda"), **greedy)
    report("generate at batch 1, tokens a second", batch_1_rate(padded))
    report("generate_batch at batch 1", batch_1_rate(partial(engine.generate_batch, [prompt], **greedy)))

    if args.requests:
        tokens = range(1, model.config.vocab_size)
        prompts = [random.choices(tokens, k=random.randint(100, 1024)) for _ in range(args.requests)]
        counts = [random.randint(100, 1024) for _ in prompts]
        engine.generate_batch(prompts, max_new_tokens=2, **SAMPLING)
        torch.cuda.reset_peak_memory_stats()
        time = milliseconds(partial(engine.generate_batch, prompts, max_new_tokens=counts, **SAMPLING))
        report("mixed requests, generate_batch", 1e3 * sum(counts) / time)
        report("its peak, GB", torch.cuda.max_memory_allocated() / 1e9)
        if args.padded:
            in_padded_batches(engine, prompts, [3] * len(prompts))
            time = milliseconds(partial(in_padded_batches, engine, prompts, counts))
            report("mixed requests, padded batches", 1e3 * sum(counts) / time)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
