"""Full-size Qwen3-30B-A3B with random weights, as on a 24 GB card: in 22 GB, and without our Hopper kernels.

deepspeed --num_gpus 1 benchmarks/small_card.py --deepspeed_config examples/24gb.json
"""

import re
import time
from functools import partial
from unittest.mock import patch

import torch
from transformers import PreTrainedModel

import narrowcast
from narrowcast.footprint import Generation
from planned_memory import planned_bytes
from tables import print_header, print_row
from timing import MANY_TOKENS, PROMPT_TOKENS, step_milliseconds
from whole_model import (
    PREFILL,
    PREFILL_TOKENS,
    argument_parser,
    prefill_milliseconds,
    qwen3_30b_a3b,
)

CAP_BYTES = 22e9
BATCHES = (1, 32)


def model_in_host_memory(layers: int) -> PreTrainedModel:
    """Each layer has Parameters of its own over the same values: drawing them all would take minutes."""
    source = qwen3_30b_a3b(layers=1)
    # If the layers outweigh the embedding, a sequence's tokens grow alike and all go to the same experts.
    source.get_input_embeddings().weight.normal_(std=100)
    values = {
        name: torch.empty_like(value, device="cpu", pin_memory=True).copy_(value)
        for name, value in source.state_dict().items()
    }
    model = qwen3_30b_a3b(layers, device="meta")
    state = {name: values[re.sub(r"layers\.\d+", "layers.0", name)] for name in model.state_dict()}
    model.load_state_dict(state, assign=True)
    model.model.rotary_emb = source.model.rotary_emb.cpu()  # its buffers are in no state dict
    return model


def print_timing(
    name: str, elapsed: float, model: PreTrainedModel, tokens: torch.Tensor, planned: int
) -> None:
    """`tokens` are those of one pass."""
    rate = 1e3 * tokens.numel() / elapsed
    cells = [name, f"{elapsed:.1f}", f"{rate:.0f}", peak_gigabytes(), f"{planned / 1e9:.1f}"]
    routed = {}
    experts = model.model.layers[-1].mlp.experts
    with experts.register_forward_pre_hook(lambda _, inputs: routed.update(ids=inputs[1])):
        model(tokens, logits_to_keep=1, use_cache=False)
    print_row([*cells, len(routed["ids"].unique())])
    torch.cuda.reset_peak_memory_stats()


def peak_gigabytes() -> str:
    return f"{torch.cuda.max_memory_allocated() / 1e9:.1f}"


@torch.no_grad()
@patch("narrowcast.ops.runtime.is_hopper", lambda device: False)
def main() -> None:
    args = argument_parser(__doc__).parse_args()
    torch.cuda.set_per_process_memory_fraction(CAP_BYTES / torch.cuda.get_device_properties().total_memory)
    torch.manual_seed(0)
    model = model_in_host_memory(args.layers)
    plan = partial(planned_bytes, qwen3_30b_a3b(args.layers, "meta").config, args.deepspeed_config)

    start = time.perf_counter()
    print(narrowcast.inject(model, args.deepspeed_config))
    print(f"injected in {time.perf_counter() - start:.1f} s, with a peak of {peak_gigabytes()} GB")
    engine = narrowcast.init_inference(model, config=args.deepspeed_config)
    held = torch.cuda.memory_allocated() / 1e9
    print(
        f"started after {time.perf_counter() - start:.1f} s, holding {held:.1f} of {CAP_BYTES / 1e9:.0f} GB"
    )

    columns = "ms", "tokens a second", "peak, GB", "planned, GB", "experts in use"
    print_header(torch.cuda.get_device_name(), *columns)
    draw = partial(torch.randint, model.config.vocab_size, device="cuda")
    tokens = draw((1, PREFILL_TOKENS))
    torch.cuda.reset_peak_memory_stats()
    elapsed = prefill_milliseconds(model, tokens)
    print_timing(f"prefill of {PREFILL_TOKENS}", elapsed, model, tokens, plan(PREFILL))
    for batch in BATCHES:
        prompt = draw((batch, PROMPT_TOKENS))
        step = step_milliseconds(engine.generate, prompt)
        last = engine.generate(prompt, max_new_tokens=8)[:, -1:]
        planned = plan(Generation(batch, PROMPT_TOKENS + MANY_TOKENS, PROMPT_TOKENS))
        print_timing(f"batch {batch}, a step in generate", step, model, last, planned)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
