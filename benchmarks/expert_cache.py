"""What the GPU cache of offloaded experts gains under a real routing: Granite's, a token at a time.

python benchmarks/expert_cache.py capture TRACE TEXT  # on CPU
python benchmarks/expert_cache.py replay TRACE        # on the GPU
"""

import argparse
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from narrowcast.ops.moe import COUNTS, copy_to_host, fetch_experts, new_cache
from tables import print_header, print_row
from timing import capture

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 256
EXPERT_BYTES = 3 * 2048 * 768  # Qwen3-30B-A3B's in FP8


def capture_trace(path: Path, text: Path) -> None:
    model, routed = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, inputs: routed.append(inputs[1]))
    words = text.read_text(encoding="utf-8")[: 20 * TOKENS]
    model(
        AutoTokenizer.from_pretrained(MODEL)(words, return_tensors="pt").input_ids[:, :TOKENS],
        logits_to_keep=1,
    )
    save_file({"ids": torch.stack(routed, dim=1).int()}, path)  # [tokens, layers, top_k]


def replay(trace: torch.Tensor, host: list[torch.Tensor], slots: int) -> tuple[float, float]:
    """The hit rate, and the microseconds that fetching takes in a layer."""
    ids, (start, end) = trace[0].clone(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    caches = [new_cache(host, slots, trace.device) for _ in ids]

    def fetch_each_layer() -> None:
        for of_layer, cache in zip(ids, caches, strict=True):
            fetch_experts(of_layer, host, *cache)

    graph = capture(fetch_each_layer)
    start.record()
    for of_token in trace[1:]:
        ids.copy_(of_token)
        graph.replay()
    end.record()
    hits, misses = sum(state[1:COUNTS] for _, state in caches).tolist()
    return hits / (hits + misses), 1e3 * start.elapsed_time(end) / trace[1:, :, 0].numel()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["capture", "replay"])
    parser.add_argument("trace", type=Path)
    parser.add_argument("text", type=Path, nargs="?")
    args = parser.parse_args()
    if args.action == "capture":
        return capture_trace(args.trace, args.text)

    trace = load_file(args.trace, "cuda")["ids"]
    experts = int(trace.max()) + 1
    host = [copy_to_host(torch.randint(256, (experts, EXPERT_BYTES), dtype=torch.uint8), trace.device)]
    results = {slots: replay(trace, host, slots) for slots in range(0, experts + 1, experts // 4)}
    print_header(f"cached, of {experts}", "hit rate", "fetching a layer, us", "against no cache")
    for slots, (rate, time) in results.items():
        print_row([slots, f"{rate:.1%}", f"{time:.0f}", f"{results[0][1] / time:.2f}"])


if __name__ == "__main__":
    main()
