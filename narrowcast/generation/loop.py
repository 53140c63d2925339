"""Greedy decoding and sampling, token for token as in transformers, with the host a step ahead of the GPU."""

from typing import Any, Protocol

import torch
from transformers.generation.utils import GenerateDecoderOnlyOutput

from ..integrations.transformers.generation import pad_token
from ..module_inject.parallel import Group
from ..ops.runtime import capture_lock


class Step(Protocol):
    runs_ahead: bool  # whether a step that was not needed does no harm

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        """Queues a forward pass, and returns its logits."""

    def finish(self, is_finished: list[bool]) -> None:
        """Tells it the rows whose logits no one will read."""


def decode(
    step: Step,
    logits: torch.Tensor,
    sequences: torch.Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    positions: int,
    group: Group | None = None,
) -> Any:
    """Generates the new tokens, starting from the prompt's last `logits`.

    The next forward pass is queued before the host learns whether it is needed, but no token is chosen from
    it until then. So processors, criteria and the random generator are used exactly as often as in stock.
    """
    all_scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    finished = sequences.new_zeros(len(sequences), dtype=torch.bool)
    while True:
        logits = logits.to(sequences.device, torch.float32, copy=True)
        scores = processors(sequences, logits)
        if all_scores is not None:
            all_scores += (scores,)
        if all_logits is not None:
            all_logits += (logits,)
        if config.do_sample:
            with capture_lock:
                tokens = scores.softmax(-1).multinomial(1)[:, 0]
        else:
            tokens = scores.argmax(-1)
        if group:  # each rank has compiled its own code, so their logits may differ in the last bit
            tokens = group.broadcast(tokens.contiguous())
        if pads:
            tokens = torch.where(finished, pad_token(config), tokens)
        sequences = torch.cat([sequences, tokens[:, None]], dim=-1)
        finished = finished | criteria(sequences, all_scores).bool()
        # The host will wait for these copies alone, and not for the step that is queued after them.
        chosen, is_finished = (t.to("cpu", non_blocking=t.is_cuda) for t in (tokens, finished))
        arrived = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

        at_the_limit = sequences.shape[1] >= length_limit(criteria)
        # Past the model's `positions`, a step that was not needed could fail.
        ahead = step.runs_ahead and not at_the_limit and sequences.shape[1] <= positions
        if ahead:
            logits = step(tokens)
        if arrived is not None:
            arrived.synchronize()
        if streamer is not None:
            streamer.put(chosen.clone())  # which the streamer may keep, so not pinned
        if is_finished.all() or at_the_limit:
            break
        if pads and not config.return_dict_in_generate:
            step.finish(is_finished.tolist())
        if not ahead:
            logits = step(tokens)
    if streamer is not None:
        streamer.end()
    output: Any = GenerateDecoderOnlyOutput
    return output(sequences=sequences, scores=all_scores, logits=all_logits)


def length_limit(criteria: Any) -> int:
    return int(criteria.max_length or torch.iinfo(torch.int64).max)
