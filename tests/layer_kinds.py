"""A tiny model for each kind of layer that the pool takes. The oracle is an uncached pass in fp32."""

import warnings
from functools import partial

import torch

import narrowcast
from benchmarks.tiny_models import tiny_model as whole_model
from decoding import dense_model
from support import tiny_model

GREEDY = {"eos_token_id": -1, "disable_compile": True}
EVERYTHING = {"return_dict_in_generate": True, "output_logits": True}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
DELTANET = HYBRID | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 16}
DELTANET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 4.0}
CAPPED = {"head_dim": 16, "sliding_window": 6, "attn_logit_softcapping": 0.1}


def quantized_jetmoe(**options):
    if torch.cuda.is_available():  # where experts in fp32 read their sizes on the host
        warnings.filterwarnings("ignore", "narrowcast.*without CUDA graphs")
    model = dense_model("jetmoe", kv_channels=16, num_local_experts=4)
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8", "activations": "unquantized"} | options})
    return model


# Windows, chunks and the switch to long RoPE fall within a prompt, and again among new tokens.
KINDS = {
    "plain": partial(dense_model),
    "learned positions": partial(dense_model, "opt", ffn_dim=64, word_embed_proj_dim=64, init_std=0.1),
    "sinks": partial(tiny_model, "gpt_oss", torch.float32, sliding_window=4),
    "chunked": partial(
        tiny_model, "llama4_text", torch.float32, attention_chunk_size=4, no_rope_layers=[1, 0], floor_scale=3
    ),
    "soft cap": partial(dense_model, "gemma2", **CAPPED, attn_implementation="eager"),
    "soft cap that SDPA drops": partial(dense_model, "gemma2", **CAPPED),
    "latent": partial(tiny_model, "deepseek_v3", torch.float32),
    "shared KV": partial(
        dense_model,
        "gemma4_text",
        **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 5, "head_dim": 16},
        **{"global_head_dim": 16, "vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 8},
        layer_types=["sliding_attention", "full_attention"] * 2,
    ),
    "long RoPE": partial(dense_model, "phi3", original_max_position_embeddings=11, rope_parameters=LONG_ROPE),
    "dynamic RoPE": partial(dense_model, rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
    "DeltaNet": partial(dense_model, "qwen3_5_text", **DELTANET),
    "Mamba-2": partial(
        dense_model,
        "granitemoehybrid",
        **HYBRID | {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 8, "num_local_experts": 0},
    ),
    "Mamba-1": partial(dense_model, "jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=1),
    "convolution": partial(dense_model, "lfm2", layer_types=["conv", "full_attention"]),
    "differential": partial(dense_model, "diffllama", num_attention_heads=8, num_key_value_heads=4),
    "repeated heads": quantized_jetmoe,
    "skipped cross-attention": partial(whole_model, "mllama"),
}


def random_prompts(*lengths):
    return [torch.randint(3, 128, (length,)).tolist() for length in lengths]


@torch.no_grad()
def uncached(model, tokens, count):
    """The logits of each of the last `count` tokens. Under long RoPE, a later token changes earlier ones."""
    tokens = torch.as_tensor(tokens, device=model.device)[None]
    if "longrope" not in str(model.config):
        return model(input_ids=tokens[:, :-1], use_cache=False).logits[0, -count:]
    return torch.stack([model(input_ids=tokens[:, :end]).logits[0, -1] for end in range(-count, 0)])


def assert_as_alone(model, outputs, is_greedy=True):
    for output in outputs.values():
        new = output.generated_tokens
        expected = uncached(model, output.prompt_ids + new, len(new)).log_softmax(-1).cpu()
        torch.testing.assert_close(
            torch.tensor(output.logprobs), expected[range(len(new)), new], rtol=0, atol=2e-4
        )
        assert not is_greedy or expected.argmax(-1).tolist() == new
