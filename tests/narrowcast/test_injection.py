from functools import partial

import pytest
import torch

import narrowcast
from support import tiny_model


def test_saving_is_refused_before_anything_is_written(tmp_path):
    model = tiny_model()
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8"}})
    for part in (model, model.model):
        with pytest.raises(NotImplementedError, match="Keep the original checkpoint"):
            part.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_static_cache_generates_the_same_tokens(device):
    model = tiny_model(dtype=torch.float32).to(device)
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8"}})
    generate = partial(model.generate, torch.tensor([[5, 6, 7]], device=device), max_new_tokens=4)
    assert torch.equal(generate(cache_implementation="static"), generate())


def test_a_scheduler_that_counts_on_a_quantized_parameter_group_is_refused():
    model = torch.nn.Linear(16, 16)
    optimizer = torch.optim.SGD([{"params": model.weight}, {"params": model.bias}])
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    config = {"narrowcast": {"weights": "fp8", "training": "frozen"}}
    with pytest.raises(ValueError, match="inject before making the optimizer"):
        narrowcast.initialize(model=model, optimizer=optimizer, config=config)
