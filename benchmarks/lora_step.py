"""A step of rank-8 LoRA on every expert of full-size Qwen3-30B-A3B: stock PEFT in bf16, then narrowcast.

python benchmarks/lora_step.py
"""

import argparse
import gc
import statistics
import time
import traceback
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import narrowcast
from narrowcast.footprint import Lora, Training
from planned_memory import peak_bytes, planned_bytes
from tables import print_header, print_row
from whole_model import qwen3_30b_a3b

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
LORA = Lora(8, ("experts.gate_up_proj", "experts.down_proj"))


def tiny_model(layers: int) -> Any:
    sizes = {"vocab_size": 256, "hidden_size": 64, "moe_intermediate_size": 64, "num_experts": 16}
    config = Qwen3MoeConfig(num_hidden_layers=layers, num_attention_heads=4, **sizes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(DEVICE)


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def measure(model: Any, tokens: torch.Tensor, steps: int, planned: str) -> list[str]:
    """The first step makes the optimizer's state, and counts only for the peak. The third captures graphs."""
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, times, losses = torch.optim.AdamW(adapters, 1e-4), [], []
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(1 + steps):
        start = now()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(1e3 * (now() - start))
        losses.append(loss.item())
    return [
        f"{statistics.median(times[1:]):.0f} ({min(times[1:]):.0f} to {max(times[1:]):.0f})",
        f"{peak_bytes() / 1e9:.1f}" if ON_GPU else "",
        planned,
        f"{sum(parameter.numel() for parameter in adapters) / 1e6:.1f}",
        f"{losses[0]:.3f} to {losses[-1]:.3f}",
    ]


def report(name: str, model: Any, maker: Any, tokens: torch.Tensor, steps: int, planned: str = "") -> None:
    """Leaves `model` without adapters again."""
    config = peft.LoraConfig(
        r=LORA.rank, lora_alpha=16, target_modules=[], target_parameters=list(LORA.targets)
    )
    with torch.device(DEVICE):  # drawing the adapters on the host takes seconds
        adapted = maker.get_peft_model(model, config)
    try:
        print_row([name, *measure(adapted.train(), tokens, steps, planned)])
    except RuntimeError as error:  # the next row may still work
        traceback.print_exc(limit=-4)
        print_row(
            [
                name,
                "out of memory" if isinstance(error, torch.OutOfMemoryError) else "failed",
                "",
                planned,
                "",
                "",
            ]
        )
    adapted.unload()


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=5, help="timed ones")
    parser.add_argument("--weights", default="fp6")
    parser.add_argument("--skip-bf16", action="store_true")
    parser.add_argument("--tiny", action="store_true", help="narrow layers, to try this script without a GPU")
    args = parser.parse_args()

    torch.manual_seed(0)
    model = tiny_model(args.layers) if args.tiny else qwen3_30b_a3b(args.layers, DEVICE)
    model.gradient_checkpointing_enable()
    tokens = torch.randint(model.config.vocab_size, (1, args.tokens), device=DEVICE)
    device = torch.cuda.get_device_name() if ON_GPU else "CPU"
    print_header(device, "step, ms", "peak, GB", "planned, GB", "adapter parameters, M", "loss")
    if not args.skip_bf16:
        report("bf16, stock PEFT", model, peft, tokens, args.steps)
        free_memory()
    config = {"narrowcast": {"weights": args.weights}}
    planned = planned_bytes(model.config, config, Training(1, args.tokens, LORA, gradient_checkpointing=True))
    narrowcast.inject(model, config)
    free_memory()
    report(f"{args.weights}, narrowcast", model, narrowcast, tokens, args.steps, f"{planned / 1e9:.1f}")


if __name__ == "__main__":
    main()
