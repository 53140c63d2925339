import runpy
from unittest import mock

import pytest
import torch

from support import ROOT, save_word_tokenizer, tiny_model
from tests.distributed.test_launcher import launch


def test_lora_gives_one_processs_losses_and_resumes_on_every_rank(device, tmp_path):
    ranks = 2 if device == "cpu" else min(torch.cuda.device_count(), 2)
    tiny_model().save_pretrained(tmp_path / "model")
    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path / "one_layer")
    save_word_tokenizer(tmp_path / "one_layer")
    launch(ranks, "tests/distributed/scripts_on_each_rank.py", tmp_path, through="launcher")
    assert len(list(tmp_path.glob("*.done"))) == ranks

    from deepspeed.checkpoint import ds_to_universal

    for saved in tmp_path.glob("stage[123]/global_step2"):  # stage 0 has no shards to convert
        folders = ["--input_folder", str(saved), "--output_folder", f"{saved}_universal"]
        workers = ["--num_extract_workers", "1", "--num_merge_workers", "1"]
        with mock.patch("sys.argv", ["ds_to_universal", *folders, *workers]):
            ds_to_universal.main(ds_to_universal.parse_arguments())
    (tmp_path / "rank0.done").unlink()
    launch(1, "tests/distributed/lora_on_each_rank.py", tmp_path)
    assert (tmp_path / "rank0.done").exists()
    pytest.importorskip("trl", reason="the rest passed, but TRL's trainers did not run")


def test_the_example_learns_resumes_and_saves_for_the_stock_model(hopper_or_cpu, tmp_path):
    launch(1, "tests/distributed/run_finetune.py", tmp_path)
    assert (tmp_path / "rank0.done").exists()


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
