"""Full-size Qwen3-30B-A3B with random weights, in bf16 and then quantized: memory, decode and prefill.

deepspeed --num_gpus 1 benchmarks/whole_model.py --deepspeed_config examples/fp8.json
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3MoeConfig, StaticCache

import narrowcast
from timing import Call, capture, print_header, print_row

PROMPT_TOKENS, PREFILL_TOKENS = 128, 8192


def qwen3_30b_a3b(layers: int, device: str = "cuda") -> PreTrainedModel:
    config = Qwen3MoeConfig(
        vocab_size=151936,
        hidden_size=2048,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    )
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def milliseconds(call: Call, repeats: int) -> float:
    """A step reads far more than L2 holds, so nothing needs evicting."""
    times = []
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def graph_step_milliseconds(model: PreTrainedModel, tokens: torch.Tensor) -> float:
    cache = StaticCache(model.config, max_cache_len=2 * PROMPT_TOKENS)
    model(tokens[:, :PROMPT_TOKENS], past_key_values=cache, logits_to_keep=1)
    # A ready mask, because transformers reads the cache's length on the host to make one.
    mask = torch.arange(2 * PROMPT_TOKENS, device="cuda").view(1, 1, 1, -1) <= PROMPT_TOKENS
    position = torch.tensor([[PROMPT_TOKENS]], device="cuda")
    torch.cuda.empty_cache()  # a graph has its own pool, and cannot free the usual one
    graph = capture(
        lambda: model(tokens[:, -1:], attention_mask=mask, position_ids=position, past_key_values=cache)
    )
    return milliseconds(graph.replay, 30)


def generate_milliseconds(generate: Callable[..., object], tokens: torch.Tensor) -> float:
    """For each new token."""
    return milliseconds(lambda: generate(tokens[:, :8], max_new_tokens=8, min_new_tokens=8), 1) / 8


def prefill_milliseconds(model: PreTrainedModel, tokens: torch.Tensor) -> float:
    return milliseconds(lambda: model(tokens, logits_to_keep=1), 3)


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--deepspeed_config", required=True)
    parser.add_argument("--local_rank", type=int, help="set by the deepspeed launcher")
    parser.add_argument("--layers", type=int, default=48)
    return parser.parse_args()


def measure(model: PreTrainedModel, tokens: torch.Tensor, experts: list[str]) -> list[float]:
    """The step takes the best of the `experts` implementations, and the rest runs on the last."""
    gc.collect()
    memory = torch.cuda.memory_allocated() / 1e9
    steps = []
    for implementation in experts:
        model.set_experts_implementation(implementation)
        steps.append(graph_step_milliseconds(model, tokens))
    torch.cuda.reset_peak_memory_stats()
    prefill = prefill_milliseconds(model, tokens)
    peak = torch.cuda.max_memory_allocated() / 1e9
    return [memory, peak, min(steps), generate_milliseconds(model.generate, tokens), prefill]


@torch.no_grad()
def main() -> None:
    args = parse_arguments(__doc__)
    torch.manual_seed(0)
    model = qwen3_30b_a3b(args.layers)
    tokens = torch.randint(model.config.vocab_size, (1, PREFILL_TOKENS), device="cuda")
    before = measure(model, tokens, ["batched_mm", "grouped_mm"])

    start = time.perf_counter()
    print(narrowcast.inject(model, args.deepspeed_config))
    print(f"injected in {time.perf_counter() - start:.1f} s")
    engine = narrowcast.init_inference(model, config=args.deepspeed_config)
    print("generated:", engine.generate(tokens[:, :8], max_new_tokens=8)[0, 8:].tolist())
    after = measure(engine.module, tokens, ["grouped_mm"])

    names = (
        "memory, GB",
        "peak in prefill, GB",
        "one token in a graph, ms",
        "one token in generate, ms",
        f"prefill of {PREFILL_TOKENS}, ms",
    )
    print_header(torch.cuda.get_device_name(), "bf16", "narrowcast", "ratio")
    for name, old, new in zip(names, before, after, strict=True):
        print_row([name, f"{old:.1f}", f"{new:.1f}", f"{new / old:.3f}"])
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
