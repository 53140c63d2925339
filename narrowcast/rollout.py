"""DeepSpeed's `RolloutEngine`, on the weights that are being trained."""

from typing import Any

import torch
from deepspeed.runtime.rollout.base import RolloutBatch, RolloutEngine, RolloutRequest, SamplingConfig

from .generation import MAX_BATCH_SIZE, Generator
from .integrations.transformers import generation as hf


class Rollout(RolloutEngine):  # type: ignore[misc]
    """Samples from an engine's own model, with continuous batching. It holds no memory between calls."""

    name = "narrowcast"

    def __init__(self, engine: Any) -> None:
        if not isinstance(getattr(engine, "generator", None), Generator):
            raise TypeError(
                f"Rollout needs the engine of a model that generates, and with a narrowcast block in its "
                f"config, not a {type(engine).__name__}; call narrowcast.initialize"
            )
        self.engine = engine
        self.logprobs = torch.empty(0, 0)  # of the last call's responses, and 0 after each one's end

    def generate(self, request: RolloutRequest, sampling: SamplingConfig) -> RolloutBatch:
        """A temperature of 0 is greedy. The samples of a prompt are neighbours in the result."""
        ids, mask, samples = request.prompt_ids, request.prompt_attention_mask, sampling.n_samples_per_prompt
        if samples < 1 or sampling.temperature < 0:
            raise ValueError("n_samples_per_prompt must be at least 1, and temperature at least 0")
        ids, mask = (tensor.repeat_interleave(samples, 0) for tensor in (ids, mask))
        defaults = self.engine.module.generation_config
        # The model's own settings, such as a repetition penalty, would sample from another policy.
        options = hf.neutral_options(defaults)
        if sampling.temperature:
            options.update(
                do_sample=True,
                temperature=float(sampling.temperature),
                top_p=sampling.top_p,
                top_k=max(sampling.top_k, 0),
            )
        try:
            outputs = self.engine.generate_batch(
                [row[kept] for row, kept in zip(ids.cpu(), mask.cpu().bool(), strict=True)],
                max_new_tokens=sampling.max_new_tokens,
                max_batch_size=sampling.continuous_batch_size or MAX_BATCH_SIZE,
                **options,
            ).values()
        finally:
            self.engine.generator.free_memory()
        pad = next(
            (token for token in (defaults.pad_token_id, *hf.eos_tokens(defaults)) if token is not None), 0
        )
        responses = [output.generated_tokens for output in outputs]
        self.logprobs = _padded([output.logprobs for output in outputs], 0.0, ids.device)
        return RolloutBatch(
            input_ids=torch.cat([ids, _padded(responses, pad, ids.device)], 1),
            attention_mask=torch.cat(
                [mask, _padded([[1] * len(r) for r in responses], 0, ids.device).to(mask.dtype)], 1
            ),
            response_start_idx=torch.full((len(ids),), ids.shape[1], device=ids.device),
        )

    def sync_weights(self, step: int) -> None:
        """There is nothing to copy."""


def _padded(rows: list[list[Any]], value: float, device: torch.device) -> torch.Tensor:
    width, like = max(map(len, rows), default=0), torch.tensor(value, device=device)
    return like.new_tensor([row + [value] * (width - len(row)) for row in rows]).view(len(rows), width)
