"""What `narrowcast plan` predicts for jobs on tiny models, beside the peaks that they reach in an engine.

    deepspeed --num_gpus 1 benchmarks/planned_memory.py   # or on more ranks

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
from narrowcast.integrations.transformers.models import meta_model
from narrowcast.module_inject.planning import Memory, Placement, find_sites, make_budget, make_plan
from narrowcast.module_inject.settings import ConfigSource, Settings
from tables import print_header, print_row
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


def planned_bytes(model_config: Any, config: ConfigSource, job: Job, ranks: int = 1) -> int:
    """The peak on this machine's GPU, or else on its CPU."""
    settings = Settings.parse(config)
    plan = make_plan(meta_model(copy.deepcopy(model_config), settings.dtype), settings)
    placement, memory = Placement.of(settings, ranks, ranks), Memory.detect(plan.device)
    budget = make_budget(plan, placement, memory, estimate(plan, job))
    return budget.gpu or budget.host


def measured_bytes(call: Callable[[], object]) -> int:
    gc.collect()
    if torch.cuda.is_available():
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def run(stock: Any, config: dict[str, Any], job: Job) -> None:
    model = copy.deepcopy(stock)
    narrowcast.inject(model, config)
    if isinstance(job, Generation):
        engine, new = narrowcast.init_inference(model, config=config), job.length - job.prompt_length
        inputs = padded(job.batch, job.prompt_length, engine.device)
        engine.generate(**inputs, max_new_tokens=new, min_new_tokens=new, disable_compile=True)
        return
    if job.gradient_checkpointing:
        model.gradient_checkpointing_enable()
    if job.lora:
        sites = [site for site in find_sites(model) if job.lora.adapts(site)]
        modules = [site.name.removesuffix(".weight") for site in sites if site.attribute == "weight"]
        parameters = [site.name for site in sites if site.attribute != "weight"]
        lora = peft.LoraConfig(r=job.lora.rank, target_modules=modules, target_parameters=parameters)
        model = narrowcast.get_peft_model(model, lora)
    engine, *_ = narrowcast.initialize(model=model.train(), config=config)
    inputs = padded(job.batch, job.length, engine.device)
    for _ in range(2):  # the first step makes the optimizer's state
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", default=FAMILIES)
    parser.add_argument("--local_rank", type=int, help="set by the deepspeed launcher")
    families, ranks = parser.parse_args().families, int(os.environ["WORLD_SIZE"])
    deepspeed.init_distributed()
    rows = []
    for family in families:
        stock = tiny_model(family).bfloat16()
        rows.append([family])
        for block, stage, job in JOBS.values():
            config = deepspeed_config(block, stage)
            planned = planned_bytes(stock.config, config, job, ranks)
            measured = measured_bytes(partial(run, stock, config, job))
            rows[-1].append(f"{planned / 1e6:.2f} / {measured / 1e6:.2f} ({planned / measured - 1:+.0%})")
    if torch.distributed.get_rank() == 0:
        print_header("planned / measured, MB", *JOBS)
        for row in rows:
            print_row(row)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
