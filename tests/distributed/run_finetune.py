"""Run by test_lora_launcher.py on one rank: examples/finetune.py, whole and resumed, and examples/grpo.py."""

import contextlib
import io
import json
import re
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import ROOT, finish_rank, save_word_tokenizer, tiny_model


def printed_by(script, folder, *options, **paths):
    paths |= {"deepspeed_config": "config", "model": "model"}
    with (
        mock.patch(
            "sys.argv", [script, *options, *(f"--{key}={folder / name}" for key, name in paths.items())]
        ),
        mock.patch("torch.distributed.destroy_process_group"),  # the next run needs it
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    return printed.getvalue()


def losses(folder, output):
    options = "--steps=5", "--save_steps=3", "--window_tokens=16"
    return re.findall(
        r"step \d: loss \S+", printed_by("finetune.py", folder, *options, text="text", output=output)
    )


def it_learns_resumes_and_saves_for_the_stock_model(folder, example, stage):
    save_word_tokenizer(folder / "model")
    stock, tokens = tiny_model(), torch.arange(3, 19)[None]
    stock.save_pretrained(folder / "model")
    untrained = stock(tokens, labels=tokens).loss
    (folder / "text").write_text(" ".join(f"w{token}" for token in tokens[0]))
    config = json.loads((ROOT / f"examples/{example}.json").read_text())
    config["optimizer"]["params"]["lr"] = 0.005
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 10_000}
    (folder / "config").write_text(json.dumps(config))

    whole = losses(folder, "whole")
    shutil.copytree(folder / "whole/checkpoints", folder / "resumed/checkpoints")
    latest = folder / "resumed/checkpoints/latest"
    assert latest.read_text() == "global_step5"
    latest.write_text("global_step3")
    assert len(whole) == 5 and losses(folder, "resumed") == whole[3:]
    if example == "lora":
        trained = peft.PeftModel.from_pretrained(stock, folder / "resumed", strict_adapter_check="error")
    else:
        trained = AutoModelForCausalLM.from_pretrained(folder / "resumed")
    assert trained(tokens, labels=tokens).loss < 0.8 * untrained
    assert (folder / "resumed/tokenizer.json").exists()


def grpo_trains_an_adapter_on_its_own_rollouts(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder / "model", pad_token="w0")
    tokenizer.save_pretrained(folder / "model")
    printed = printed_by("grpo.py", folder, "--steps=2", "--samples=4", "--max_new_tokens=6", output="grpo")
    gaps = [float(gap) for gap in re.findall(r"log-probability gap (\S+)", printed)]
    assert len(gaps) == 2 * 2 and max(gaps) < 0.05, printed  # of two micro-batches a step
    assert all(factor.any() for factor in peft.load_peft_weights(str(folder / "grpo")).values())


if __name__ == "__main__":
    folder = Path(sys.argv[-1])
    for example, stage in [("fp8_training", 2), ("lora", 3)]:
        it_learns_resumes_and_saves_for_the_stock_model(folder / example, example, stage)
    grpo_trains_an_adapter_on_its_own_rollouts(folder / "lora")
    finish_rank(folder, 0)
