"""How far a rollout's log-probabilities are from those of the training pass over the same tokens.

python benchmarks/rollout_gap.py

The peer is transformers' `generate` on the bf16 model, against that model's own pass.
"""

import argparse

import torch
from deepspeed.runtime.rollout.base import RolloutRequest, SamplingConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BatchEncoding

import narrowcast
from tables import Table, add_results_option

PROMPTS = [
    "The history of the printing press begins",
    "Question: Why is the sky blue?\nAnswer:",
    "def merge_sorted(left, right):\n",
    "Here is a short story about a lighthouse keeper who had never seen the sea by day.\n\n",
]

Sampled = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # whole sequences, their mask, log-probabilities


def sample_in_bf16(model: torch.nn.Module, prompts: BatchEncoding, sampling: SamplingConfig) -> Sampled:
    output = model.generate(
        **prompts,
        do_sample=True,
        top_k=0,
        max_new_tokens=sampling.max_new_tokens,
        num_return_sequences=sampling.n_samples_per_prompt,
        output_logits=True,
        return_dict_in_generate=True,
    )
    responses = output.sequences[:, prompts.input_ids.shape[1] :]
    ends = responses == model.generation_config.eos_token_id
    given = prompts.attention_mask.repeat_interleave(sampling.n_samples_per_prompt, 0)
    mask = torch.cat([given, ends.cumsum(1) <= ends.long()], 1)
    return output.sequences, mask, log_probabilities(torch.stack(output.logits, 1), responses)


def sample_by_rollout(engine: torch.nn.Module, prompts: BatchEncoding, sampling: SamplingConfig) -> Sampled:
    rollout = narrowcast.Rollout(engine)
    batch = rollout.generate(RolloutRequest(prompts.input_ids, prompts.attention_mask), sampling)
    return batch.input_ids, batch.attention_mask, rollout.logprobs


def log_probabilities(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return logits.float().log_softmax(-1).gather(2, tokens[..., None])[..., 0]


def gaps(
    model: torch.nn.Module, ids: torch.Tensor, mask: torch.Tensor, sampled: torch.Tensor
) -> torch.Tensor:
    new, positions = sampled.shape[1], (mask.cumsum(1) - 1).clamp(min=0)
    logits = model(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False).logits
    return (log_probabilities(logits[:, -new - 1 : -1], ids[:, -new:]) - sampled)[mask[:, -new:].bool()].abs()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--weights", default="fp8")
    parser.add_argument("--samples", type=int, default=8, help="of each prompt")
    parser.add_argument("--new-tokens", type=int, default=16)
    add_results_option(parser)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    prompts = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device)
    sampling = SamplingConfig(args.new_tokens, n_samples_per_prompt=args.samples)

    table = Table(
        args.results, "rollout_gap", "weights", "activations", "tokens", "mean", "median", "largest"
    )
    for activations in (None, "unquantized", "auto"):
        torch.manual_seed(0)
        if activations is None:
            model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)
            gap = gaps(model, *sample_in_bf16(model, prompts, sampling))
        else:
            block = {"weights": args.weights, "activations": activations}
            config = {"bf16": {"enabled": True}, "narrowcast": block}
            model = narrowcast.init_inference(narrowcast.from_pretrained(args.model, config), config)
            gap = gaps(model, *sample_by_rollout(model, prompts, sampling))
        figures = (f"{figure:.3f}" for figure in (gap.mean(), gap.median(), gap.max()))
        table.add(args.weights if activations else "bf16", activations or "bf16", len(gap), *figures)


if __name__ == "__main__":
    main()
