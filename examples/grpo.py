"""Teaches a model to answer a sum with the number alone, by GRPO on LoRA over quantized weights.

deepspeed examples/grpo.py --deepspeed_config examples/lora.json --model NAME --output DIR

The rollouts come from the weights that are being trained. Each step prints how far their log-probabilities
are from the training pass's.
"""

import argparse
import random
from pathlib import Path

import peft
import torch
from deepspeed.runtime.rollout.base import RolloutRequest, SamplingConfig
from transformers import AutoTokenizer

import narrowcast


def reward(answer: str, total: int) -> float:
    """Most for the number alone, and some for a short answer that has it."""
    return (str(total) in answer) * len(str(total)) / max(len(answer.strip()), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deepspeed_config", type=Path, required=True, help="with a narrowcast block")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--prompts", type=int, default=4, help="in a micro-batch of each rank")
    parser.add_argument("--samples", type=int, default=8, help="of each prompt")
    parser.add_argument("--max_new_tokens", type=int, default=24)
    parser.add_argument("--local_rank", type=int, help="set by the deepspeed launcher")
    args = parser.parse_args()
    if args.samples < 2:
        parser.error("GRPO compares the samples of a prompt, so --samples must be at least 2")

    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    lora = peft.LoraConfig(
        r=8,
        lora_alpha=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        task_type="CAUSAL_LM",
    )
    torch.manual_seed(0)
    model = narrowcast.get_peft_model(narrowcast.from_pretrained(args.model, args.deepspeed_config), lora)
    engine, *_ = narrowcast.initialize(model=model.train(), config=args.deepspeed_config)
    rollout = narrowcast.Rollout(engine)
    sampling = SamplingConfig(args.max_new_tokens, n_samples_per_prompt=args.samples)
    random.seed(engine.global_rank)
    torch.manual_seed(engine.global_rank)

    while engine.global_steps < args.steps:
        pairs = [(random.randrange(50), random.randrange(50)) for _ in range(args.prompts)]
        texts = [f"Question: What is {a} + {b}?\nAnswer:" for a, b in pairs]
        prompts = tokenizer(texts, padding=True, return_tensors="pt").to(engine.device)
        batch = rollout.generate(RolloutRequest(prompts.input_ids, prompts.attention_mask), sampling)

        start = prompts.input_ids.shape[1]
        responses, is_token = batch.input_ids[:, start:], batch.attention_mask[:, start:].bool()
        answers = tokenizer.batch_decode(responses, skip_special_tokens=True)
        rewards = [reward(answer, sum(pairs[i // args.samples])) for i, answer in enumerate(answers)]
        groups = torch.tensor(rewards, device=engine.device).view(args.prompts, args.samples)
        advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)

        positions = (batch.attention_mask.cumsum(1) - 1).clamp(min=0)
        inputs = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
        logits = engine(**inputs, position_ids=positions, use_cache=False).logits[:, start - 1 : -1]
        logprobs = logits.float().log_softmax(-1).gather(2, responses[..., None])[..., 0]
        # Each rollout serves one update, so the policy's ratio is 1 and needs no clipping.
        engine.backward(-(logprobs * advantages.view(-1, 1))[is_token].mean())
        step = engine.global_steps + 1
        engine.step()
        if engine.global_rank == 0:
            gap = (logprobs - rollout.logprobs)[is_token].abs().mean()
            print(f"step {step}: reward {groups.mean():.3f}, log-probability gap {gap:.4f}", flush=True)

    model.save_pretrained(args.output, is_main_process=engine.global_rank == 0)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
