"""tests/data/imports has checkpoints that each format's library wrote, and digests of what it read back."""

import hashlib
import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from narrowcast import ops
from support import ROOT

DATA = ROOT / "tests/data/imports"


def edited(name, folder, change=lambda tensors: None, **described):
    shutil.copytree(DATA / name, folder, dirs_exist_ok=True)
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file({key: value.contiguous() for key, value in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= described
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def values_at(model, path):
    """The values of a checkpoint's layer, which may be a part of our experts."""
    if expert := re.fullmatch(r"(.*)\.(\d+)\.(gate|up|down)_proj", path):
        module, index, part = expert.groups()
        both = values_at(model, f"{module}.{'down' if part == 'down' else 'gate_up'}_proj")[int(index)]
        return both if part == "down" else both.chunk(2)[part == "up"]
    module, _, name = (path if ".experts." in path else f"{path}.weight").rpartition(".")
    return ops.dequantize(model.get_submodule(module).quantized(name), torch.float32).cpu()


def assert_has_the_values_of(model, name):
    digests = json.loads((DATA / name / "digests.json").read_text())
    assert len(digests) >= 9
    for path, expected in digests.items():
        values = values_at(model, path) + 0  # with one sign of zero
        assert hashlib.sha256(values.contiguous().numpy().tobytes()).hexdigest()[:16] == expected, path
