"""The perplexity of a small trained MoE model: token by token through the fused step, and in one plain pass.

python benchmarks/fused_perplexity.py TEXT [--results FOLDER]

Random weights hide errors, so it first trains the model of training_curves.py on the text's bytes.
"""

import argparse
import copy
import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import narrowcast
from narrowcast.generation import Generator
from tables import Table, add_results_option
from training_curves import LENGTH, make_model, read_text, train

BATCH = 4  # few enough for the experts to take the decode GEMM too


def stepwise_loss(generator: Generator, rows: torch.Tensor) -> float:
    """Generates, with every token forced to be the text's."""
    losses = []

    def force(so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        wanted = rows[:, so_far.shape[1]]
        losses.append(F.cross_entropy(scores, wanted))
        return F.one_hot(wanted, scores.shape[1]).log()

    generator(rows[:, :1], max_length=LENGTH, logits_processor=[force], use_cache=True)
    return torch.stack(losses).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--rows", type=int, default=64, help=f"of {LENGTH} held-out bytes")
    add_results_option(parser)
    args = parser.parse_args()
    text, held_out = read_text(args.text)
    trained, rows = make_model(hidden=256, seed=0), held_out[: args.rows]
    train(trained, text, args.steps, batch=32)
    table = Table(args.results, "fused_perplexity", "weights", "plain", "stepwise", "difference, %", "layers")
    for weights in ("fp8", "fp6", "fp4", "int4"):
        model: Any = copy.deepcopy(trained).eval().requires_grad_(False)
        narrowcast.inject(model, {"narrowcast": {"weights": weights, "activations": "unquantized"}})
        generator, plain = Generator(model), math.exp(model(rows, labels=rows).loss.item())
        stepwise = math.exp(sum(len(b) * stepwise_loss(generator, b) for b in rows.split(BATCH)) / len(rows))
        table.add(
            weights,
            f"{plain:.4f}",
            f"{stepwise:.4f}",
            f"{100 * (stepwise / plain - 1):.3f}",
            generator.report,
        )


if __name__ == "__main__":
    main()
