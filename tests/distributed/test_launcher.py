import base64
import json
import os
import socket
import subprocess
import sys

import pytest
import torch

import narrowcast
from narrowcast.integrations.transformers import stock_generate
from support import ROOT, save_word_tokenizer, tiny_model


def launch(ranks, *command, through="fork", fails=False):
    """Starts ranks through DeepSpeed's "launcher", its "runner", or a "fork", which shares their imports.

    Only CPU ranks can be forked, so GPUs get the launcher. The runner is the `deepspeed` command, which on
    one host only starts that. With `ranks=None`, the script runs under plain Python.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    if ranks is None:
        launcher = []
    elif through == "fork" and os.environ["DS_ACCELERATOR"] == "cpu":
        launcher, command = [], ["tests/distributed/fork_ranks.py", str(ranks), *command]
    elif through == "runner":
        launcher = ["-m", "deepspeed.launcher.runner", f"--num_gpus={ranks}", f"--master_port={port}"]
    else:
        world = base64.urlsafe_b64encode(json.dumps({"localhost": list(range(ranks))}).encode())
        launcher = [
            "-m",
            "deepspeed.launcher.launch",
            f"--world_info={world.decode()}",
            f"--master_port={port}",
        ]
    launcher = [sys.executable, *launcher, "tests/distributed/start_rank.py"]
    paths = {"PYTHONPATH": [ROOT, ROOT / "tests"], "PATH": [os.path.dirname(sys.executable)]}
    env = os.environ | {
        key: os.pathsep.join([*map(str, first), os.environ.get(key, "")]) for key, first in paths.items()
    }
    result = subprocess.run(
        [*launcher, *command], cwd=ROOT, env=env, capture_output=True, text=True, timeout=900
    )
    assert bool(result.returncode) == fails, result.stdout[-3000:] + result.stderr[-6000:]
    return result.stderr if fails else result.stdout


def test_the_engines_work_on_every_rank(device, tmp_path):
    ranks = 2 if device == "cpu" else min(torch.cuda.device_count(), 2)
    launch(ranks, "tests/distributed/on_each_rank.py", tmp_path)
    assert len(list(tmp_path.glob("*.done"))) == ranks


def test_training_gives_the_single_process_losses_and_resumes_on_every_rank(hopper_or_cpu, tmp_path):
    ranks = 2 if hopper_or_cpu == "cpu" else min(torch.cuda.device_count(), 2)
    launch(ranks, "tests/distributed/training_on_each_rank.py", tmp_path)
    assert len(list(tmp_path.glob("*.done"))) == ranks


@pytest.mark.skipif(not os.environ.get("TEST_NVME"), reason="needs libaio and a long build; set TEST_NVME=1")
def test_codes_offloaded_to_nvme_come_back_unchanged(device, tmp_path):
    ranks = 2 if device == "cpu" else 1
    launch(ranks, "tests/distributed/on_nvme.py", tmp_path)
    assert len(list(tmp_path.glob("*.done"))) == ranks


def test_the_example_prints_the_report_and_the_injected_models_text(device, tmp_path):
    save_word_tokenizer(tmp_path)
    model = tiny_model()
    model.save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path).to(device)
    report = narrowcast.inject(model, ROOT / "examples/mixed.json")
    tokens = stock_generate()(model.generate)(torch.tensor([[5, 6, 7]], device=device), max_new_tokens=6)[
        0, 3:
    ]

    options = ["--deepspeed_config", "examples/mixed.json", "--model", tmp_path, "--max_new_tokens=6"]
    output = launch(1, "examples/generate.py", *options, "--prompt", "w5 w6 w7", through="runner")

    assert str(report) in output
    assert " ".join(f"w{token}" for token in tokens) in output


def test_the_manuals_examples_run_without_a_launcher(tmp_path):
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    output = launch(None, "tests/distributed/run_the_manual.py", tmp_path)
    assert output.count("ran an example") == sum(page.read_text().count("```python") for page in pages) > 0
    assert "[INFO]" not in output and "optimizer" not in output.lower()  # DeepSpeed's logs
