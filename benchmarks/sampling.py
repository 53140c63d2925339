"""Microseconds to choose tokens from bf16 logits, beside transformers' warpers and `torch.multinomial`.

A cell has ours, and then theirs.

python benchmarks/sampling.py [--rows 1 8 64 256] [--vocabulary 151936]
"""

import argparse
from functools import partial

import torch
import transformers

from narrowcast.integrations.transformers.processors import WARPERS
from narrowcast.ops.sampling import SamplingParams, SamplingState, Warpers, sample
from timing import microseconds

CASES: dict[str, dict[str, float] | None] = {
    "greedy": None,
    "temperature": {"temperature": 0.6},
    "top-k, top-p": {"temperature": 0.6, "top_k": 50, "top_p": 0.9},
    "top-p": {"temperature": 0.6, "top_p": 0.9},
    "min-p": {"temperature": 0.6, "min_p": 0.05},
}
# The logits' deviation. Top-p keeps a few tokens of a trained model, and a third of them with random weights.
SPREADS = {"peaked": 4.0, "flat": 1.0}


def stock_scores(logits: torch.Tensor, settings: dict[str, float] | None) -> torch.Tensor:
    warpers = [WARPERS[name](value) for name, value in (settings or {}).items()]
    return transformers.LogitsProcessorList(warpers)(None, logits.float())


def stock(logits: torch.Tensor, settings: dict[str, float] | None) -> torch.Tensor:
    scores = stock_scores(logits, settings)
    return scores.softmax(-1).multinomial(1) if settings else scores.argmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 64, 256])
    parser.add_argument("--vocabulary", type=int, default=151936)
    args = parser.parse_args()
    torch.manual_seed(0)
    print(f"| rows | {' | '.join(CASES)} |\n|{'---|' * (len(CASES) + 1)}")
    for shape, spread in SPREADS.items():
        for rows in args.rows:
            logits = (torch.randn(rows, args.vocabulary, device="cuda") * spread).bfloat16()
            state, cells = SamplingState.start(torch.randint(2**62, (rows,), device="cuda")), []
            for settings in CASES.values():
                params = SamplingParams(args.vocabulary, logits.device)
                params.set(Warpers(**settings) if settings else None)
                ours = partial(sample, logits, state, params)
                expected = stock_scores(logits, settings).log_softmax(-1).gather(1, ours()[:, None])[:, 0]
                torch.testing.assert_close(state.logprobs.float(), expected, rtol=0, atol=1e-4)
                times = microseconds({"ours": ours, "stock": partial(stock, logits, settings)})
                cells.append(f"{times['ours']:.0f} / {times['stock']:.0f}")
            print(f"| {rows} x {shape} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
