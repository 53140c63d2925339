"""The small ops of a fused layer, against transformers' own code or plain formulas."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.glm4.modeling_glm4 import apply_rotary_pos_emb as rotate_neighbours
from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb as rotate_halves
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from narrowcast.ops import decode
from narrowcast.ops.decode import DeltaGates, Norm, Rotary, Router

DTYPES = [torch.bfloat16, torch.float16]


def assert_rounded(given, expected):
    epsilon = torch.finfo(given.dtype).eps
    torch.testing.assert_close(given.float(), expected, rtol=epsilon, atol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [8, 264, 7168])
def test_the_norm_takes_rows_that_lie_apart(width, dtype, device):
    x, weight = (
        torch.randn(3, width + 8).to(device, dtype)[:, 8:] * 0.01,
        torch.randn(width).to(device, dtype),
    )
    expected = F.rms_norm(x.float(), (width,), weight.float() + 1, 1e-4)
    assert_rounded(decode.rms_norm(x, Norm(weight, 1e-4, 1)), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("size", "turned"), [(128, 128), (256, 64), (80, 24)])
@pytest.mark.parametrize("layout", ["halves", "half a table", "neighbours"])
def test_heads_are_normed_and_turned(size, turned, layout, dtype, device):
    query, key = torch.randn(3, 7, 2, size).to(device, dtype)[:, :, 0].split([5, 2], 1)
    norm, angles = (
        Norm(torch.randn(size).to(key), 1e-6),
        torch.randn(3, turned // 2, device=device).repeat(1, 2),
    )
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    normed = F.rms_norm(query.float(), (size,), norm.weight.float(), 1e-6)
    rotate = rotate_neighbours if layout == "neighbours" else rotate_halves
    expected = rotate(normed, key.float(), cos.float(), sin.float())
    tables = (table[:, : turned // 2 if layout == "half a table" else turned] for table in (cos, sin))
    given = decode.Rope(size, (norm, None), Rotary(*tables, turned, layout == "neighbours"))(query, key)
    for pair in zip(given, expected, strict=True):
        assert_rounded(*pair)


@pytest.mark.parametrize(("experts", "k"), [(4, 2), (60, 4), (512, 10)])
@pytest.mark.parametrize("normalizes", [False, True])
def test_a_softmax_router_picks_the_most_likely(experts, k, normalizes, device):
    logits = torch.randn(9, experts, device=device) * 3
    ids, weights = decode.top_k(logits, Router(k, normalizes=normalizes))
    scores, expected = logits.softmax(1).topk(k)
    assert ids.tolist() == expected.tolist()
    torch.testing.assert_close(weights, scores / scores.sum(1, keepdim=True) if normalizes else scores)


def test_a_sigmoid_router_picks_as_deepseeks_does(device):
    router = DeepseekV3TopkRouter(DeepseekV3Config(hidden_size=256)).to(device).requires_grad_(False)
    router.weight.copy_(torch.eye(256))
    router.e_score_correction_bias.normal_(std=0.1)
    logits, expected_weights, expected_ids = router(torch.randn(20, 256, device=device))
    ids, weights = decode.top_k(logits, Router(8, True, True, 2.5, router.e_score_correction_bias, 8, 4))
    dense = torch.zeros_like(logits)
    torch.testing.assert_close(
        dense.scatter(1, ids.long(), weights), dense.scatter(1, expected_ids, expected_weights)
    )


def test_ties_and_nans_still_give_distinct_experts(device):
    logits = torch.zeros(2, 40, device=device)
    logits[1] = torch.nan
    ids, weights = decode.top_k(logits, Router(3, first_expert=1))
    assert ids.tolist() == [[40, 0, 1]] * 2 and weights[1].isnan().all()


@pytest.mark.parametrize("width", [3, 4])
def test_the_convolution_slides_its_window(width, device):
    tokens, weight = (
        torch.randn(2, 300, width + 1).to(device, torch.bfloat16),
        torch.randn(300, width).to(device, torch.bfloat16),
    )
    state = tokens[..., :-1].contiguous()
    given = decode.conv_update(tokens[..., -1].contiguous(), state, weight)
    assert_rounded(given, F.silu((tokens[..., 1:].float() * weight).sum(2)))
    assert torch.equal(state, tokens[..., 1:])


@pytest.mark.parametrize(("key_size", "value_size"), [(128, 128), (8, 20), (100, 64)])
def test_the_delta_rule_rewrites_what_the_state_holds_for_the_key(key_size, value_size, device):
    def random(*shape):
        return torch.randn(shape).to(device, torch.bfloat16)

    q, k, v = random(3, 2, key_size), random(3, 2, key_size), random(3, 4, value_size)
    gates = DeltaGates(random(3, 4 * value_size), random(3, 4), random(4, 3).T, random(4).float(), random(4))
    state, norm = torch.randn(3, 4, key_size, value_size, device=device), Norm(random(value_size), 1e-6)
    query, key = (F.normalize(x.double(), dim=2).repeat_interleave(2, 1)[..., None] for x in (q, k))
    beta, z = gates.b.double().sigmoid()[..., None, None], gates.z.double()
    decay = (-gates.log_decay.exp() * F.softplus(gates.a.double() + gates.dt_bias)).exp()[..., None, None]
    kept = torch.eye(key_size, device=device) - beta * key @ key.mT
    expected = decay * kept @ state.double() + beta * key @ v.double()[:, :, None]
    output = F.rms_norm(
        (query.mT @ expected)[:, :, 0] / key_size**0.5, (value_size,), norm.weight.double(), 1e-6
    )
    given = decode.delta_rule(torch.cat([x.flatten(1) for x in (q, k, v)], 1), state, gates, norm)
    assert_rounded(given, (output.flatten(1) * F.silu(z)).float())
    torch.testing.assert_close(state, expected.float(), rtol=1e-4, atol=1e-5)


# Chunks that resume a prompt and that begin one, shorter than the window, longer than a tile, and empty.
CHUNKS = [(0, 2, 3, 7), (2, 3, 0, 0), (3, 73, 5, 0), (73, 106, 1, 64), (0, 0, 2, 0)]


def padded_states(*shape, dtype):
    """What an earlier request left must not be read, even to multiply it by zero."""
    states = torch.randn(6, *shape).to(dtype)
    states[[0, 5]] = torch.nan
    return states


@pytest.mark.parametrize(("channels", "width"), [(12, 3), (1028, 4)])
def test_a_prefill_convolves_each_chunk_after_its_own_window(channels, width, device):
    x, weight = torch.randn(110, channels + 8).bfloat16()[:, 8:], torch.randn(channels, width).bfloat16()
    expected = padded_states(channels, width, dtype=x.dtype)
    state, chunks = expected.to(device, copy=True), torch.tensor(CHUNKS, dtype=torch.int32, device=device)
    given = decode.conv_update(x.to(device), state, weight.to(device), chunks).cpu()
    for first, end, row, position in CHUNKS[:-1]:
        past = expected[row] if position else torch.zeros_like(expected[row])
        seen = torch.cat([past, x[first:end].T], 1)
        sums = F.conv1d(seen[:, 1:].float(), weight[:, None].float(), groups=channels)
        assert_rounded(given[first:end], F.silu(sums).T)
        expected[row] = seen[:, -width:]
    assert torch.equal(state.cpu(), expected)


@pytest.mark.parametrize(("key_size", "value_size"), [(128, 128), (8, 20), (100, 72)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_prefill_runs_each_chunk_through_the_delta_rule(key_size, value_size, dtype, device):
    sizes = (2, key_size), (2, key_size), (6, value_size), (6 * value_size,), (6,), (6,)
    q, k, v, z, b, a = (torch.randn(110, *size).to(dtype) for size in sizes)
    log_decay, dt_bias, weight = torch.randn(6) - 3, torch.randn(6), torch.randn(value_size).to(dtype)
    expected = padded_states(6, key_size, value_size, dtype=torch.float32)
    state, chunks = expected.to(device, copy=True), torch.tensor(CHUNKS, dtype=torch.int32, device=device)
    qkv = torch.cat([x.flatten(1) for x in (q, k, v)], 1).to(device)
    gates = DeltaGates(*(x.to(device) for x in (z, b, a, log_decay, dt_bias)))
    given = decode.delta_rule(qkv, state, gates, Norm(weight.to(device), 1e-6), chunks).cpu()
    decays = -log_decay.exp() * F.softplus(a + dt_bias)
    inputs = q.repeat_interleave(3, 1), k.repeat_interleave(3, 1), v, decays, b.float().sigmoid()
    for first, end, row, position in CHUNKS[:-1]:
        output, expected[row] = inspect.unwrap(torch_chunk_gated_delta_rule)(
            *(x[None, first:end].float() for x in inputs),
            initial_state=expected[row, None] if position else None,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        output = F.rms_norm(output[0], (value_size,), weight.float(), 1e-6).flatten(1)
        assert_rounded(given[first:end], output * F.silu(z[first:end].float()))
    torch.testing.assert_close(state.cpu(), expected, rtol=1e-4, atol=1e-5)
    assert not given[106:].any()
