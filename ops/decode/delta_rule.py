"""A Gated DeltaNet layer. Both ops update their state in place, which has a row for each sequence.

In a decode step, token i belongs to row i. A kernel then reads its state early, so the kernels just before it
must not be this package's, updating that state.

A prefill gives `chunks`, int32 [chunks, 4]: each one's first token and end among the packed ones, its row,
and the position of its first token. At position 0 the state starts as zeros. The table is trusted, and may
have empty chunks. Tokens in none of them only pad the pass.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ...op_builder.all_ops import DecodeBuilder
from ..runtime import DTYPE_CODES, launch, rows_aligned
from .norm import Norm, has_kernel, norm_fields

MAX_CONV_WIDTH, MAX_HEAD_SIZE = 4, 128


class DeltaGates(NamedTuple):
    z: torch.Tensor  # [tokens, value heads x value size]: its SiLU multiplies the output
    b: torch.Tensor  # [tokens, value heads]: its sigmoid is how much of the token the state takes
    a: torch.Tensor  # the same shape: the state decays by exp(-exp(log_decay) x softplus(a + dt_bias))
    log_decay: torch.Tensor
    dt_bias: torch.Tensor


def conv_update(
    x: torch.Tensor, state: torch.Tensor, weight: torch.Tensor, chunks: torch.Tensor | None = None
) -> torch.Tensor:
    """Shifts `x` into `state` [rows, channels, width], and gives the SiLU of its product with `weight`."""
    if state.shape[1:] != weight.shape or weight.shape[1] > MAX_CONV_WIDTH:
        raise NotImplementedError(f"the convolution's kernel takes a window of up to {MAX_CONV_WIDTH} tokens")
    if x.shape[1] % 4:
        raise NotImplementedError("the convolution's kernel takes channels in fours")
    out = x.new_empty(x.shape)
    if not has_kernel(x):
        return _in_turn(lambda tokens, own: _conv_reference(x[tokens], own, weight), state, chunks, out)
    x = x if chunks is None else rows_aligned(x)
    tensors = x.data_ptr(), x.stride(0), weight.data_ptr(), state.data_ptr(), out.data_ptr()
    fields = *tensors, DTYPE_CODES[x.dtype], len(x), *weight.shape
    if chunks is None:
        launch(DecodeBuilder, "conv_update", x.device, fields)
    else:
        launch(DecodeBuilder, "conv_prefill", x.device, (fields, (chunks.data_ptr(), len(chunks))))
    return out


def delta_rule(
    qkv: torch.Tensor, state: torch.Tensor, gates: DeltaGates, norm: Norm, chunks: torch.Tensor | None = None
) -> torch.Tensor:
    """The normed and gated output. `state` is fp32 [rows, value heads, key size, value size]."""
    tokens, (heads, key_size, value_size) = len(qkv), state.shape[1:]
    if max(key_size, value_size) > MAX_HEAD_SIZE or key_size % 4 or value_size % 4:
        raise NotImplementedError(f"the delta rule's kernel takes heads of up to {MAX_HEAD_SIZE}, in fours")
    key_heads = (qkv.shape[1] - heads * value_size) // (2 * key_size)
    out, constants = qkv.new_empty(tokens, heads * value_size), (gates.log_decay, gates.dt_bias)
    if not has_kernel(qkv):

        def step(at: slice, own: torch.Tensor) -> torch.Tensor:
            own_gates = DeltaGates(gates.z[at], gates.b[at], gates.a[at], *constants)
            return _reference(qkv[at].float(), own, own_gates, norm, key_heads)

        return _in_turn(step, state, chunks, out)
    z, b, a = (x if x.stride(1) == 1 else x.contiguous() for x in gates[:3])
    z = z.contiguous() if z.stride(0) % 4 else z  # which is read in fours
    fields = (
        qkv.data_ptr(),
        *((x.data_ptr(), x.stride(0)) for x in (z, b, a)),
        *(x.data_ptr() for x in constants),
        *(DTYPE_CODES[x.dtype] for x in constants),
        *(norm_fields(norm), state.data_ptr(), out.data_ptr(), DTYPE_CODES[out.dtype]),
        *(tokens, key_heads, heads, key_size, value_size),
    )
    if chunks is None:
        launch(DecodeBuilder, "delta_rule", qkv.device, fields)
    else:
        unnormed = torch.zeros_like(out, dtype=torch.float32)  # so that padding stays finite
        table = chunks.data_ptr(), len(chunks)
        launch(DecodeBuilder, "delta_rule_prefill", qkv.device, (fields, table, unnormed.data_ptr()))
    return out


def _in_turn(
    step: Callable[[slice, torch.Tensor], torch.Tensor],  # of some tokens, and a row of the state for each
    state: torch.Tensor,
    chunks: torch.Tensor | None,
    out: torch.Tensor,
) -> torch.Tensor:
    if chunks is None:
        return out.copy_(step(slice(None), state))
    out.zero_()
    for first, end, row, position in chunks.tolist():
        if first < end and not position:
            state[row] = 0
        for token in range(first, end):
            out[token] = step(slice(token, token + 1), state[row : row + 1])[0]
    return out


def _conv_reference(x: torch.Tensor, state: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    state.copy_(torch.cat([state[..., 1:], x[..., None]], -1))
    return F.silu((state.float() * weight.float()).sum(-1))


def _reference(
    qkv: torch.Tensor, state: torch.Tensor, gates: DeltaGates, norm: Norm, key_heads: int
) -> torch.Tensor:
    tokens, heads, key_size, _ = state.shape
    pairs = qkv[:, : 2 * key_heads * key_size].view(tokens, 2, key_heads, key_size, 1)
    pairs = pairs * (pairs.square().sum(3, keepdim=True) + 1e-6).rsqrt()
    query, key = pairs.repeat_interleave(heads // key_heads, 2).unbind(1)
    value = qkv[:, 2 * key_heads * key_size :].view(tokens, heads, -1)
    state *= (-gates.log_decay.float().exp() * F.softplus(gates.a.float() + gates.dt_bias)).exp()[
        ..., None, None
    ]
    state += key * ((value - (state * key).sum(2)) * gates.b.float().sigmoid()[..., None])[:, :, None]
    return norm.reference((state * query).sum(2) / key_size**0.5).flatten(1) * F.silu(gates.z.float())
