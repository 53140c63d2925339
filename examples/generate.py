"""Generates text with a quantized model.

deepspeed examples/generate.py --deepspeed_config examples/fp8.json --model NAME
"""

import argparse
import datetime
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import narrowcast


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--deepspeed_config", required=True, help="a DeepSpeed config with a narrowcast block"
    )
    parser.add_argument(
        "--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a hub name or a folder"
    )
    parser.add_argument("--prompt", default="In one sentence, why is the sky blue?")
    parser.add_argument("--max_new_tokens", type=int, default=48)
    parser.add_argument("--disable_compile", action="store_true", help="CUDA graphs without torch.compile")
    parser.add_argument("--local_rank", type=int, default=0, help="set by the deepspeed launcher")
    args = parser.parse_args()
    speaks = args.local_rank == 0

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    if speaks:
        print("Quantizing; without a GPU this takes a minute or two.")
    try:
        report = narrowcast.inject(model, args.deepspeed_config)
    except (ValueError, FileNotFoundError) as error:
        sys.exit(f"narrowcast: {error}")
    if speaks:
        print(
            report, "Starting DeepSpeed; on a CPU, its first start compiles for a minute or two.", sep="\n\n"
        )
    engine = narrowcast.init_inference(model, config=args.deepspeed_config)

    if tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": args.prompt}],
            add_generation_prompt=True,
            return_tensors="pt",
            # Granite's template puts today's date into the prompt, so the text would change by the day.
            strftime_now=datetime.date(2025, 1, 1).strftime,
        )
    else:
        inputs = tokenizer(args.prompt, return_tensors="pt")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if speaks else None
    if speaks and engine.device.type == "cuda" and not args.disable_compile:
        print("The first call compiles a layer; --disable_compile starts sooner and decodes more slowly.")
    start = time.perf_counter()
    output = engine.generate(
        **inputs.to(engine.device),
        max_new_tokens=args.max_new_tokens,
        streamer=streamer,
        disable_compile=args.disable_compile,
    )
    if speaks:
        print(
            f"\n{output.shape[1] - inputs.input_ids.shape[1]} tokens in {time.perf_counter() - start:.1f} s"
        )
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
