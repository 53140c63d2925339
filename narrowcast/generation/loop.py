"""Greedy decoding and sampling of a padded batch, with the host a step ahead of the GPU."""

import sys
from typing import Any

import torch
from transformers.generation.utils import GenerateDecoderOnlyOutput

from ..integrations.transformers.generation import LoopCall, pad_token
from ..integrations.transformers.processors import eos_mask, split_criteria, split_processors
from ..module_inject.parallel import tensor_parallel_group
from ..ops.runtime import FLOAT_DTYPES, capture_lock
from ..ops.sampling import Download, SamplingState, sample
from .paged import Lockstep


class Text:
    """The sequences so far. New tokens are joined to them only when someone reads them."""

    def __init__(self, prompts: torch.Tensor) -> None:
        self._joined, self.length = prompts, prompts.shape[1]
        self._new: list[torch.Tensor] = []

    def append(self, tokens: torch.Tensor) -> None:
        self._new.append(tokens)
        self.length += 1

    def sequences(self) -> torch.Tensor:
        if self._new:
            self._joined, self._new = torch.column_stack([self._joined, *self._new]), []
        return self._joined


def decode(model: Any, step: Lockstep, logits: torch.Tensor, call: LoopCall) -> Any:
    """Generates the new tokens, starting from the prompt's last `logits`.

    The next forward pass is queued before the host learns whether it is needed, but no token is chosen from
    it until then. So the processors and criteria that `sample` does not replace are called as in stock.
    """
    sequences, processors, criteria, config, streamer, _ = call
    all_scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    eos, knows_criteria = split_criteria(criteria)
    # Scores that are returned must be the processors' own.
    first, warpers, min_length = split_processors(
        processors if all_scores is None else (), config.do_sample, eos
    )
    first = first if all_scores is None else processors
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    pad, limit, text = int(pad_token(config)) if pads else None, call.max_length, Text(sequences)
    state = SamplingState.start(_seeds(sequences, config.do_sample))
    state.min_counts.fill_(min_length - text.length)
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    is_eos, group = None, tensor_parallel_group(model)
    while True:
        scores = logits.to(sequences.device)
        if first or all_scores is not None or all_logits is not None or scores.dtype not in FLOAT_DTYPES:
            logits = scores.to(torch.float32, copy=True)
            scores = first(text.sequences(), logits).float()
            if all_scores is not None:
                all_scores += (scores,)
            if all_logits is not None:
                all_logits += (logits,)
        if eos and is_eos is None:
            is_eos = eos_mask(eos, scores)
        tokens = sample(scores, state, warpers, is_eos, pad)
        if group:  # each rank has compiled its own code, so their logits may differ in the last bit
            group.broadcast(state.table)
            tokens.copy_(state.tokens)
        text.append(tokens)
        if not knows_criteria or text.length > positions:  # where one of them warns
            state.is_finished |= criteria(text.sequences(), all_scores).bool()
        download = Download(state)

        # Past the model's `positions`, a step that was not needed could fail.
        ahead = step.runs_ahead and text.length < limit and text.length <= positions
        if ahead:
            logits = step(tokens)
        chosen = download.wait()
        if config.do_sample:  # greedy decoding takes any scores, as in stock
            chosen.check()
        if streamer is not None:
            streamer.put(torch.tensor(chosen.tokens, device="cpu"))
        if all(chosen.is_finished) or text.length >= limit:
            break
        if pads and not config.return_dict_in_generate:
            step.finish(chosen.is_finished)
        if not ahead:
            logits = step(tokens)
    if streamer is not None:
        streamer.end()
    output: Any = GenerateDecoderOnlyOutput
    return output(sequences=text.sequences(), scores=all_scores, logits=all_logits)


def _seeds(sequences: torch.Tensor, do_sample: bool) -> torch.Tensor:
    """One for each row, from the generator that transformers would draw from."""
    if not do_sample:
        return torch.zeros(len(sequences), dtype=torch.int64, device=sequences.device)
    with capture_lock:
        return torch.randint(2**62, (len(sequences),), device=sequences.device)
