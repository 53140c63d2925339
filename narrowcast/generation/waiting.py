"""Finishes a batch of `generate` that has outgrown the pool in two halves, of which the second waits.

Each half starts again from its text so far. That is right only if nothing watches the whole batch.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import transformers

from ..integrations.transformers.generation import LoopCall, pad_token

# These treat every row alike, and remember nothing of the steps that they have seen.
STATELESS = {
    *(transformers.MaxLengthCriteria, transformers.EosTokenCriteria, transformers.LogitNormalization),
    *(
        getattr(transformers, f"{name}LogitsWarper")
        for name in ("Temperature", "TopK", "TopP", "TopH", "MinP", "Typical", "Epsilon", "Eta")
    ),
    *(
        getattr(transformers, f"{name}LogitsProcessor")
        for name in (
            *("MinLength", "MinNewTokensLength", "RepetitionPenalty", "NoRepeatNGram", "NoBadWords"),
            *("SequenceBias", "SuppressTokens", "SuppressTokensAtBegin", "ForcedEOSToken", "InfNanRemove"),
        )
    ),
}


class PoolFullError(torch.OutOfMemoryError):
    """The rows of a batch cannot all go on."""

    def __init__(self, message: str, new_tokens: list[list[int]], is_finished: list[bool]) -> None:
        super().__init__(message)
        self.new_tokens = new_tokens  # of each step so far
        self.is_finished = is_finished  # before the last of them


def why_no_row_waits(call: LoopCall) -> str | None:
    if call.streamer is not None:
        return "a streamer takes all rows at once"
    if call.config.return_dict_in_generate:
        return "return_dict_in_generate returns the whole cache"
    kinds = [type(step) for step in (*call.processors, *call.criteria)]
    # Without a pad token, a row that has met a stop string goes on until all have.
    allowed = STATELESS | (
        {transformers.StopStringCriteria} if transformers.EosTokenCriteria in kinds else set()
    )
    return next((f"{kind.__name__} may need all rows" for kind in kinds if kind not in allowed), None)


def finish_in_halves(run: Callable[..., torch.Tensor], full: PoolFullError, call: LoopCall) -> torch.Tensor:
    """`run` continues the texts that it is given, with their mask and positions."""
    prompts, mask, pad = call.input_ids, call.inputs["attention_mask"], pad_token(call.config)
    sequences = torch.cat([prompts, prompts.new_tensor(full.new_tokens).view(-1, len(prompts)).T], 1)
    mask = F.pad(torch.ones_like(prompts) if mask is None else mask, (0, len(full.new_tokens)), value=1)
    is_finished = torch.tensor(full.is_finished, device=sequences.device)
    if full.new_tokens:
        is_finished |= call.criteria(sequences, None).bool()
    texts = list(sequences)
    for rows in (~is_finished).nonzero()[:, 0].tensor_split(2):
        if len(rows):
            positions = (mask[rows].long().cumsum(1) - 1).clamp(min=0)
            results = run(sequences[rows], attention_mask=mask[rows], position_ids=positions)
            for row, text in zip(rows.tolist(), results, strict=True):
                texts[row] = text
    pad = 0 if pad is None else int(pad)  # without one, all are equally long
    return torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=pad)
