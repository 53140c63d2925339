import sys
from functools import partial

import pytest
import torch

import narrowcast
from narrowcast.integrations.transformers import stock_generate
from support import assert_unchanged, snapshot, tiny_model


def test_a_block_without_a_format_is_for_a_model_that_is_quantized_already():
    model = tiny_model()
    with pytest.raises(ValueError, match="names no format"):
        narrowcast.inject(model, {"narrowcast": {}})
    report = narrowcast.inject(model, {"narrowcast": {"weights": "fp6"}})
    assert narrowcast.inject(model, {"narrowcast": {}}) == report
    with pytest.raises(ValueError, match="Add adapters"):
        narrowcast.initialize(model=model, config={"narrowcast": {}, "optimizer": {"type": "Adam"}})


@stock_generate()
def test_a_static_cache_generates_the_same_tokens(device):
    model = tiny_model(dtype=torch.float32).to(device)
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8"}})
    generate = partial(model.generate, torch.tensor([[5, 6, 7]], device=device), max_new_tokens=4)
    assert torch.equal(generate(cache_implementation="static"), generate())


def test_a_scheduler_that_counts_on_a_quantized_parameter_group_is_refused(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    model = torch.nn.Linear(16, 16)
    optimizer = torch.optim.SGD([{"params": model.weight}, {"params": model.bias}])
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    config = {"narrowcast": {"weights": "fp8", "training": "frozen"}}
    before = snapshot(model)
    with pytest.raises(ValueError, match="inject before making the optimizer"):
        narrowcast.initialize(model=model, optimizer=optimizer, config=config)
    assert_unchanged(model, before)


def test_one_of_several_processes_without_a_rank_is_told_so_and_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    model, config = tiny_model(), {"narrowcast": {"weights": "fp8"}}
    model.save_pretrained(tmp_path)
    before = snapshot(model)
    for start in (
        partial(narrowcast.init_inference, model, config),
        partial(narrowcast.initialize, model=model, config=config),
        partial(narrowcast.from_pretrained, tmp_path, config | {"zero_optimization": {"stage": 3}}),
    ):
        with pytest.raises(RuntimeError, match=r"deepspeed script\.py"):
            start()
    assert_unchanged(model, before)
