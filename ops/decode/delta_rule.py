"""One token of a Gated DeltaNet layer for each sequence. Both ops update their state in place.

A kernel reads its state early, so the kernels just before it must not be this package's, updating that state.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from ...op_builder.all_ops import DecodeBuilder
from ..runtime import DTYPE_CODES, launch
from .norm import Norm, has_kernel, norm_fields

MAX_CONV_WIDTH, MAX_HEAD_SIZE = 4, 128


class DeltaGates(NamedTuple):
    z: torch.Tensor  # [tokens, value heads x value size]: its SiLU multiplies the output
    b: torch.Tensor  # [tokens, value heads]: its sigmoid is how much of the token the state takes
    a: torch.Tensor  # the same shape: the state decays by exp(-exp(log_decay) x softplus(a + dt_bias))
    log_decay: torch.Tensor
    dt_bias: torch.Tensor


def conv_update(x: torch.Tensor, state: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Shifts `x` into `state` [tokens, channels, width], and gives the SiLU of its product with `weight`."""
    if state.shape[1:] != weight.shape or weight.shape[1] > MAX_CONV_WIDTH:
        raise NotImplementedError(f"the convolution's kernel takes a window of up to {MAX_CONV_WIDTH} tokens")
    if not has_kernel(x):
        state.copy_(torch.cat([state[..., 1:], x[..., None]], -1))
        return F.silu((state.float() * weight.float()).sum(-1)).to(x.dtype)
    out = x.new_empty(x.shape)
    tensors = x.data_ptr(), x.stride(0), weight.data_ptr(), state.data_ptr(), out.data_ptr()
    launch(DecodeBuilder, "conv_update", x.device, (*tensors, DTYPE_CODES[x.dtype], *state.shape))
    return out


def delta_rule(qkv: torch.Tensor, state: torch.Tensor, gates: DeltaGates, norm: Norm) -> torch.Tensor:
    """The normed and gated output. `state` is fp32 [tokens, value heads, key size, value size]."""
    tokens, heads, key_size, value_size = state.shape
    if max(key_size, value_size) > MAX_HEAD_SIZE or key_size % 4 or value_size % 4:
        raise NotImplementedError(f"the delta rule's kernel takes heads of up to {MAX_HEAD_SIZE}, in fours")
    key_heads = (qkv.shape[1] - heads * value_size) // (2 * key_size)
    if not has_kernel(qkv):
        return _reference(qkv.float(), state, gates, norm, key_heads).to(qkv.dtype)
    out, constants = qkv.new_empty(tokens, heads * value_size), (gates.log_decay, gates.dt_bias)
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
    launch(DecodeBuilder, "delta_rule", qkv.device, fields)
    return out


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
