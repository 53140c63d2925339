import pytest
import torch

from tests.distributed.test_launcher import launch


def test_split_models_equal_one_process_and_a_failing_rank_ends_the_job(device, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < 4:
        pytest.skip("needs four GPUs")
    errors = launch(4, "tests/distributed/parallel_on_each_rank.py", "--then-fail", tmp_path, fails=True)
    assert len(list(tmp_path.glob("*.done"))) == 4, errors[-8000:]
    assert "ZeroDivisionError: on the last rank alone" in errors
