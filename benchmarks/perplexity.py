"""Size, perplexity and KL divergence of a quantized model, beside the original's.

python benchmarks/perplexity.py wikitext2-test.txt
"""

import argparse
import copy
import json
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import narrowcast
from narrowcast.cli.divergence import log_probabilities, score_windows
from narrowcast.module_inject.quantizers import round_to_nearest
from tables import print_header, print_row

BLOCKS = [
    *(
        {"weights": format, "activations": activations}
        for format in ("fp8", "fp6_e2m3", "fp6", "fp4", "nvfp4", "int4")
        for activations in ("unquantized", "auto", "fp8")
    ),
    {"weights": "fp8_e5m2"},
]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--window-tokens", type=int, default=512)
    parser.add_argument("--block", type=json.loads, action="append", help="a narrowcast block; may repeat")
    parser.add_argument("--search", choices=["on", "off"], help="overrides whether injection searches scales")
    args = parser.parse_args()
    if args.search:
        round_to_nearest.searches = lambda scheme: args.search == "on"

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text("utf-8"), verbose=False).input_ids
    windows = torch.tensor(tokens[: args.windows * args.window_tokens], device=device).view(args.windows, -1)
    original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)
    expected = list(log_probabilities(original, windows))
    base = torch.stack([F.nll_loss(p, w[1:]) for p, w in zip(expected, windows, strict=True)]).mean().exp()

    print_header("block", "GB", "perplexity", "change", "KL divergence", "in the median window")
    size = sum(p.nbytes for p in original.parameters())
    print_row(["bf16", f"{size / 1e9:.3f}", f"{base:.3f}", "", "", ""])
    for block in args.block or BLOCKS:
        model = copy.deepcopy(original)
        report = narrowcast.inject(model, {"narrowcast": block})
        _, losses, divergences = score_windows(windows, expected, log_probabilities(model, windows)).T
        perplexity = losses.mean().exp()
        median = divergences.quantile(0.5)  # one fragile window can dominate the mean
        cells = f"{report.bytes_after / 1e9:.3f}", f"{perplexity:.3f}", f"{perplexity / base - 1:+.2%}"
        print_row([f"`{json.dumps(block)}`", *cells, f"{divergences.mean():.4f}", f"{median:.4f}"])


if __name__ == "__main__":
    main()
