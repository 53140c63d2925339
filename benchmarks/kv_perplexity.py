"""Perplexity and KL divergence with a quantized KV cache in use, beside an unquantized cache.

python benchmarks/kv_perplexity.py wikitext2-test.txt
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, Cache, DynamicCache

from narrowcast.generation import plan_kv_cache, with_packed_attention
from narrowcast.integrations.transformers.generation import CACHE_KEY
from tables import print_header, print_row


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--window-tokens", type=int, default=512)
    parser.add_argument("--chunk", type=int, default=1, choices=range(1, 17), help="tokens in each pass")
    args = parser.parse_args()

    # Most CPUs are many times slower in bf16.
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text("utf-8"), verbose=False).input_ids
    windows = torch.tensor(tokens[: args.windows * args.window_tokens], device=device).view(args.windows, -1)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
    caches: dict[str, Cache] = {"unquantized": DynamicCache(config=model.config)}
    plans = {format: plan_kv_cache(model, format) for format in ("fp8", "int4")}
    caches |= {format: plan.new_cache() for format, plan in plans.items()}

    packed = model if any(plan.why_dequantized for plan in plans.values()) else with_packed_attention(model)
    sums = torch.zeros(len(caches), 2, dtype=torch.float64, device=device)  # of losses and divergences
    chunks = zip(windows[:, :-1].split(args.chunk, 1), windows[:, 1:].split(args.chunk, 1), strict=True)
    for inputs, targets in chunks:
        logits = [packed(input_ids=inputs, **{CACHE_KEY: cache}).logits for cache in caches.values()]
        scores = [each.flatten(0, 1).float().log_softmax(-1) for each in logits]
        for row, given in zip(sums, scores, strict=True):
            row[0] += F.nll_loss(given, targets.flatten(), reduction="sum")
            row[1] += F.kl_div(given, scores[0], reduction="sum", log_target=True)
        print(f"{caches['unquantized'].get_seq_length()} tokens", end="\r", file=sys.stderr)

    losses, divergences = (sums / windows[:, 1:].numel()).T
    print_header("KV cache", "perplexity", "change", "KL divergence")
    for name, perplexity, divergence in zip(caches, losses.exp(), divergences, strict=True):
        print_row(
            [name, f"{perplexity:.3f}", f"{perplexity / losses[0].exp() - 1:+.2%}", f"{divergence:.4f}"]
        )


if __name__ == "__main__":
    main()
