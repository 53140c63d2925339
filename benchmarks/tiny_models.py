"""Builds a tiny random model of a family in transformers, by shrinking the sizes in its default config."""

from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

MAX_PARAMETERS = 30_000_000
CLASS_NAMES = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
)
# Each size, and the keys by which configs know it.
KEYS = {
    128: "vocab_size vocab_size_per_layer_input",
    64: """hidden_size d_model n_embd embed_dim out_hidden_size lru_width vision_output_dim
        projector_input_dim projector_output_dim projection_dim output_proj_dims output_dim hidden_dim
        encoder_hidden_size ple_embed_dim""",
    96: """intermediate_size intermediate_size_mlp ffn_hidden_size d_ff encoder_ffn_dim decoder_ffn_dim
        ffn_dim dense_intermediate_size mlp_dim projection_intermediate_size""",
    48: """moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size
        shared_intermediate_size moe_shared_expert_intermediate_size share_expert_dim""",
    32: "q_lora_rank kv_lora_rank o_lora_rank",
    16: """head_dim v_head_dim kv_channels d_kv linear_key_head_dim linear_value_head_dim
        linear_head_dim index_head_dim hidden_size_per_layer_input mamba_d_state ssm_state_size
        mamba_chunk_size swa_head_dim mamba_dt_rank router_hidden_size hc_lowrank dim_head""",
    8: "qk_rope_head_dim qk_nope_head_dim",
    4: """num_hidden_layers num_layers n_layers n_layer num_attention_heads num_heads n_heads n_head
        encoder_attention_heads decoder_attention_heads attention_heads linear_num_value_heads
        linear_num_heads num_experts num_local_experts n_routed_experts moe_num_experts index_n_heads
        encoder_layers decoder_layers num_decoder_layers swa_num_attention_heads
        num_sliding_attention_heads""",
    2: """num_key_value_heads kv_n_heads linear_num_key_heads num_experts_per_tok moe_topk moe_top_k moe_k
        top_k_experts num_experts_per_token zero_expert_num depth swa_num_key_value_heads""",
    1: "n_group topk_group first_k_dense_replace bos_token_id eos_token_id",
    0: "pad_token_id decoder_start_token_id num_kv_shared_layers",
}
SIZES = {key: size for size, keys in KEYS.items() for key in keys.split()}


def _mrope(*sections: int) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4}
GEMMA_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 48}
# What a config needs besides, by the name of its class.
SPECIAL: dict[str, dict[str, Any]] = {
    "DbrxAttentionConfig": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "DeepseekOcr2TextConfig": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "DiffusionGemmaConfig": {
        "vision_config": {"model_type": "gemma4_vision", "num_key_value_heads": 4, **SMALL},
        "canvas_length": 16,
    },
    "DiffusionGemmaTextConfig": {"global_head_dim": 16},
    "Dots1Config": {"n_shared_experts": 1},
    "Ernie4_5_VLMoeTextConfig": {"moe_intermediate_size": [48, 32]} | _mrope(3, 3, 2),
    "Gemma3nTextConfig": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "Gemma3nVisionConfig": {"architecture": "test_resnet"},  # a tiny one of timm's
    "Gemma4TextConfig": {"enable_moe_block": True, "global_head_dim": 16} | GEMMA_EXPERTS,
    "Gemma4UnifiedTextConfig": {"global_head_dim": 16},
    "Glm4vMoeTextConfig": _mrope(2, 1, 1),
    "Glm4vTextConfig": _mrope(2, 3, 3),
    "Glm5NextTextConfig": {"qk_rope_head_dim": 0, "head_dim": 0},
    "GlmOcrTextConfig": _mrope(2, 3, 3),
    "Granite4VisionConfig": {
        "text_config": {"model_type": "granite4_vision_text", "vocab_size": 128, **SMALL},
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/2",
        "spatial_target_layers": [0, 1, 2, 3],
    },
    "GraniteMoeHybridConfig": HYBRID | {"mamba_n_heads": 8},
    "JambaConfig": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "KimiLinearConfig": HYBRID,
    "Lfm2MoeConfig": {"layer_types": ["conv", "full_attention"] * 2},
    "Mistral4Config": {"head_dim": 16},
    "NemotronHConfig": {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 1, "chunk_size": 16},
    "Phi4MultimodalAudioConfig": {"num_blocks": 1, "nemo_conv_channels": 16, "ext_pw_out_channel": 64},
    "Qwen2VLTextConfig": _mrope(2, 3, 3),
    "Qwen2_5OmniTextConfig": _mrope(2, 3, 3),
    "Qwen2_5OmniThinkerConfig": {"vision_start_token_id": 127},
    "Qwen2_5_VLTextConfig": _mrope(2, 3, 3),
    "Qwen3OmniMoeThinkerConfig": {"vision_start_token_id": 127},
    "Qwen4ExpTextConfig": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 64, "indexer_compress_ratio": 4},
    "Step3p7TextConfig": {"sliding_window": 8},
    "ZayaConfig": {"num_experts_per_tok": 1},
}


def model_class(family: str) -> Any:
    """The family's class that reads text, with its vision tower if it has one."""
    name = next((names[family] for names in CLASS_NAMES if family in names), None)
    return name and getattr(transformers, name)


def tiny_model(family: str) -> Any:
    kind = model_class(family)
    config = kind.config_class(**_shrunk(kind.config_class()))
    with torch.device("meta"):
        if (count := kind._from_config(config).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"{count} parameters are left; add the config's sizes to tiny_models.py")
    torch.manual_seed(0)
    return kind._from_config(config, dtype=torch.float32).eval()


def _shrunk(default: Any) -> dict[str, Any]:
    keys = {key: SIZES[key] for key in vars(default) if key in SIZES}
    if "kv_lora_rank" in keys:  # latent attention has no grouped heads, and rotates a part of each
        keys |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in keys else {})
    for name in default.sub_configs:
        if (inner := getattr(default, name, None)) is not None:
            keys[name] = _shrunk(inner) | ({"model_type": inner.model_type} if inner.model_type else {})
    return keys | SPECIAL.get(type(default).__name__, {})
