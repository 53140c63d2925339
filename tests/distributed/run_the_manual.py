"""Run by test_launcher.py without a launcher: every Python example in the manual, on a tiny model."""

import json
import os
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import deepspeed
import peft
import torch
import transformers
from transformers import AutoTokenizer

import narrowcast
from support import ROOT, save_word_tokenizer, tiny_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONFIG = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "narrowcast": {"weights": "fp8"}}

os.chdir(sys.argv[-1])
tiny_model().save_pretrained(GRANITE)  # a folder of that name comes before the Hub
save_word_tokenizer(GRANITE)
Path("config.json").write_text(json.dumps(CONFIG))
inputs = {"input_ids": torch.tensor([[5, 6, 7]], device=deepspeed.get_accelerator().device_name(0))}

for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
    scope = {"narrowcast": narrowcast, "peft": peft, "warnings": warnings}
    scope |= {"model": tiny_model(), "name": GRANITE, "config": CONFIG, "inputs": inputs}
    scope["tokenizer"] = AutoTokenizer.from_pretrained(GRANITE)
    with warnings.catch_warnings():
        for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            exec(compile(example, page.name, "exec"), scope)
            print("ran an example of", page.name)

# A pipeline generates through the engine, whether or not the model can be trained.
tokenizer, sharded = AutoTokenizer.from_pretrained(GRANITE), CONFIG | {"zero_optimization": {"stage": 3}}
for config in (sharded, CONFIG | {"narrowcast": {"kv_cache": "fp8"}}):
    engine = narrowcast.init_inference(narrowcast.from_pretrained(GRANITE, config), config)
    tokens = engine.generate(**inputs, max_new_tokens=3)[0]
    with mock.patch("transformers.pipelines.base.logger") as logger:
        pipeline = transformers.pipeline("text-generation", model=engine, tokenizer=tokenizer)
    (result,) = pipeline("w5 w6 w7", max_new_tokens=3, do_sample=False, return_tensors=True)
    assert pipeline.model is engine and not logger.error.called
    assert result["generated_token_ids"] == tokens.tolist()

# One rank's shard is the whole weight, so the fast loop needs no room for a copy.
engine = narrowcast.init_inference(narrowcast.from_pretrained(GRANITE, sharded), sharded)
sizes = [parameter.numel() for parameter in engine.parameters()]
with mock.patch("narrowcast.generation.memory.WEIGHTS_SHARE", 0), warnings.catch_warnings():
    warnings.filterwarnings("error", "narrowcast")
    tokens = engine.generate(**inputs, max_new_tokens=3)
assert 0 in sizes and sizes == [parameter.numel() for parameter in engine.parameters()]
assert tokens.equal(
    narrowcast.from_pretrained(GRANITE, CONFIG).to(engine.device).generate(**inputs, max_new_tokens=3)
)
