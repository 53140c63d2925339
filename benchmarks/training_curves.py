"""Trains a small MoE model from scratch in bf16 and in FP8, from the same weights and on the same batches.

python benchmarks/training_curves.py TEXT [--results FOLDER]

The model reads bytes, of which the text has too many for it to learn by heart. Every tenth passage is held
out. Routing makes a run chaotic, so the two are compared over several seeds.
"""

import argparse
import math
import statistics
from pathlib import Path
from typing import Any

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import narrowcast
from tables import add_results_option, device_name, print_header, print_row, save_json

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LENGTH, PASSAGE = 128, 4096  # bytes
PEAK_RATE = 2e-3


def read_text(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Bytes to train on, and rows of held-out ones."""
    text = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8).long()
    passages = text[: len(text) // PASSAGE * PASSAGE].view(-1, PASSAGE)
    held_out = torch.arange(len(passages)) % 10 == 0
    return passages[~held_out].flatten().to(DEVICE), passages[held_out].view(-1, LENGTH).to(DEVICE)


def make_model(hidden: int, seed: int) -> Any:
    config = Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=hidden,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=hidden,
        norm_topk_prob=True,
        use_cache=False,
    )
    config._experts_implementation = "grouped_mm"
    torch.manual_seed(seed)
    return Qwen3MoeForCausalLM(config).to(DEVICE)


def rate_factor(step: int, steps: int) -> float:
    """A warm-up over a tenth of the steps, and a cosine down to zero."""
    return min(10 * (step + 1) / steps, 1) * (1 + math.cos(math.pi * step / steps)) / 2


def train(model: Any, text: torch.Tensor, steps: int, batch: int) -> list[float]:
    """As DeepSpeed does in bf16: the optimizer works on fp32 copies of the weights."""
    weights = list(model.parameters())
    masters = [weight.detach().float() for weight in weights]
    for weight, master in zip(weights, masters, strict=True):
        weight.data, master.grad = master.bfloat16(), torch.zeros_like(master)
    optimizer = torch.optim.AdamW(masters, PEAK_RATE, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_factor(step, steps))
    starts = torch.randint(len(text) - LENGTH, (steps, batch), generator=torch.Generator().manual_seed(0))
    windows, losses = text.unfold(0, LENGTH, 1), []
    for rows in starts.to(DEVICE):
        tokens = windows[rows]
        loss = model(tokens, labels=tokens).loss
        gradients = torch.autograd.grad(loss, weights)
        with torch.no_grad():
            torch._foreach_copy_([master.grad for master in masters], gradients)
            torch.nn.utils.clip_grad_norm_(masters, 1.0)
            optimizer.step()
            torch._foreach_copy_(weights, masters)
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


@torch.no_grad()
def held_out_loss(model: Any, rows: torch.Tensor) -> float:
    model.eval()
    return sum(float(model(part, labels=part).loss) * len(part) for part in rows.split(256)) / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch", type=int, default=64, help=f"rows of {LENGTH} bytes")
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--held-out-rows", type=int, help="to use fewer than all")
    add_results_option(parser)
    args = parser.parse_args()
    text, held_out = read_text(args.text)

    last = max(args.steps // 10, 1)
    print(f"{args.steps * args.batch * LENGTH / len(text):.1f} passes over {len(text)} bytes")
    ends = {"end": f"mean of the last {last} losses", "held out": "held-out loss"}
    print_header(
        device_name(), *(title for end in ends.values() for title in (f"{end}: bf16", "fp8", "change"))
    )
    runs: dict[str, list[dict[str, Any]]] = {"bf16": [], "fp8": []}

    def print_means(label: str, seeds: slice) -> None:
        cells = [label]
        for key in ends:
            bf16, fp8 = (statistics.mean(run[key] for run in each[seeds]) for each in runs.values())
            cells += [f"{bf16:.4f}", f"{fp8:.4f}", f"{fp8 / bf16 - 1:+.2%}"]
        print_row(cells)

    for seed in range(args.seeds):
        for name, each in runs.items():
            model = make_model(args.hidden, seed)
            if name == "fp8":
                narrowcast.inject(model, {"bf16": {"enabled": True}, "narrowcast": {"training": "fp8"}})
            losses = train(model, text, args.steps, args.batch)
            held_out_end = held_out_loss(model, held_out[: args.held_out_rows])
            each.append({"end": statistics.mean(losses[-last:]), "held out": held_out_end, "losses": losses})
        print_means(f"seed {seed}", slice(seed, None))
    print_means("mean", slice(None))
    curves = {name: torch.tensor([run["losses"] for run in each]).mean(0) for name, each in runs.items()}
    rounded = {name: [round(loss, 4) for loss in curve.tolist()] for name, curve in curves.items()}
    save_json(args.results, "training_curves", {"seeds": args.seeds, "losses": rounded}, indent=None)


if __name__ == "__main__":
    main()
