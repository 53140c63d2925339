"""Greedy decoding and sampling of a padded batch, with the host a step ahead of the GPU."""

import sys
from typing import Any

import torch
from transformers.generation.utils import GenerateDecoderOnlyOutput

from ..integrations.transformers.generation import LoopCall, pad_token
from ..integrations.transformers.processors import split_criteria, split_processors
from .paged import Lockstep, to_device


class Text:
    """The sequences so far. New tokens are joined to them only when someone reads them."""

    def __init__(self, prompts: torch.Tensor) -> None:
        self._joined, self.length = prompts, prompts.shape[1]
        self._new: list[list[int]] = []

    def append(self, tokens: list[int]) -> None:
        self._new.append(tokens)
        self.length += 1

    def sequences(self) -> torch.Tensor:
        if self._new:
            new = to_device(self._new, self._joined.device)
            self._joined, self._new = torch.cat([self._joined, new.T], 1), []
        return self._joined


def decode(model: Any, step: Lockstep, logits: torch.Tensor | None, call: LoopCall) -> Any:
    """Generates the new tokens, starting from the prompt's last `logits`.

    The next step is queued before the host learns whether it is needed. It chooses its own token, unless
    there are processors or criteria that the sampler does not replace. Those are called as in stock, and so
    only once the step is known to be needed.
    """
    prompts, processors, criteria, config, streamer, _ = call
    all_scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    eos, knows_criteria = split_criteria(criteria)
    # Scores that are returned must be the processors' own.
    first, warpers, min_length = split_processors(
        processors if all_scores is None else (), config.do_sample, eos
    )
    first = first if all_scores is None else processors
    reads_logits = bool(first) or all_scores is not None or all_logits is not None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    pad, limit, text = int(pad_token(config)) if pads else None, call.max_length, Text(prompts)
    step.set_sampling(warpers, eos, pad, min_length - text.length, prompts.device)
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize

    def asks_criteria(length: int) -> bool:
        return not knows_criteria or length > positions  # where one of them warns

    def stops(tokens: torch.Tensor) -> Any:
        return criteria(torch.column_stack([text.sequences(), tokens.to(prompts.device)]), all_scores)

    while True:
        length = text.length + 1  # with the token that is chosen now
        if logits is not None:
            scores = logits
            if reads_logits:
                logits = logits.to(prompts.device, torch.float32, copy=True)
                scores = first(text.sequences(), logits)
                all_scores = None if all_scores is None else (*all_scores, scores.float())
                all_logits = None if all_logits is None else (*all_logits, logits)
            step.choose(scores, stops if asks_criteria(length) else None)

        may_choose = not reads_logits and not asks_criteria(length + 1)
        # Past the model's `positions`, a step that was not needed could fail.
        ahead = step.runs_ahead and length < limit and length <= positions
        if ahead:
            logits = step(may_choose)
        chosen = step.wait()
        text.append(chosen.tokens)
        if config.do_sample:  # greedy decoding takes any scores, as in stock
            chosen.check()
        if streamer is not None:
            streamer.put(torch.tensor(chosen.tokens, device="cpu"))
        if all(chosen.is_finished) or length >= limit:
            break
        if pads and not config.return_dict_in_generate:
            step.finish(chosen.is_finished)
        if not ahead:
            logits = step(may_choose)
    if streamer is not None:
        streamer.end()
    output: Any = GenerateDecoderOnlyOutput
    return output(sequences=text.sequences(), scores=all_scores, logits=all_logits)
