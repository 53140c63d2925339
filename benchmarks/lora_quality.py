"""How far LoRA lowers the held-out loss of a quantized model, beside the same run in bf16 with stock PEFT.

python benchmarks/lora_quality.py wikitext2-test.txt
"""

import argparse
import gc
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import peft
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers import AutoModelForCausalLM, AutoTokenizer

import narrowcast
from tables import print_header, print_row

MATMULS = ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm")


class AllMatmulsInFp32(TorchDispatchMode):
    """bf16 in and out with fp32 sums, in the backward pass too: a CPU may have no bf16 instructions."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.overloadpacket.__name__ not in MATMULS or args[0].dtype != torch.bfloat16:
            return function(*args, **kwargs or {})
        upcast = tree_map_only(torch.Tensor, lambda t: t.float() if t.is_floating_point() else t, args)
        return function(*upcast, **kwargs or {}).bfloat16()


def adapted_model(name: str, weights: str, activations: str, device: str) -> Any:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, attn_implementation="eager")
    if weights != "bf16":
        narrowcast.inject(model, {"narrowcast": {"weights": weights, "activations": activations}})
    config = peft.LoraConfig(
        r=8,
        lora_alpha=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    torch.manual_seed(0)  # every run starts from the same adapters
    return (peft if weights == "bf16" else narrowcast).get_peft_model(model, config).to(device)


def loss_on(model: Any, windows: torch.Tensor) -> torch.Tensor:
    return model(windows, labels=windows, use_cache=False).loss


@torch.no_grad()
def held_out_loss(model: Any, windows: torch.Tensor) -> float:
    return sum(loss_on(model.eval(), batch).item() * len(batch) for batch in windows.split(8)) / len(windows)


def train(model: Any, batches: tuple[torch.Tensor, ...], rate: float) -> None:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for step, batch in enumerate(batches):
        start = time.process_time()
        loss = loss_on(model.train(), batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        print(f"step {step}: loss {loss.item():.4f}, {time.process_time() - start:.0f} s", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="its first half is for training, its second is held out")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--weights", nargs="+", default=["fp8", "fp6", "fp4", "int4"])
    parser.add_argument("--activations", choices=["auto", "fp8", "unquantized"], default="auto")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=4, help="windows in a step")
    parser.add_argument("--held-out", type=int, default=24, help="windows")
    parser.add_argument("--window-tokens", type=int, default=128)
    parser.add_argument("--rate", type=float, default=1e-3)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text("utf-8"), verbose=False).input_ids
    first, second = torch.tensor(tokens, device=device).unfold(0, *[args.window_tokens] * 2).chunk(2)
    generator = torch.Generator().manual_seed(0)
    batches = first[torch.randperm(len(first), generator=generator)].split(args.batch)[: args.steps]
    held_out = second[torch.randperm(len(second), generator=generator)[: args.held_out]]

    print_header("weights", "held-out loss before", "after", "fall", "share of bf16's fall")
    falls = {}
    for weights in ("bf16", *args.weights):
        model = adapted_model(args.model, weights, args.activations, device)
        with AllMatmulsInFp32() if device == "cpu" else nullcontext():
            before = held_out_loss(model, held_out)
            train(model, batches, args.rate)
            after = held_out_loss(model, held_out)
        falls[weights] = before - after
        losses = (f"{loss:.4f}" for loss in (before, after, falls[weights]))
        print_row([weights, *losses, f"{falls[weights] / falls['bf16']:.1%}"])
        del model
        gc.collect()


if __name__ == "__main__":
    main()
