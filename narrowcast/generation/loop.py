"""Greedy decoding and sampling, token for token as in transformers, with the host a step ahead of the GPU."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.generation.utils import GenerateDecoderOnlyOutput

from ..ops.runtime import capture_lock


def decode(
    step: Callable[[torch.Tensor], torch.Tensor],
    logits: torch.Tensor,
    sequences: torch.Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    positions: int,
) -> Any:
    """Starts from the prompt's last `logits`.

    The next forward pass is queued before the host learns whether it is needed, but no token is chosen from
    it until then. So processors, criteria and the random generator are used exactly as often as in stock.
    """
    all_scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    finished = sequences.new_zeros(len(sequences), dtype=torch.bool)
    news = _Mailbox(len(sequences), sequences.device)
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
        if pads:
            tokens = torch.where(finished, config._pad_token_tensor, tokens)
        sequences = torch.cat([sequences, tokens[:, None]], dim=-1)
        finished = finished | criteria(sequences, all_scores).bool()
        news.post(tokens, finished)

        at_the_limit = sequences.shape[1] >= length_limit(criteria)
        # Past the model's `positions`, a step that was not needed could fail.
        ahead = not at_the_limit and sequences.shape[1] <= positions
        if ahead:
            logits = step(tokens)
        chosen, all_finished = news.read()
        if streamer is not None:
            streamer.put(chosen)
        if all_finished or at_the_limit:
            break
        if not ahead:
            logits = step(tokens)
    if streamer is not None:
        streamer.end()
    output: Any = GenerateDecoderOnlyOutput
    return output(sequences=sequences, scores=all_scores, logits=all_logits)


def length_limit(criteria: Any) -> int:
    return int(criteria.max_length or torch.iinfo(torch.int64).max)


class _Mailbox:
    """Brings a step's tokens to the host without waiting for what was queued after them."""

    def __init__(self, batch: int, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self._tokens = torch.empty(batch, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
        self._finished = torch.empty(batch, dtype=torch.bool, device="cpu", pin_memory=on_gpu)
        self._arrived = torch.cuda.Event() if on_gpu else None

    def post(self, tokens: torch.Tensor, finished: torch.Tensor) -> None:
        self._tokens.copy_(tokens, non_blocking=self._arrived is not None)
        self._finished.copy_(finished, non_blocking=self._arrived is not None)
        if self._arrived is not None:
            self._arrived.record(torch.cuda.current_stream(tokens.device))

    def read(self) -> tuple[torch.Tensor, bool]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._tokens.clone(), bool(self._finished.all())
