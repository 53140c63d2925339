import pytest
import torch

from narrowcast import ops


def pytest_runtest_setup(item):
    marks = {mark.name for mark in item.iter_markers()}
    if marks & {"gpu", "hopper", "large"} and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if "hopper" in marks and torch.cuda.get_device_capability() != (9, 0):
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
def seeded_and_without_faults():
    torch.manual_seed(0)
    yield
    ops.check_errors()
