"""Ordinary training scripts, which know nothing of narrowcast. Each returns its model and its losses.

As a program, it loads its model before it reads its config, as most do.
"""

import argparse
import json
from pathlib import Path

import deepspeed
import peft
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState
from deepspeed import initialize
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

ON_CPU = deepspeed.get_accelerator().device_name() == "cpu"
STEPS, RATE = 2, 0.005
TOKENS = torch.randint(3, 128, (2, 12), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]


def forget_the_last_config():
    AcceleratorState._reset_state()
    unset_hf_deepspeed_config()


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder / "one_layer")


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))


def with_deepspeed(make_model, config):
    forget_the_last_config()
    model, losses = make_model().train(), []
    engine, *_ = initialize(model=model, optimizer=torch.optim.Adam(model.parameters(), RATE), config=config)
    for _ in range(STEPS):
        row = TOKENS[None, engine.global_rank].to(engine.device)
        engine.backward(loss := engine(input_ids=row, labels=row).loss)
        engine.step()
        losses.append(loss.item())
    return model, losses


def with_accelerate(make_model, config):
    forget_the_last_config()
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
    model, losses = make_model().train(), []
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], RATE)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    engine, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    for _ in range(STEPS):
        row = TOKENS[None, accelerator.process_index].to(accelerator.device)
        accelerator.backward(loss := engine(input_ids=row, labels=row).loss)
        scheduler.step()
        losses.append(loss.item())
    return model, losses


def with_the_trainer(make_model, config, output, loads_first=False, resume=None):
    forget_the_last_config()
    model = make_model() if loads_first else None
    settings = {"max_steps": STEPS, "save_steps": 1, "logging_steps": 1, "disable_tqdm": True}
    settings |= {"per_device_train_batch_size": 1, "learning_rate": RATE, "max_grad_norm": 0.0}
    arguments = TrainingArguments(output, deepspeed=config, bf16=True, use_cpu=ON_CPU, **settings)
    trainer = Trainer(model or make_model(), arguments, train_dataset=ROWS)
    trainer.train(resume_from_checkpoint=resume)
    deepspeed.comm.barrier()
    return trainer.model, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--local_rank", type=int, required=True)
    parser.add_argument("--deepspeed")
    options = parser.parse_args()
    forget_the_last_config()
    model = load(options.folder)
    loaded = sorted({str(parameter.dtype) for parameter in model.parameters()})
    _, losses = with_the_trainer(lambda: with_lora(model), options.deepspeed, options.folder / "program")
    (options.folder / f"program{options.local_rank}.json").write_text(json.dumps([loaded, losses]))
