"""Run by test_launcher.py under the deepspeed launcher."""

import os
import sys
from pathlib import Path

import deepspeed
import torch
from transformers import AutoModelForCausalLM

import narrowcast
from support import finish_rank, tiny_model

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = deepspeed.get_accelerator().device_name(RANK)

folder = Path(sys.argv[-1])
saved = folder / f"model{RANK}"
# Shards under 1 MB never swap. The embedding and the experts' scales are over that too.
sizes = {"hidden_size": 1024, "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 3072}
tiny_model("qwen2_moe", vocab_size=4096, initializer_range=0.02, **sizes).save_pretrained(saved)
for name in ("injected", "loaded"):
    offload = {"device": "nvme", "nvme_path": str(folder / name), "buffer_size": 1000, "buffer_count": 1}
    block = {"bf16": {"enabled": True}, "narrowcast": {"weights": "fp6", "group_size": 4}}
    config = block | {"zero_optimization": {"stage": 3, "offload_param": offload}}
    alone = AutoModelForCausalLM.from_pretrained(saved)
    narrowcast.inject(alone, block)
    model = (
        narrowcast.from_pretrained(saved, config) if name == "loaded" else type(alone).from_pretrained(saved)
    )
    engine = narrowcast.init_inference(model, config=config)

    on_disk = sum(file.stat().st_size for file in (folder / name).glob(f"**/rank{RANK}/*.swp"))
    assert (
        on_disk == 2 * (4 + 3) * 3 * 1024 * 1024 * 3 // 4 // RANKS
    )  # the experts and the shared ones, in 6 bits
    for key, parameter in engine.module.named_parameters():
        with deepspeed.zero.GatheredParameters(parameter):
            torch.testing.assert_close(parameter.cpu(), alone.get_parameter(key), rtol=0, atol=0)
    tokens = torch.arange(3, 8 + RANK, device=DEVICE)[None]
    for _ in range(3):  # ZeRO prefetches once it has seen a whole pass
        assert torch.equal(engine(tokens).logits, alone.to(DEVICE)(tokens).logits)
    engine.destroy()
finish_rank(folder, RANK)
