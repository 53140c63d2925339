"""Qwen3-30B-A3B with its experts in host memory and 12 GB of the GPU, beside stock ZeRO-Inference in bf16.

deepspeed --num_gpus 1 benchmarks/offload.py
"""

import argparse
import gc
import warnings
from collections.abc import Callable
from functools import partial

import deepspeed
import torch

import narrowcast
from narrowcast.integrations.transformers import stock_generate
from planned_memory import planned_bytes
from small_card import model_in_host_memory
from tables import print_header, print_row
from timing import PROMPT_TOKENS
from whole_model import (
    PREFILL,
    PREFILL_TOKENS,
    milliseconds,
    prefill_milliseconds,
    qwen3_30b_a3b,
)

CAP_BYTES = 12e9
STOCK_LAYERS = 12  # its time is the link's, so it is scaled up by the bytes
BF16 = {"bf16": {"enabled": True}, "train_micro_batch_size_per_gpu": 1}


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def step_milliseconds(generate: Callable[..., object], prompt: torch.Tensor, few: int, many: int) -> float:
    def run(count: int) -> None:
        generate(prompt, max_new_tokens=count, min_new_tokens=count)

    run(few)
    return (milliseconds(partial(run, many)) - milliseconds(partial(run, few))) / (many - few)


def stock_milliseconds(layers: int, prompt: torch.Tensor) -> float:
    """Without the cap, which could only slow it."""
    free_memory()
    model = qwen3_30b_a3b(min(layers, STOCK_LAYERS))
    scale = qwen3_30b_a3b(layers, "meta").num_parameters() / model.num_parameters()
    zero = {"stage": 3, "offload_param": {"device": "cpu", "pin_memory": True}}
    engine, *_ = deepspeed.initialize(model=model, config=BF16 | {"zero_optimization": zero})
    step = step_milliseconds(engine.module.generate, prompt, 2, 6)
    engine.destroy()
    return scale * step


def start(layers: int, block: dict[str, object]) -> deepspeed.DeepSpeedEngine:
    free_memory()
    torch.manual_seed(0)
    return narrowcast.init_inference(model_in_host_memory(layers), config=BF16 | {"narrowcast": block})


def outputs(engine: deepspeed.DeepSpeedEngine, prompt: torch.Tensor) -> torch.Tensor:
    """Of transformers' loop. A fused layer has another GEMM for experts that are on the GPU."""
    options = {"return_dict_in_generate": True, "output_logits": True}
    with stock_generate():
        return torch.cat(engine.module.generate(prompt, max_new_tokens=8, **options).logits)


def measure(
    layers: int, weights: str, tokens: torch.Tensor, expected: torch.Tensor
) -> tuple[float, float, float, float]:
    prompt, total = tokens[:, :PROMPT_TOKENS], torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(CAP_BYTES / total)
    block = {"weights": weights, "offload_experts": {"gpu_cache_gb": 0}}
    planned = planned_bytes(qwen3_30b_a3b(layers, "meta").config, BF16 | {"narrowcast": block}, PREFILL)
    engine = start(layers, block)
    torch.cuda.reset_peak_memory_stats()
    if not torch.equal(outputs(engine, prompt), expected):
        raise AssertionError("the logits differ from those with all experts on the GPU")
    step, prefill = (
        step_milliseconds(engine.generate, prompt, 4, 44),
        prefill_milliseconds(engine.module, tokens),
    )
    return step, prefill, torch.cuda.max_memory_allocated() / 1e9, planned / 1e9


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--local_rank", type=int, help="set by the deepspeed launcher")
    parser.add_argument("--layers", type=int, default=48)
    layers = parser.parse_args().layers
    warnings.filterwarnings("error", "narrowcast")  # a fallback is not what the rows claim to time
    tokens = torch.randint(151936, (1, PREFILL_TOKENS), device="cuda")

    prompt = tokens[:, :PROMPT_TOKENS]
    resident = {weights: outputs(start(layers, {"weights": weights}), prompt) for weights in ("fp8", "fp6")}
    stock = stock_milliseconds(layers, prompt)
    columns = "tokens a second", "against stock", "prefill, ms", "peak, GB", "planned, GB"
    print_header(torch.cuda.get_device_name(), *columns)
    print_row(["ZeRO-Inference, bf16", f"{1e3 / stock:.2f}", 1, "", "", ""])
    for weights, expected in resident.items():
        step, prefill, *sizes = measure(layers, weights, tokens, expected)
        gigabytes = [f"{size:.1f}" for size in sizes]
        print_row([weights, f"{1e3 / step:.1f}", f"{stock / step:.1f}", f"{prefill:.0f}", *gigabytes])
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
