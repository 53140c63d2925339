"""The options by which `narrowcast plan` is told of a job, and what the config adds to them."""

import argparse
from typing import TYPE_CHECKING

from ..module_inject.planning import Plan
from ..module_inject.settings import Settings
from .common import count

if TYPE_CHECKING:
    from ..footprint import Job

DEFAULT_LENGTH, DEFAULT_RANK = 2048, 8


def add_job_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the job").add_argument
    add("--batch", metavar="N", type=count, help="sequences on each rank (default: the config's, or 1)")
    add("--length", metavar="N", type=count, help=f"tokens in a sequence (default: {DEFAULT_LENGTH})")
    add("--prompt-length", metavar="N", type=count, help="how many of those are the prompt (default: all)")
    add("--train", action="store_true", help='implied by the next three, an optimizer, or "training"')
    add("--gradient-checkpointing", action="store_true")
    add(
        "--lora-rank", metavar="R", type=count, help=f"(default: {DEFAULT_RANK}, if packed weights need LoRA)"
    )
    add("--lora-targets", metavar="NAME", nargs="+", help="such as q_proj or experts (default: all)")
    add("--weights-only", action="store_true", help="count no job, even if the config trains")


def read_job(args: argparse.Namespace, plan: Plan, ranks: int) -> "Job | None":
    from ..footprint import Generation, Lora, Training

    settings, length = plan.settings, args.length or max(DEFAULT_LENGTH, args.prompt_length or 0)
    has_lora, is_sized = args.lora_rank or args.lora_targets, args.batch or args.length or args.prompt_length
    asks_to_train = args.train or args.gradient_checkpointing or has_lora
    if args.weights_only:
        if is_sized or asks_to_train:
            raise ValueError("--weights-only counts no job; leave it out, or the job's options")
        return None
    if asks_to_train or settings.block.training or settings.get("optimizer"):
        if args.prompt_length:
            raise ValueError(
                "--prompt-length is for generating, but the options or the config train; leave it out"
            )
        needs_lora = has_lora or (plan.steps and not settings.block.training)
        lora = Lora(args.lora_rank or DEFAULT_RANK, tuple(args.lora_targets or ())) if needs_lora else None
        return Training(
            args.batch or _micro_batch(settings, ranks), length, lora, args.gradient_checkpointing
        )
    if (args.prompt_length or 0) > length:
        raise ValueError(f"--length counts the prompt too, so it must be at least {args.prompt_length}")
    return Generation(args.batch or 1, length, args.prompt_length or length) if is_sized else None


def _micro_batch(settings: Settings, ranks: int) -> int:
    """As DeepSpeed works it out. The Trainer's "auto" counts as not given."""
    keys = "train_micro_batch_size_per_gpu", "train_batch_size", "gradient_accumulation_steps"
    micro, whole, steps = (n if isinstance(n := settings.get(key), int) and n > 0 else 0 for key in keys)
    return micro or max(whole // (ranks * (steps or 1)), 1)
