"""Recognises the logits processors and stopping criteria whose work `ops.sampling` can do.

Only transformers' own classes count, since a subclass may do anything.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import transformers

from ...ops.sampling import Warpers

# The field of Warpers, and of the class, for each; in the order in which they apply.
WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}
HOLD_BACK_EOS = (transformers.MinLengthLogitsProcessor, transformers.MinNewTokensLengthLogitsProcessor)


class SplitProcessors(NamedTuple):
    ahead: Any  # the processors that must run before the op
    warpers: Warpers | None  # None for greedy decoding
    min_length: int  # before which a sequence gets no eos token


def split_processors(processors: Sequence[Any], do_sample: bool, eos: Sequence[int]) -> SplitProcessors:
    """The op comes last, so it takes over from the end of the list, up to one that it does not know."""
    ahead, settings, min_length = list(processors), {}, 0
    if ahead and type(ahead[-1]) is transformers.LogitNormalization:  # which changes no probability
        ahead.pop()
    for name, kind in reversed(WARPERS.items()):
        if do_sample and ahead and type(ahead[-1]) is kind and _only_masks(ahead[-1]):
            settings[name] = getattr(ahead.pop(), name)
    while ahead and type(ahead[-1]) in HOLD_BACK_EOS and set(_eos_of(ahead[-1])) == set(eos):
        min_length = max(min_length, _min_length(ahead.pop()))
    warpers = Warpers(**settings) if do_sample else None
    return SplitProcessors(transformers.LogitsProcessorList(ahead), warpers, min_length)


def split_criteria(criteria: Any) -> tuple[list[int], bool]:
    """The tokens that end a sequence, and whether only they and `criteria.max_length` do."""
    ends = [criterion for criterion in criteria if type(criterion) is transformers.EosTokenCriteria]
    has_limit = any(type(criterion) is transformers.MaxLengthCriteria for criterion in criteria)
    is_all = type(criteria) is transformers.StoppingCriteriaList and len(ends) + has_limit == len(criteria)
    return [token for criterion in ends for token in _eos_of(criterion)], is_all


def _only_masks(warper: Any) -> bool:
    fills = getattr(warper, "filter_value", -math.inf)
    return bool(fills == -math.inf and getattr(warper, "min_tokens_to_keep", 1) == 1)


def _eos_of(given: Any) -> list[int]:
    return given.eos_token_id.flatten().tolist()  # type: ignore[no-any-return]


def _min_length(processor: Any) -> int:
    if type(processor) is transformers.MinLengthLogitsProcessor:
        return processor.min_length
    return int(processor.prompt_length_to_skip + processor.min_new_tokens)
