import os
import shutil
import subprocess
import sys

from support import ROOT


def test_a_wheel_holds_every_source_and_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    litter = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=litter)
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)

    def files(root):
        found = (os.path.join(at, name) for at, _, names in os.walk(root, followlinks=True) for name in names)
        return {os.path.relpath(path, root) for path in found}

    assert files(site / "narrowcast") == files(source / "narrowcast")

    script = """
import narrowcast, torch
model = torch.nn.Sequential(torch.nn.Linear(64, 64))
narrowcast.inject(model, {"narrowcast": {"weights": "fp8"}})
print(narrowcast.ops.__file__, list(model(torch.ones(2, 64)).shape))
"""
    env = os.environ | {"PYTHONPATH": str(site)}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env, text=True)
    assert f"{site}/narrowcast/ops/__init__.py [2, 64]" in printed
