"""Fine-tunes on a text file: LoRA over quantized weights, or every weight under "training": "fp8".

deepspeed examples/finetune.py --deepspeed_config examples/lora.json --model NAME --text FILE --output DIR

Run again with the same --output, it resumes from the last checkpoint.
"""

import argparse
from pathlib import Path

import deepspeed
import hjson
import peft
import torch
from transformers import AutoTokenizer

import narrowcast


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deepspeed_config", type=Path, required=True, help="with a narrowcast block")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save_steps", type=int, default=50)
    parser.add_argument("--window_tokens", type=int, default=512)
    parser.add_argument("--local_rank", type=int, help="set by the deepspeed launcher")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.text.read_text("utf-8"), verbose=False).input_ids
    if len(tokens) < args.window_tokens:
        parser.error(f"{args.text} has only {len(tokens)} tokens; give more text, or fewer --window_tokens")
    windows = torch.tensor(tokens).unfold(0, args.window_tokens, args.window_tokens)

    config = hjson.loads(args.deepspeed_config.read_text("utf-8-sig"))
    with_lora = config["narrowcast"].get("training") != "fp8"
    if (args.output / ("generation_config.json" if with_lora else "adapter_config.json")).exists():
        parser.error(f"{args.output} holds another kind of run, which would load with this one; name another")
    model = narrowcast.from_pretrained(args.model, config)
    if with_lora:
        lora = peft.LoraConfig(
            r=8,
            lora_alpha=16,
            target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
            target_parameters=["experts.gate_up_proj", "experts.down_proj"],
            task_type="CAUSAL_LM",
        )
        torch.manual_seed(0)
        model = narrowcast.get_peft_model(model, lora)
    model.gradient_checkpointing_enable()
    engine, *_ = narrowcast.initialize(model=model.train(), config=config)
    checkpoints, rank = args.output / "checkpoints", engine.global_rank
    if (checkpoints / "latest").exists():
        engine.load_checkpoint(checkpoints, load_module_strict=not with_lora)

    shape = engine.world_size, engine.gradient_accumulation_steps(), engine.train_micro_batch_size_per_gpu()
    for step in range(engine.global_steps + 1, args.steps + 1):
        # Seeded by the step, so that a resumed run sees the same text.
        chosen = torch.randint(len(windows), shape, generator=torch.Generator().manual_seed(step))
        losses = []
        for batch in windows[chosen[rank]].to(engine.device):
            loss = engine(input_ids=batch, labels=batch, use_cache=False).loss
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
        if rank == 0:
            print(f"step {step}: loss {sum(losses) / len(losses):.4f}", flush=True)
        if step % args.save_steps == 0 or step == args.steps:
            engine.save_checkpoint(checkpoints, exclude_frozen_parameters=with_lora)

    # Under "training": "fp8" this is transformers' own save, which does not gather what ZeRO-3 has sharded.
    with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=not with_lora):
        model.save_pretrained(args.output, is_main_process=rank == 0)  # with LoRA, the adapter alone
    if rank == 0:
        tokenizer.save_pretrained(args.output)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
