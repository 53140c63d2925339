"""A call of `generate_batch`: its arguments, checked, and its results in transformers' form."""

import operator
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ..integrations.transformers import generation as hf
from ..module_inject.parallel import parallel_group, tensor_parallel_group
from ..module_inject.progress import with_progress
from ..ops.attention import PAGE_TOKENS
from . import support
from .kv_plan import KVPlan
from .paged import PagedEngine, Processors, Request, run_requests

MAX_BATCH_SIZE = 256
DEFAULT_NEW_TOKENS = 20  # as in transformers
# Settings that need the whole batch in step, a tokenizer, or more outputs than tokens.
REFUSED = (
    *("guidance_scale", "stop_strings", "max_time", "token_healing", "cache_implementation"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
)


class BatchJob:
    def __init__(
        self, model: Any, prompts: Sequence[Any], config: Any, new_tokens: Any, options: dict[str, Any]
    ) -> None:
        self._model, self.config = model, _checked_config(model, config, options)
        vocabulary = model.config.get_text_config().vocab_size
        vocabulary = max(vocabulary, getattr(model.get_input_embeddings(), "num_embeddings", 0))
        prompts = [_checked_prompt(index, prompt, vocabulary) for index, prompt in enumerate(prompts)]
        has_limit = (config is not None and config.max_length) or model.generation_config.max_length
        if (
            new_tokens is None
            and self.config.max_new_tokens is None
            and (has_limit or "max_length" in options)
        ):
            new_tokens = [self.config.max_length - len(prompt) for prompt in prompts]
        elif new_tokens is None:
            new_tokens = self.config.max_new_tokens or DEFAULT_NEW_TOKENS
        counts = _checked_counts(new_tokens, len(prompts))
        names = ["", *(f"__child#{n}" for n in range(self.config.num_return_sequences - 1))]  # transformers'
        self.requests = {
            f"req_{index}{name}": Request(prompt, len(prompt) + count)
            for index, (prompt, count) in enumerate(zip(prompts, counts, strict=True))
            for name in names
        }

    def check(self, max_batch_size: int, max_cache_tokens: int | None) -> None:
        limits = {"max_batch_size": max_batch_size, "max_cache_tokens": max_cache_tokens}
        limits |= {key: getattr(self.config, key) for key in ("num_return_sequences", "prefill_chunk_size")}
        for name, value in limits.items():
            if value is not None and operator.index(value) < 1:
                raise ValueError(f"{name} is {value}, but must be at least 1")
        if limit := support.max_positions(self._model):
            self._refuse_longer(limit, "the model has positions for")

    def check_same_on_all_ranks(self, *limits: int | None) -> None:
        if (group := tensor_parallel_group(self._model)) is None:
            return
        digest = zlib.crc32(repr((limits, self.config)).encode())
        for request in self.requests.values():
            digest = zlib.crc32(request.tokens.tobytes() + b"%d" % request.max_length, digest)
        if (group.all_gather(torch.tensor(digest, device=self._model.device)) != digest).any():
            raise ValueError("under tensor_parallel, give generate_batch the same arguments on every rank")

    def _refuse_longer(self, limit: int, source: str) -> None:
        for name, request in self.requests.items():
            if request.max_length - 1 > limit:
                raise ValueError(
                    f"{name} has {request.prompt_length} tokens and asks for "
                    f"{request.max_length - request.prompt_length} more, but {source} {limit}; "
                    "shorten it, or lower its max_new_tokens"
                )

    def run(self, engine: PagedEngine, max_batch_size: int, max_cache_tokens: int | None) -> None:
        requests = list(self.requests.values())
        lengths = [request.max_length for request in requests] or [2]  # other ranks may need this one
        with refusing_together(self._model):
            capacity = engine.plan(lengths, range(1, max_batch_size + 1), max_cache_tokens)
            self._refuse_longer(capacity.pages * PAGE_TOKENS, "the whole KV cache holds only")
            processors = Processors(self._model, self.config, requests)
        compiles, may_spare = not self.config.disable_compile, max_cache_tokens is None
        with engine.runner(capacity, compiles, needs_graphs=False, may_spare=may_spare) as runner:
            scheduler = runner.start(capacity, self.config.prefill_chunk_size)
            scheduler.waiting.extend(_equal_prompts_together(requests))
            finished = run_requests(runner, scheduler, processors)
            for _ in with_progress(finished, "generating", len(requests)):
                pass

    def run_one_by_one(self, model: Any, plan: KVPlan | None) -> None:
        """In transformers' loop, without padding, so that no request depends on another."""
        if reason := next(support.needs_all_ranks(model), None):
            raise ValueError(f"generate_batch cannot run, because {reason}; call generate on every rank")
        config = hf.copy_config(
            self.config, num_return_sequences=1, return_dict_in_generate=True, output_scores=True
        )
        for request in with_progress(self.requests.values(), "generating"):
            config.max_length, config.max_new_tokens = None, request.max_length - request.prompt_length
            prompt = torch.tensor([request.tokens.tolist()], device=model.device)
            inputs: dict[str, Any] = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
            inputs |= {hf.CACHE_KEY: plan.new_cache()} if plan else {}
            output = model.generate(**inputs, generation_config=config, synced_gpus=False)
            tokens = output.sequences[0, -len(output.scores) :]
            request.tokens.extend(tokens.tolist())
            request.logprobs = (
                torch.cat(output.scores).log_softmax(-1).gather(1, tokens[:, None])[:, 0].tolist()
            )

    def outputs(self) -> dict[str, Any]:
        return {
            name: hf.finished_request(name, request.tokens.tolist(), request.logprobs)
            for name, request in self.requests.items()
        }


@contextmanager
def refusing_together(model: Any) -> Iterator[None]:
    """An error on one rank of a split model is raised on all, or the others would wait for it for ever."""
    if (group := parallel_group(model)) is None:
        yield
        return
    try:
        yield
    except Exception as error:
        group.all_gather_object((str(error), isinstance(error, support.UnsupportedError)))
        raise
    for rank, refusal in enumerate(group.all_gather_object(None)):
        if refusal and refusal[1]:
            raise support.UnsupportedError(refusal[0])
        if refusal:
            raise ValueError(
                f"rank {rank} of the split model refused its call of generate_batch: {refusal[0]}"
            )


def _equal_prompts_together(requests: list[Request]) -> list[Request]:
    """So that they share their pages. Otherwise the order stays."""
    order: dict[bytes, int] = {}
    return sorted(requests, key=lambda request: order.setdefault(request.tokens.tobytes(), len(order)))


def _checked_config(model: Any, given: Any, options: dict[str, Any]) -> Any:
    config, unknown = hf.split_arguments(model, {"generation_config": given} | options)
    refused = [name for name in REFUSED if getattr(config, name, None)]
    if (mode := config.get_generation_mode().value) not in support.GRAPH_MODES:
        refused.append(mode.replace("_", " "))
    if refused:
        raise ValueError(f"generate_batch does not take {refused[0]}; use generate")
    if unknown:
        raise TypeError(f"generate_batch has no argument {next(iter(unknown))!r}")
    return config


def _checked_prompt(index: int, prompt: Any, vocabulary: int) -> list[int]:
    try:
        tokens = list(map(operator.index, prompt.tolist() if hasattr(prompt, "tolist") else prompt))
    except TypeError:
        raise TypeError(
            f"prompt {index} is no list of token ids; give generate_batch tokenizer(texts).input_ids"
        ) from None
    if not tokens:
        raise ValueError(f"prompt {index} is empty; give it at least the token that begins a text")
    if not 0 <= min(tokens) <= max(tokens) < vocabulary:
        raise ValueError(
            f"prompt {index} has a token outside 0 to {vocabulary - 1}; use the model's own tokenizer"
        )
    return tokens


def _checked_counts(given: Any, prompts: int) -> list[int]:
    given = given.tolist() if hasattr(given, "tolist") else given
    counts = list(map(operator.index, given if isinstance(given, Sequence) else [given] * prompts))
    if len(counts) != prompts:
        raise ValueError(f"max_new_tokens has {len(counts)} numbers, but there are {prompts} prompts")
    if counts and min(counts) < 1:
        raise ValueError(
            f"prompt {counts.index(min(counts))} may get {min(counts)} new tokens; raise max_new_tokens"
        )
    return counts
