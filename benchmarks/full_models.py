"""Published models at their full size, with random weights."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

LLAMA = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14336}
QWEN = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
# The family, the layers, and the sizes that differ from the family's defaults.
MODELS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "Qwen3-30B-A3B": ("qwen3_moe", 48, QWEN | EXPERTS | {"vocab_size": 151936}),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe_text", 40, {}),
    "Llama-8B": ("llama", 32, LLAMA | {"vocab_size": 128256}),
    "gpt-oss-20b": ("gpt_oss", 24, {"num_local_experts": 32}),
    "Qwen1.5-MoE-A2.7B": ("qwen2_moe", 24, {}),
}


def full_model(name: str, layers: int | None = None, device: str = "cuda") -> Any:
    family, all_layers, sizes = MODELS[name]
    config = AutoConfig.for_model(family, num_hidden_layers=layers or all_layers, **sizes)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
