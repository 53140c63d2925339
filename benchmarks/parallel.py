"""A full-size model with random weights, split over ranks: decoding, or a step of rank-8 LoRA.

    deepspeed --num_gpus 8 benchmarks/parallel.py --deepspeed_config examples/qwen3_235b.json
    deepspeed --num_gpus 8 benchmarks/parallel.py --deepspeed_config examples/qwen3_235b_lora.json

With one GPU, run it under plain Python with --alone: one rank's share, with the exchanges left out.
"""

import argparse
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest import mock

import peft
import torch
from torch import nn
from transformers import DeepseekV3Config, Qwen3MoeConfig

import narrowcast
from narrowcast import injection
from narrowcast.integrations.deepspeed.groups import join_group
from narrowcast.integrations.ranks import start_alone_if_not_launched
from narrowcast.integrations.transformers.models import meta_model
from narrowcast.module_inject.parallel import Group, parallel_group
from narrowcast.module_inject.planning import Step, make_plan
from narrowcast.module_inject.settings import Parallelism, Settings
from tables import Table, add_results_option
from timing import PROMPT_TOKENS, step_milliseconds

QWEN = {"num_key_value_heads": 4, "num_experts_per_tok": 8, "norm_topk_prob": True}
SHAPES = {
    "qwen3-235b": partial(
        Qwen3MoeConfig,
        **QWEN | {"num_hidden_layers": 94, "hidden_size": 4096, "num_attention_heads": 64, "head_dim": 128},
        **{"num_experts": 128, "moe_intermediate_size": 1536, "vocab_size": 151936},
    ),
    "qwen3-30b": partial(
        Qwen3MoeConfig,
        **QWEN | {"num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32, "head_dim": 128},
        **{"num_experts": 128, "moe_intermediate_size": 768, "vocab_size": 151936},
    ),
    "deepseek-v3": DeepseekV3Config,  # whose defaults are the published model's
    "tiny": partial(
        Qwen3MoeConfig,
        **QWEN | {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 8, "head_dim": 16},
        **{"num_experts": 16, "moe_intermediate_size": 64, "vocab_size": 256},
    ),
}
ON_GPU = torch.cuda.is_available()

Figures = Iterator[tuple[str, float]]


class Alone(Group):
    """Stands for ranks that have just what this one has, and sends nothing."""

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        return torch.stack([x] * self.size)

    def broadcast(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def all_gather_object(self, value: Any) -> list[Any]:
        return [value] * self.size

    def all_to_all(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        if len(rows) == 0:
            return rows.new_zeros(sum(received), *rows.shape[1:])
        return rows[torch.arange(sum(received), device=rows.device) % len(rows)]


def join_alone(parallelism: Parallelism, device: torch.device) -> Group:
    start_alone_if_not_launched()
    return Alone(**vars(join_group(parallelism._replace(size=1), device)) | {"size": parallelism.size})


class RandomWeights:
    """The pipeline's source, in place of a checkpoint."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def load_weight(self, step: Step) -> None:
        self._fill(step.site.module, step.site.attribute)

    def load_rest(self, layer: nn.Module) -> None:
        for module in layer.modules():
            for name, tensor in (
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            ):
                if tensor.is_meta:
                    self._fill(module, name)

    peek = None  # which only calibration calls

    def _fill(self, module: nn.Module, name: str) -> None:
        value = torch.ones_like(blank := getattr(module, name), device=self.device)
        value = value.normal_(std=0.02) if value.ndim > 1 else value
        setattr(module, name, nn.Parameter(value) if isinstance(blank, nn.Parameter) else value)


def milliseconds(call: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        torch.distributed.barrier()
        start = time.perf_counter()
        call()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def decode(model: Any, config: dict[str, Any], args: argparse.Namespace) -> Figures:
    engine = narrowcast.init_inference(model, config)
    warnings.filterwarnings("error", "narrowcast")  # a fallback is not what the rows claim to time
    torch.manual_seed(0)
    for batch in args.batch:
        prompts = torch.randint(model.config.vocab_size, (batch, PROMPT_TOKENS)).to(engine.device)
        yield f"step at batch {batch}, ms", step_milliseconds(engine.generate, prompts)
    prompt = torch.randint(model.config.vocab_size, (1, args.tokens)).to(engine.device)
    yield f"prefill of {args.tokens}, ms", milliseconds(partial(engine, prompt, logits_to_keep=1))


def train(model: Any, config: dict[str, Any], args: argparse.Namespace) -> Figures:
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["o_proj"], target_parameters=experts)
    with parallel_group(model).device:  # drawing the adapters on the host takes many seconds
        model = narrowcast.get_peft_model(model, lora)
    model.gradient_checkpointing_enable()
    engine, *_ = narrowcast.initialize(model=model.train(), config=config)
    torch.manual_seed(engine.global_rank)
    tokens, losses = torch.randint(model.config.vocab_size, (1, args.tokens)).to(engine.device), []

    def step() -> None:
        losses.append(engine(input_ids=tokens, labels=tokens, use_cache=False).loss)
        engine.backward(losses[-1])
        engine.step()

    step()  # which makes the optimizer's state
    yield f"step of {args.tokens} tokens a rank, ms", milliseconds(step)
    yield from (("first loss", losses[0].item()), ("last loss", losses[-1].item()))


def link(group: Group) -> Figures:
    """What `narrowcast plan` assumes of the link. The small all-reduces are replayed, as in decoding."""
    small, large = torch.zeros(4096, device=group.device), torch.zeros(group.size, 2**22, device=group.device)

    def reduce_often() -> None:
        for _ in range(100):
            group.all_reduce(small)

    reduce_often()
    if ON_GPU:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            reduce_often()
    yield "all-reduce of 16 kB, us", 10 * milliseconds(graph.replay if ON_GPU else reduce_often)
    each = [1] * group.size
    yield (
        "all-to-all, GB/s out of a rank",
        large[1:].nbytes / 1e6 / milliseconds(partial(group.all_to_all, large, each, each)),
    )


def measure(args: argparse.Namespace) -> Figures:
    settings = Settings.parse(args.deepspeed_config)
    if settings.parallelism is None:
        raise SystemExit(f"{args.deepspeed_config} has neither tensor_parallel nor expert_parallel")
    sizes = SHAPES[args.shape](**{"num_hidden_layers": args.layers} if args.layers else {})
    plan = make_plan(meta_model(sizes, torch.bfloat16), settings)
    torch.manual_seed(0)
    with mock.patch.object(injection, "join_group", join_alone) if args.alone else nullcontext():
        report = injection.run_pipeline(plan, RandomWeights(plan.device))
    yield "weights, GB", report.bytes_after / 1e9
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    # The model is split now. Alone, DeepSpeed would refuse the key's size.
    config = {key: value for key, value in settings.deepspeed.items() if key != settings.parallelism.key}
    yield from (decode if settings.parallelism.is_tensor else train)(plan.model.eval(), config, args)
    if ON_GPU:
        yield "peak, GB", torch.cuda.max_memory_allocated() / 1e9
    if not args.alone:
        yield from link(parallel_group(plan.model))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--deepspeed_config", required=True)
    parser.add_argument("--local_rank", type=int, help="set by the deepspeed launcher")
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-235b", help="tiny tries this without a GPU")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 64], help="when decoding")
    parser.add_argument("--tokens", type=int, default=2048, help="of a prefill, or of a rank's batch")
    parser.add_argument("--alone", action="store_true")
    add_results_option(parser)
    args = parser.parse_args()
    name = f"parallel_{os.path.basename(args.deepspeed_config).removesuffix('.json')}" + "_alone" * args.alone
    table = Table(args.results, name, "on rank 0", "value") if os.environ.get("RANK", "0") == "0" else None
    for figure, value in measure(args):
        if table:
            table.add(figure, f"{value:.4g}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
