"""A tiny op stands in for the real ones, which `.ci/run` compiles. Building needs nvcc, but no GPU."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from narrowcast.cli import main
from narrowcast.op_builder.all_ops import ALL_OPS, Fp8GemmBuilder, QuantizerBuilder
from narrowcast.op_builder.builder import CSRC, CUDAOpBuilder, format_types
from narrowcast.op_builder.toolchain import BuildError, driver_release
from narrowcast.ops.quant.formats import FORMATS
from support import ROOT, needs_nvcc

SOURCES = {
    "answer.h": "constexpr int kAnswer = 42;",
    "kernel.cu": '#include "answer.h"\n__global__ void kernel() {}\nint answer() { return kAnswer; }',
    "bindings.cpp": """#include <Python.h>
        int answer();
        PyModuleDef definition{PyModuleDef_HEAD_INIT, "tiny"};
        PyMODINIT_FUNC PyInit_tiny() {
          PyObject* module = PyModule_Create(&definition);
          PyModule_AddIntConstant(module, "answer", answer());
          return module;
        }""",
}
BUILDER = """
import os
from narrowcast.op_builder.builder import CUDAOpBuilder

class Tiny(CUDAOpBuilder):
    NAME = "tiny"
    def include_paths(self):
        return [os.environ["TINY"]]
    def sources(self):
        return [os.environ["TINY"] + name for name in ("/kernel.cu", "/bindings.cpp")]
