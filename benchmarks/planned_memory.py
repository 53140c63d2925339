"""What `narrowcast plan` predicts for jobs on tiny models, beside the peaks that they reach in an engine.

    deepspeed --num_gpus 1 benchmarks/planned_memory.py   # or on more ranks
    deepspeed --num_gpus 1 benchmarks/planned_memory.py --shape qwen3-30b   # at full size, in FP8

On a CPU, the peak is that of PyTorch's allocations, as its profiler records them.
"""

import argparse
import copy
import gc
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import deepspeed
import peft
import torch

import narrowcast
from narrowcast.footprint import Generation, Job, Lora, Training, estimate
from narrowcast.injection import run_pipeline
from narrowcast.integrations.transformers.models import meta_model
from narrowcast.module_inject.planning import Memory, Placement, find_sites, make_budget, make_plan
from narrowcast.module_inject.settings import ConfigSource, Settings
from parallel import SHAPES, RandomWeights
from tables import device_name, print_header, print_row
from tiny_models import tiny_model

FAMILIES = ("llama", "qwen3_moe", "deepseek_v3")
LONG = Training(8, 256, Lora(8))
SHORT = Training(1, 4)  # so that the parameters' share is all that counts
# On a CPU, quantizing activations takes several times their size. A kernel takes none.
PACKED, TRAINED = {"weights": "fp8", "activations": "unquantized"}, {"training": "fp8"}
JOBS = {
    "generating": (PACKED, 0, Generation(8, 256, 254)),
    "LoRA": (PACKED, 2, LONG),
    "LoRA, checkpointed": (PACKED, 2, replace(LONG, gradient_checkpointing=True)),
    "in FP8": (TRAINED, 2, replace(LONG, lora=None)),
    **{f"4 tokens, stage {stage}": (TRAINED, stage, SHORT) for stage in range(4)},
}
FULL_SIZE_JOBS = Generation(16, 4096, 4080), Training(1, 2048, Lora(8), gradient_checkpointing=True)


def planned_bytes(model_config: Any, config: ConfigSource, job: Job, ranks: int = 1) -> int:
    """The peak on this machine's GPU, or else on its CPU."""
    settings = Settings.parse(config)
    plan = make_plan(meta_model(copy.deepcopy(model_config), settings.dtype), settings)
    placement, memory = Placement.of(settings, ranks, ranks), Memory.detect(plan.device)
    budget = make_budget(plan, placement, memory, estimate(plan, job))
    return budget.gpu or budget.host


def peak_bytes() -> int:
    """PyTorch's peak leaves out what CUDA graphs hold between their replays."""
    pools = (segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"]))
    return torch.cuda.max_memory_allocated() + sum(s["total_size"] - s["allocated_size"] for s in pools)


def measured_bytes(call: Callable[[], object]) -> int:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = peak_bytes()
        call()
        return peak_bytes() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def run_copy(stock: Any, config: dict[str, Any], job: Job) -> None:
    model = copy.deepcopy(stock)
    narrowcast.inject(model, config)
    run(model, config, job)


def run(model: Any, config: dict[str, Any], job: Job) -> None:
    if isinstance(job, Generation):
        engine, new = narrowcast.init_inference(model, config=config), job.length - job.prompt_length
        inputs = padded(job.batch, job.prompt_length, engine.device)
        engine.generate(**inputs, max_new_tokens=new, min_new_tokens=new, disable_compile=True)
        return
    if job.gradient_checkpointing:
        model.gradient_checkpointing_enable()
    if job.lora:
        sites = [site for site in find_sites(meta_model(model.config, model.dtype)) if job.lora.adapts(site)]
        modules = [site.name.removesuffix(".weight") for site in sites if site.attribute == "weight"]
        parameters = [site.name for site in sites if site.attribute != "weight"]
        lora = peft.LoraConfig(r=job.lora.rank, target_modules=modules, target_parameters=parameters)
        with model.device:  # drawing a large model's adapters on the host takes seconds
            model = narrowcast.get_peft_model(model, lora)
    engine, *_ = narrowcast.initialize(model=model.train(), config=config)
    inputs = padded(job.batch, job.length, engine.device)
    for _ in range(4):  # the first step makes the optimizer's state, and the third any CUDA graphs
        engine.backward(engine(**inputs, labels=inputs["input_ids"], use_cache=False).loss)
        engine.step()
    engine.destroy()


def padded(batch: int, length: int, device: torch.device) -> dict[str, torch.Tensor]:
    tokens = torch.randint(3, 100, (batch, length), device=device)
    mask = torch.ones_like(tokens)
    mask[1:, 0] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def deepspeed_config(block: dict[str, str], stage: int) -> dict[str, Any]:
    return {
        "bf16": {"enabled": True},
        "train_micro_batch_size_per_gpu": 1,
        # foreach is the default on a GPU only.
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True, "foreach": True}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 50_000},
        "narrowcast": block,
    }


def compare_at_full_size(shape: str) -> None:
    """The jobs share one model, and the one that gives it adapters comes last."""
    config = deepspeed_config({"weights": "fp8"}, 2)
    config["zero_optimization"].pop("reduce_bucket_size")
    plan = make_plan(meta_model(SHAPES[shape](), torch.bfloat16), Settings.parse(config))
    run_pipeline(plan, RandomWeights(plan.device))
    model = plan.model.to(plan.device).eval()
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    print_header(device_name(), "planned / measured, MB")
    for job in FULL_SIZE_JOBS:
        measured = weights + measured_bytes(partial(run, model, config, job))
        print_row([job, compared(planned_bytes(SHAPES[shape](), config, job), measured)])


def compared(planned: int, measured: int) -> str:
    return f"{planned / 1e6:.2f} / {measured / 1e6:.2f} ({planned / measured - 1:+.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", default=FAMILIES)
    parser.add_argument("--local_rank", type=int, help="set by the deepspeed launcher")
    parser.add_argument("--shape", choices=SHAPES, help="a model with random weights, in their place")
    args, ranks = parser.parse_args(), int(os.environ["WORLD_SIZE"])
    deepspeed.init_distributed()
    if args.shape:
        compare_at_full_size(args.shape)
        return torch.distributed.destroy_process_group()
    rows = []
    for family in args.families:
        stock = tiny_model(family).bfloat16()
        rows.append([family])
        for block, stage, job in JOBS.values():
            config = deepspeed_config(block, stage)
            planned = planned_bytes(stock.config, config, job, ranks)
            measured = measured_bytes(partial(run_copy, stock, config, job))
            rows[-1].append(compared(planned, measured))
    if torch.distributed.get_rank() == 0:
        print_header("planned / measured, MB", *JOBS)
        for row in rows:
            print_row(row)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
