import gc
import os
import sys

import pytest
import torch

from narrowcast import ops
from narrowcast.op_builder.builder import CUDAOpBuilder
from narrowcast.op_builder.cache import cache_directory
from narrowcast.ops import runtime


def pytest_addoption(parser):
    parser.addoption("--sm80-ptx", action="store_true", help="run the code of older cards on a Hopper GPU")


def pytest_configure(config):
    gc.set_threshold(100_000)  # imports and tracing make many objects, and little garbage
    os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")  # or fla's kernels would round fp32 oracles to TF32
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or each of TRL's trainers would report to the Hub
    if config.getoption("sm80_ptx"):
        patch, nvcc_args = pytest.MonkeyPatch(), CUDAOpBuilder.nvcc_args

        def for_sm80(builder):
            flags = [flag for flag in nvcc_args(builder) if not flag.startswith("-gencode")]
            return [*flags, "-gencode=arch=compute_80,code=compute_80"]

        patch.setattr(CUDAOpBuilder, "nvcc_args", for_sm80)
        is_hopper = runtime.is_hopper
        for name, module in list(sys.modules.items()):  # some have imported it by its name
            if name.startswith("narrowcast.") and vars(module).get("is_hopper") is is_hopper:
                patch.setattr(module, "is_hopper", lambda device: False)
        patch.setenv("NARROWCAST_CACHE_DIR", str(cache_directory() / "sm80-ptx"))
        config.add_cleanup(patch.undo)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that has been imported


def pytest_runtest_setup(item):
    marks = {mark.name for mark in item.iter_markers()}
    if marks & {"gpu", "hopper", "large"} and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if "hopper" in marks and not runtime.is_hopper(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")
    if "large" in marks and torch.cuda.get_device_properties().total_memory < 40e9:
        pytest.skip("needs 40 GB of GPU memory")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", request.param)
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def hopper_or_cpu(request, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", request.param)
    return request.param


@pytest.fixture(autouse=True)
def seeded_and_without_device_errors():
    torch.manual_seed(0)
    yield
    ops.check_errors()
