"""Full-size models with random weights: requests of mixed lengths, batched continuously or padded.

python benchmarks/mixed_requests.py --deepspeed_config examples/fp8.json

There are 256 prompts of 100 to 1024 random tokens, each asking for 100 to 1024 new ones at temperature 0.6.
The rate is the tokens asked for over the wall time, with the prefills and the captures, once compiled.
"""

import random
import warnings
from functools import partial
from typing import Any

import torch

import narrowcast
from full_models import full_model
from tables import print_header, print_row, update_json
from whole_model import milliseconds, parser_for_any_model

PADDED_BATCH = 128
SAMPLING = {"do_sample": True, "temperature": 0.6, "eos_token_id": None, "pad_token_id": 0}


def in_padded_batches(engine: Any, prompts: list[list[int]], counts: list[int]) -> None:
    for first in range(0, len(prompts), PADDED_BATCH):
        batch = prompts[first : first + PADDED_BATCH]
        width = max(map(len, batch))
        tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in batch], device="cuda")
        new = max(counts[first : first + PADDED_BATCH])
        engine.generate(tokens, attention_mask=(tokens != 0).long(), max_new_tokens=new, **SAMPLING)


def main() -> None:
    parser = parser_for_any_model(__doc__)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--padded", action="store_true", help="time padded batches too, which takes minutes")
    args = parser.parse_args()
    warnings.filterwarnings("error", "narrowcast")  # a fallback is not what a row claims to time
    torch.manual_seed(0)
    random.seed(0)
    model = full_model(args.model, args.layers)
    narrowcast.inject(model, args.deepspeed_config)
    engine = narrowcast.init_inference(model, config=args.deepspeed_config)
    figures: dict[str, float] = {}
    print_header(torch.cuda.get_device_name(), args.model)

    def report(name: str, value: float) -> None:
        figures[name] = round(value, 1)
        print_row([name, f"{value:.1f}"])
        update_json(args.results, "mixed_requests", {args.model: figures})

    tokens = range(1, model.config.vocab_size)
    prompts = [random.choices(tokens, k=random.randint(100, 1024)) for _ in range(args.requests)]
    counts = [random.randint(100, 1024) for _ in prompts]
    engine.generate_batch(prompts, max_new_tokens=2, **SAMPLING)
    torch.cuda.reset_peak_memory_stats()
    time = milliseconds(partial(engine.generate_batch, prompts, max_new_tokens=counts, **SAMPLING))
    report("generate_batch, tokens a second", 1e3 * sum(counts) / time)
    report("its peak, GB", torch.cuda.max_memory_allocated() / 1e9)
    if args.padded:
        in_padded_batches(engine, prompts, [3] * len(prompts))
        time = milliseconds(partial(in_padded_batches, engine, prompts, counts))
        report("padded batches, tokens a second", 1e3 * sum(counts) / time)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
