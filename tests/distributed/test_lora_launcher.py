import json
import re
import runpy
import shutil
from unittest import mock

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from support import ROOT, save_word_tokenizer, tiny_model
from tests.distributed.test_launcher import launch


def test_lora_gives_one_processs_losses_and_resumes_on_every_rank(device, tmp_path):
    ranks = 2 if device == "cpu" else min(torch.cuda.device_count(), 2)
    tiny_model().save_pretrained(tmp_path / "model")
    launch(ranks, "tests/distributed/lora_on_each_rank.py", tmp_path)
    assert len(list(tmp_path.glob("*.done"))) == ranks

    from deepspeed.checkpoint import ds_to_universal

    for saved in tmp_path.glob("stage[123]/global_step2"):  # stage 0 has no shards to convert
        folders = ["--input_folder", str(saved), "--output_folder", f"{saved}_universal"]
        workers = ["--num_extract_workers", "1", "--num_merge_workers", "1"]
        with mock.patch("sys.argv", ["ds_to_universal", *folders, *workers]):
            ds_to_universal.main(ds_to_universal.parse_arguments())
    (tmp_path / "rank0.done").unlink()
    launch(1, "tests/distributed/lora_on_each_rank.py", "universal", tmp_path)
    assert (tmp_path / "rank0.done").exists()


@pytest.mark.parametrize(("example", "stage"), [("lora", 3), ("fp8_training", 2)])
def test_the_example_learns_resumes_and_saves_for_the_stock_model(hopper_or_cpu, example, stage, tmp_path):
    save_word_tokenizer(tmp_path / "model")
    stock, tokens = tiny_model(), torch.arange(3, 19)[None]
    stock.save_pretrained(tmp_path / "model")
    untrained = stock(tokens, labels=tokens).loss
    (tmp_path / "text").write_text(" ".join(f"w{token}" for token in tokens[0]))
    config = json.loads((ROOT / f"examples/{example}.json").read_text())
    config["optimizer"]["params"]["lr"] = 0.005
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 10_000}
    (tmp_path / "config").write_text(json.dumps(config))

    def losses(output):
        paths = {"deepspeed_config": "config", "model": "model", "text": "text", "output": output}
        options = [f"--{option}={tmp_path / name}" for option, name in paths.items()]
        printed = launch(
            1, "examples/finetune.py", *options, "--steps=5", "--save_steps=3", "--window_tokens=16"
        )
        return re.findall(r"step \d: loss \S+", printed)

    whole = losses("whole")
    shutil.copytree(tmp_path / "whole/checkpoints", tmp_path / "resumed/checkpoints")
    latest = tmp_path / "resumed/checkpoints/latest"
    assert latest.read_text() == "global_step5"
    latest.write_text("global_step3")
    assert len(whole) == 5 and losses("resumed") == whole[3:]
    if example == "lora":
        trained = peft.PeftModel.from_pretrained(stock, tmp_path / "resumed", strict_adapter_check="error")
    else:
        trained = AutoModelForCausalLM.from_pretrained(tmp_path / "resumed")
    assert trained(tokens, labels=tokens).loss < 0.8 * untrained
    assert (tmp_path / "resumed/tokenizer.json").exists()


@pytest.mark.parametrize(("window", "complaint"), [(4, "has only 3 tokens"), (2, "another kind of run")])
def test_the_example_checks_its_text_and_output_before_loading(
    window, complaint, tmp_path, monkeypatch, capsys
):
    save_word_tokenizer(tmp_path)
    (tmp_path / "text").write_text("w5 w6 w7")
    (tmp_path / "adapter_config.json").touch()
    options = {"deepspeed_config": ROOT / "examples/fp8_training.json", "window_tokens": window}
    options |= {"model": tmp_path, "output": tmp_path, "text": tmp_path / "text"}
    monkeypatch.setattr("sys.argv", ["finetune.py", *(f"--{key}={value}" for key, value in options.items())])
    with pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / "examples/finetune.py"), run_name="__main__")
    assert complaint in capsys.readouterr().err
