"""Run by test_launcher.py: every Python example in the manual, a page at a time, on a tiny model."""

import json
import os
import re
import sys
import warnings
from pathlib import Path

import deepspeed
import peft
import torch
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