"""


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    (folder := tmp_path / "my ops: here").mkdir()
    for name, text in SOURCES.items():
        (folder / name).write_text(text)
    monkeypatch.setenv("TINY", str(folder))
    monkeypatch.setenv("NARROWCAST_CACHE_DIR", str(tmp_path / "my cache"))
    exec(BUILDER, scope := {})
    return scope["Tiny"]


def start(code, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    alone = BUILDER.replace("narrowcast.", "")  # the rest of the package takes twice as long to import
    return subprocess.Popen([sys.executable, "-c", alone + code], cwd=ROOT, **pipes, **options)


def libraries(tmp_path):
    return list((tmp_path / "my cache").glob("*.so"))


@needs_nvcc
def test_eight_ranks_at_once_build_once(tiny):
    forks = "os.fork(); os.fork(); os.fork(); os.write(1, b'%d ' % Tiny([80]).load().answer)"
    output, log = start(forks).communicate(timeout=120)
    assert output.split() == ["42"] * 8
    assert log.count("building tiny") == 1


@needs_nvcc
@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["its compilers live on", "with its compilers"])
def test_a_killed_build_does_not_hold_up_the_next(tiny, tmp_path, kill):
    with start("Tiny([80]).load()", start_new_session=True) as victim:
        while victim.poll() is None and not list(tmp_path.glob("my cache/*/bindings.cpp.o")):
            time.sleep(0.01)
        kill(victim.pid, signal.SIGKILL)
    assert victim.returncode == -signal.SIGKILL and not libraries(tmp_path)
    assert start("print(Tiny([80]).load().answer)").communicate(timeout=120)[0] == "42\n"


@needs_nvcc
def test_the_cache_is_keyed_by_architecture_sources_flags_and_toolchain(tiny, tmp_path, monkeypatch):
    first = tiny([80]).load()
    assert tiny([80]).load() is first and len(libraries(tmp_path)) == 1

    assert tiny([90]).load().answer == 42 and len(libraries(tmp_path)) == 2

    next(tmp_path.glob("*/answer.h")).write_text("constexpr int kAnswer = 43;")
    assert tiny([80]).load().answer == 43

    monkeypatch.setattr(tiny, "cxx_args", lambda self: [*CUDAOpBuilder.cxx_args(self), "-g"])
    assert tiny([80]).load().answer == 43 and len(libraries(tmp_path)) == 4

    (other := tmp_path / "g++").write_text(
        f'#!/bin/sh\n[ "$1" = --version ] && echo other\nexec {shutil.which("c++")} "$@"'
    )
    other.chmod(0o755)
    monkeypatch.setenv("CXX", str(other))
    assert tiny([80]).load().answer == 43 and len(libraries(tmp_path)) == 5


def test_an_op_is_rebuilt_only_for_the_headers_that_it_includes(tiny, tmp_path):
    folder = tmp_path / "my ops: here"
    (folder / "answer.h").write_text('#include "inner.h"')
    (folder / "inner.h").write_text('#include "answer.h"')
    before = tiny([80])._fingerprint()
    (folder / "unused.h").write_text("// new")
    assert tiny([80])._fingerprint() == before
    (folder / "inner.h").write_text("// changed")
    assert tiny([80])._fingerprint() != before


@pytest.mark.parametrize("builder", ALL_OPS)
def test_an_op_includes_nothing_from_another_ops_folder(builder):
    own = CSRC / builder.FOLDER
    shared = {CSRC / "common", *(CSRC / "common").glob("*/"), *own.parents}
    assert {path.parent for path in builder([90])._files()} - shared == {own}


def test_a_folder_with_bindings_is_an_op(tmp_path, monkeypatch):
    for folder, name in (("attention", "kv_cache"), ("gemm/new_sm90", "new_gemm")):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "bindings.cpp").write_text(f"PYBIND11_MODULE({name}, module) {{}}")
    monkeypatch.setattr("narrowcast.op_builder.builder.CSRC", tmp_path)
    found = runpy.run_path(ROOT / "op_builder/all_ops.py", run_name="narrowcast.op_builder.copy")["ALL_OPS"]
    assert {op.__name__: op([80, 90])._targets() for op in found} == {
        "KVCacheBuilder": [80, 90],
        "NewGemmBuilder": [90],
    }


def test_cuda_and_python_list_the_same_formats():
    assert sorted(format_types()) == sorted(FORMATS)


@needs_nvcc
def test_an_op_built_ahead_of_time_serves_each_of_its_gpus_without_nvcc(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("narrowcast.cli.build.ALL_OPS", (tiny, Fp8GemmBuilder))
    assert main(["build", "--arch", "8.0", "8.9", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (
        printed["tiny"] == {"built": str(*libraries(tmp_path))} and "sm_90" in printed["fp8_gemm"]["skipped"]
    )
    assert tiny([89]).load().answer == 42 and len(libraries(tmp_path)) == 1

    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert tiny([80]).load().answer == 42 and [tiny([sm]).is_compatible() for sm in (89, 90)] == [True, False]
    assert main(["build", "--arch", "9.0"]) == 1 and "Install the CUDA toolkit" in capsys.readouterr().out

    monkeypatch.setattr(
        "narrowcast.op_builder.builder.PREBUILT", (tmp_path / "my cache").rename(tmp_path / "wheel")
    )
    assert tiny([80]).load().answer == 42


@needs_nvcc
def test_a_compile_error_is_shown_and_nothing_is_cached(tiny, tmp_path):
    next(tmp_path.glob("*/answer.h")).write_text("#error a mistake of mine")
    with pytest.raises(BuildError, match="a mistake of mine"):
        tiny([80]).load()
    assert not libraries(tmp_path)


@pytest.mark.parametrize("builder", ALL_OPS)
def test_a_missing_nvcc_says_what_to_install(builder, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("NARROWCAST_CACHE_DIR", str(tmp_path))
    assert not builder([90]).is_compatible()
    with pytest.raises(BuildError, match="Install the CUDA toolkit"):
        builder([90]).load()


@needs_nvcc
def test_an_op_is_incompatible_with_a_gpu_that_it_cannot_use():
    assert [Fp8GemmBuilder([sm]).is_compatible() for sm in (89, 90, 100)] == [False, True, False]
    with pytest.raises(BuildError, match="sm_80 or newer, and this one is sm_75"):
        QuantizerBuilder([75]).load()


def test_an_nvcc_of_a_later_major_release_than_the_driver_is_named(tmp_path, monkeypatch, capsys):
    (tmp_path / "bin").mkdir()
    (nvcc := tmp_path / "bin/nvcc").write_text("#!/bin/sh\necho 'Cuda compilation tools, release 13.2'")
    nvcc.chmod(0o755)
    for name in ("CUDA_HOME", "NARROWCAST_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.setattr("narrowcast.op_builder.toolchain.driver_release", lambda: (13, 0))
    assert QuantizerBuilder().is_compatible()

    monkeypatch.setattr("narrowcast.op_builder.toolchain.driver_release", lambda: (12, 9))
    complaint = "release 13.2, but the driver runs CUDA only up to 12.9"
    with pytest.raises(BuildError, match=complaint):
        QuantizerBuilder().load()
    for command in ("doctor", "build"):
        assert main([command]) == 1 and complaint in capsys.readouterr().out
    assert QuantizerBuilder([90]).is_compatible()  # for another machine


@pytest.mark.gpu
def test_the_driver_runs_pytorchs_cuda():
    assert driver_release()[0] >= int(torch.version.cuda.partition(".")[0])
