"""Chooses each row's next token. The kernels wait for nothing on the host, so a graph can capture them."""

import math

import torch

from ...op_builder.all_ops import SamplingBuilder
from ..quant import ceil_div
from ..runtime import FLOAT_DTYPES, address, aligned, check_tensor, launch, typed
from . import reference
from .state import SamplingState, Warpers

CHUNK_TOKENS, MAX_CHUNKS = 512, 1024  # as in csrc/sampling/sampling.h
NO_WARPERS = Warpers()


def sample(
    logits: torch.Tensor,
    state: SamplingState,
    warpers: Warpers | None,
    is_eos: torch.Tensor | None = None,
    pad_token: int | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Draws a token from each row of `logits`, or without `warpers` takes the likeliest, and updates `state`.

    `is_eos`, [vocabulary], marks the tokens that finish a row, which from then on gets any `pad_token`.
    A row whose maximum is not finite gets the token of `torch.argmax`, and a NaN log-probability.
    """
    check_tensor("logits", logits, FLOAT_DTYPES)
    if logits.ndim != 2 or not logits.shape[1]:
        raise ValueError(f"logits are {list(logits.shape)}, but must be [rows, vocabulary]")
    (rows, vocabulary), device = logits.shape, logits.device
    out = torch.empty(rows, dtype=torch.int64, device=device) if out is None else out
    _check_vector("the state", state.seeds, torch.int64, rows, device)
    _check_vector("out", out, torch.int64, rows, device)
    if is_eos is not None:
        _check_vector("is_eos", is_eos, torch.bool, vocabulary, device)
        is_eos = aligned(is_eos)
    chunks = ceil_div(vocabulary, CHUNK_TOKENS)
    if not logits.is_cuda or not rows or chunks > MAX_CHUNKS:
        return out.copy_(reference.sample(logits.detach(), state, warpers, is_eos, pad_token))

    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    summaries = torch.empty(rows, chunks, 2, dtype=torch.float32, device=device)
    given = warpers or NO_WARPERS
    scale = min(max(math.log2(math.e) / given.temperature, 1e-30), 1e30)  # or 0 x inf would give NaN
    top_k = given.top_k if given.top_k < vocabulary else 0
    launch(
        SamplingBuilder,
        "sample",
        device,
        *(*typed(logits), logits.stride(0), rows, vocabulary),
        *(warpers is None, scale, top_k, given.top_p, given.min_p),
        *(address(state.table), address(is_eos), pad_token is not None, pad_token or 0),
        *(address(summaries), address(out)),
    )
    return out


def _check_vector(name: str, given: torch.Tensor, dtype: torch.dtype, size: int, on: torch.device) -> None:
    if (given.dtype, given.shape, given.device) != (dtype, (size,), on) or not given.is_contiguous():
        raise ValueError(
            f"{name} is {given.dtype} {list(given.shape)} on {given.device}, "
            f"but the logits need contiguous {dtype} [{size}] on {on}"
        )
