"""Measure perplexity and KL divergence against the original, and find the layers that hurt most."""

import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..api import from_pretrained
from ..module_inject.config import BLOCK, parse_block
from ..module_inject.layers import quantized_layers
from ..module_inject.planning import make_plan, running_device
from ..module_inject.progress import with_progress
from ..module_inject.quantizers import StreamedModel
from ..module_inject.settings import Settings, read_deepspeed_config
from .common import Result, count, load_tokenizer
from .divergence import divergence_by_layer, log_probabilities, score_windows
from .text import as_text, check_takes_windows, read_documents


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "exit code: 0 measured, 2 bad input"
    parser.add_argument("model", metavar="MODEL", help="the original: a Hugging Face name, or a directory")
    parser.add_argument(
        "--config", metavar="FILE", help="a DeepSpeed config to quantize it by, or to run --quantized by"
    )
    parser.add_argument("--quantized", metavar="MODEL", help="a checkpoint made from it")
    parser.add_argument("--text", metavar="FILE", type=Path, required=True, help="plain, or JSON Lines")
    parser.add_argument("--windows", metavar="N", type=count, default=16, help="at most (default: 16)")
    parser.add_argument("--window-tokens", metavar="N", type=count, default=512, help="default: 512")
    parser.add_argument("--layers", metavar="N", type=count, default=10, help="to list (default: 10)")


@torch.no_grad()
def run(args: argparse.Namespace) -> Result:
    from ..checkpoint import Pretrained  # needs the optional transformers

    if not (args.config or args.quantized):
        raise ValueError("there is nothing to compare MODEL with; give --config, --quantized or both")
    first, second = Pretrained(args.model), Pretrained(args.quantized or args.model)
    _check_models(first, second)
    config = args.config and _block_alone(args.config, bool(second.quantization))
    kv_cache = parse_block(config).kv_cache if config else None
    tokenizer = load_tokenizer(first.repository)
    text = "\n".join(as_text(document, tokenizer) for document in read_documents(args.text))
    windows = _cut_into_windows(tokenizer(text, verbose=False).input_ids, args.windows, args.window_tokens)
    check_takes_windows(first.model, windows.shape[1], needs_head=True)
    device = running_device(first.model)
    with ExitStack() as stack:
        if config or second.quantization:
            quantized = from_pretrained(args.quantized or args.model, config).to(device).requires_grad_(False)
        else:  # such as one that was dequantized, or had adapters merged
            quantized = _streamed(second, stack)
        original, windows = _streamed(first, stack), windows.to(device)

        both = log_probabilities(original, windows), log_probabilities(quantized, windows, kv_cache)
        means = score_windows(with_progress(windows, "measuring", len(windows)), *both).mean(0)
        layers = divergence_by_layer(original, quantized, windows[0]) if quantized_layers(quantized) else {}
    before, after = means[:2].exp().tolist()
    data: dict[str, Any] = {"tokens": windows.numel(), "perplexity": {"original": before, "quantized": after}}
    data |= {"kl_divergence": float(means[2]), "kv_cache": kv_cache, "kl_divergence_by_layer": layers}
    lines: list[object] = [
        f"text           {len(windows)} windows of {windows.shape[1]} tokens",
        f"KV cache       {kv_cache or 'unquantized'}",
        f"perplexity     {before:.3f} -> {after:.3f} ({after / before - 1:+.2%})",
        f"KL divergence  {means[2]:.4f} nats a token",
    ]
    if layers:
        lines += [
            "",
            "the layers that hurt most, by their estimated share of the divergence in the first window:",
        ]
    for name, value in list(layers.items())[: args.layers]:
        lines.append(f"{value / (sum(layers.values()) or 1):6.1%}  {name}")
    return Result(data, lines)


def _check_models(first: Any, second: Any) -> None:
    original, other = first.repository.name, second.repository.name
    if first.quantization:
        raise ValueError(f"{original} is quantized; name the original as MODEL, and this one as --quantized")
    configs = [each.config.get_text_config() for each in (first, second)]
    for key in ("vocab_size", "hidden_size", "num_hidden_layers"):
        if len({getattr(config, key, None) for config in configs}) > 1:
            raise ValueError(
                f"{other} has another {key} than {original}; name the model that it was made from"
            )


def _streamed(pretrained: Any, stack: ExitStack) -> nn.Module:
    """An unquantized model that reads each layer as it runs it, and so need not fit anywhere."""
    loader = pretrained.loader
    plan = make_plan(pretrained.model, Settings.parse({BLOCK: {"weights": "fp8"}}))  # which finds its layers
    streamed = StreamedModel(plan, loader.peek)
    stack.enter_context(streamed.loading_on_demand())
    return streamed.model


def _block_alone(path: str, is_quantized: bool) -> dict[str, Any]:
    """The config's block without its ZeRO settings, since this is one process."""
    whole = read_deepspeed_config(path)
    block = parse_block(whole)
    if block.training == "fp8" or not (block.changes_weights or block.kv_cache or is_quantized):
        raise ValueError(
            f'{path} packs no weights, so there is nothing to compare; give it "weights" or "kv_cache", '
            'and no "training": "fp8"'
        )
    return {BLOCK: whole[BLOCK]}


def _cut_into_windows(tokens: list[int], max_windows: int, length: int) -> torch.Tensor:
    """A text shorter than a window is one window."""
    if (length := min(length, len(tokens))) < 2:
        raise ValueError("a window needs at least 2 tokens; give a longer --text, or more --window-tokens")
    return torch.tensor(tokens[: max_windows * length]).unfold(0, length, length)
