import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT, needs_nvcc
from tests.op_builder.test_builder import SOURCES


@pytest.fixture
def source(tmp_path):
    litter = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=litter)


def install(source, **variables):
    site = source.with_name("site")
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", site]
    command = [sys.executable, "-m", "pip", "install", *options, source]
    subprocess.run(command, env=os.environ | variables, check=True)
    return site


def printed_by(script, site, **variables):
    env = os.environ | {"PYTHONPATH": str(site), **variables}
    return subprocess.check_output([sys.executable, "-c", script], cwd=site.parent, env=env, text=True)


def test_a_wheel_holds_every_source_and_runs_outside_the_checkout(source):
    site = install(source)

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
    assert f"{site}/narrowcast/ops/__init__.py [2, 64]" in printed_by(script, site)


@needs_nvcc
def test_a_wheel_with_prebuilt_kernels_loads_them_without_nvcc(source, tmp_path):
    (folder := source / "csrc/tiny").mkdir()
    for name, text in SOURCES.items():
        (folder / name).write_text(f"// in place of PYBIND11_MODULE(tiny, module)\n{text}")
    with (source / "op_builder/all_ops.py").open("a") as file:
        file.write("ALL_OPS = (TinyBuilder,)\n")  # the real ones take minutes
    site = install(source, NARROWCAST_PREBUILD="8.0")
    script = """
from narrowcast.op_builder.all_ops import TinyBuilder
print(TinyBuilder([80]).load().__file__)
"""
    printed = printed_by(script, site, CUDA_HOME=str(tmp_path))
    assert f"{site}/narrowcast/op_builder/prebuilt/tiny-" in printed
