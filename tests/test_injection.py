import sys
from functools import partial

import pytest
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments

import narrowcast
from support import assert_unchanged, snapshot, tiny_model


def test_a_block_without_a_format_is_for_a_model_that_is_quantized_already():
    model = tiny_model()
    with pytest.raises(ValueError, match="names no format"):
        narrowcast.inject(model, {"narrowcast": {}})
    report = narrowcast.inject(model, {"narrowcast": {"weights": "fp6"}})
    assert narrowcast.inject(model, {"narrowcast": {}}) == report
    with pytest.raises(ValueError, match="Add adapters"):
        narrowcast.initialize(model=model, config={"narrowcast": {}, "optimizer": {"type": "Adam"}})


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


def test_what_needs_a_launcher_says_so_and_changes_nothing(tmp_path, monkeypatch):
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


def trainer_of(model, folder, **given):
    rows = [{"input_ids": torch.arange(3, 12), "labels": torch.arange(3, 12)}] * 2
    settings = {"max_steps": 1, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True} | given
    return Trainer(model, TrainingArguments(folder, **settings), train_dataset=rows, eval_dataset=rows)


def test_the_trainer_evaluates_a_quantized_model_without_adapters_but_does_not_train_it(tmp_path):
    model = tiny_model().train()
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8"}})
    before, trainer = snapshot(model), trainer_of(model, tmp_path)
    assert trainer.evaluate()["eval_loss"] > 0
    with pytest.raises(ValueError, match=r'get_peft_model.*"training": "fp8".*"training": "frozen"'):
        trainer.train()
    assert_unchanged(model, before)

    x = torch.randn(1, 4, 64, dtype=torch.bfloat16, requires_grad=True)
    model.train()(inputs_embeds=x).logits.sum().backward()
    assert x.grad.any()


@pytest.mark.parametrize("way_out", ["adapters", "frozen"])
def test_the_trainer_trains_a_quantized_model_when_that_is_meant(tmp_path, way_out):
    model = tiny_model(dtype=torch.float32)
    training = {"training": "frozen"} if way_out == "frozen" else {}
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8", **training}})
    if way_out == "adapters":
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
    before = {p: p.detach().clone() for p in model.parameters() if p.requires_grad}
    trainer_of(model, tmp_path).train()
    assert any(not torch.equal(*pair) for pair in before.items())


@pytest.mark.parametrize("together", [True, False])
def test_accelerate_does_not_train_a_quantized_model_without_adapters(together):
    model, student, accelerator = tiny_model(), torch.nn.Linear(4, 4), Accelerator(cpu=True)
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8"}})
    if not together:  # a teacher is fine
        accelerator.prepare(model, student, torch.optim.SGD(student.parameters()))
    with pytest.raises(ValueError, match="Add adapters"):
        accelerator.prepare(*[model] * together, torch.optim.SGD(model.parameters()))


@pytest.mark.parametrize("block", [{"training": "fp8"}, {"weights": "fp8", "training": "frozen"}], ids=str)
def test_without_deepspeed_the_trainer_resumes_and_keeps_its_best_model_with_every_weight(
    block, tmp_path, monkeypatch
):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")

    def trained(name, resume=None, **settings):
        model = tiny_model(dtype=torch.float32, num_hidden_layers=1)
        narrowcast.inject(model, {"narrowcast": block})
        steps = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "learning_rate": 0.01}
        trainer_of(model, tmp_path / name, **steps | settings).train(resume)
        return model

    whole = snapshot(trained("whole"))
    assert_unchanged(trained("resumed", str(tmp_path / "whole/checkpoint-1")), whole)
    first_is_best = {"metric_for_best_model": "loss", "greater_is_better": True, "eval_strategy": "steps"}
    best = trained("best", load_best_model_at_end=True, eval_steps=1, **first_is_best)
    assert_unchanged(best, snapshot(trained("one", max_steps=1)))
