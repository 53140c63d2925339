"""Chooses each row's next token. The kernels wait for nothing on the host, so a graph can capture them."""

import torch

from ...op_builder.all_ops import SamplingBuilder
from ..quant import ceil_div
from ..runtime import FLOAT_DTYPES, address, check_tensor, launch, typed
from . import reference
from .state import Mailbox, SamplingParams, SamplingState

CHUNK_TOKENS, MAX_CHUNKS = 512, 1024  # as in csrc/sampling/sampling.h


def has_kernel(vocabulary: int) -> bool:
    """If not, `sample` runs its reference, which waits for the host."""
    return vocabulary <= CHUNK_TOKENS * MAX_CHUNKS


def sample(
    logits: torch.Tensor,
    state: SamplingState,
    params: SamplingParams,
    out: torch.Tensor | None = None,
    mailbox: Mailbox | None = None,
) -> torch.Tensor:
    """Chooses a token from each row of `logits`, and updates `state`.

    A row whose maximum is not finite gets the token of `torch.argmax`, and a NaN log-probability.
    """
    check_tensor("logits", logits, FLOAT_DTYPES)
    if logits.ndim != 2 or not 0 < logits.shape[1] <= len(params.is_eos):
        raise ValueError(f"logits are {list(logits.shape)}, but must be [rows, 1 to {len(params.is_eos)}]")
    (rows, vocabulary), device = logits.shape, logits.device
    out = torch.empty(rows, dtype=torch.int64, device=device) if out is None else out
    _check("the state", state.table, torch.int64, (rows, state.FIELDS), device)
    _check("params", params.packed, torch.uint8, (params.LAYOUT.size,), device)
    _check("out", out, torch.int64, (rows,), device)
    slots, turn = mailbox or (None, None)
    capacity = 0 if slots is None else max(slots.shape[1], rows)
    if mailbox:
        _check("the mailbox", mailbox.slots, torch.int64, (2, capacity, state.FIELDS), torch.device("cpu"))
        _check("its turn", mailbox.turn, torch.int64, (), device)
    if not logits.is_cuda or not rows or not has_kernel(vocabulary):
        return out.copy_(reference.sample(logits.detach(), state, params, mailbox))
    if mailbox and not mailbox.slots.is_pinned():
        raise ValueError("the mailbox must be in pinned memory, or the GPU cannot write to it")

    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    summaries = torch.empty(rows, ceil_div(vocabulary, CHUNK_TOKENS), 2, dtype=torch.float32, device=device)
    launch(
        SamplingBuilder,
        "sample",
        device,
        *(*typed(logits), logits.stride(0), rows, vocabulary),
        *map(address, (params.packed, params.is_eos, state.table, summaries, out)),
        *(address(slots), capacity, address(turn)),
    )
    return out


def _check(
    name: str, given: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...], on: torch.device
) -> None:
    if (given.dtype, given.shape, given.device) != (dtype, shape, on) or not given.is_contiguous():
        raise ValueError(
            f"{name} is {given.dtype} {list(given.shape)} on {given.device}, "
            f"but the logits need contiguous {dtype} {list(shape)} on {on}"
        )
