"""The Trainer and accelerate reach our patches of them."""

from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments

import narrowcast
from support import assert_unchanged, snapshot, tiny_model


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


def test_a_checkpoint_of_the_trainer_is_saved_through_save_model(tmp_path):
    trainer = trainer_of(tiny_model(), tmp_path, save_strategy="steps", save_steps=1)
    with mock.patch.object(Trainer, "save_model", autospec=True, side_effect=Trainer.save_model) as spy:
        trainer.train()
    assert spy.call_count == 1 and (tmp_path / "checkpoint-1/model.safetensors").exists()
