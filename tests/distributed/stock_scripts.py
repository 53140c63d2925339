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
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

ON_CPU = deepspeed.get_accelerator().device_name() == "cpu"
STEPS, RATE = 2, 0.005
TOKENS = torch.randint(3, 128, (2, 12), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]
ARGUMENTS = {"max_steps": STEPS, "save_steps": 1, "logging_steps": 1, "disable_tqdm": True, "use_cpu": ON_CPU}
ARGUMENTS |= {"per_device_train_batch_size": 1, "learning_rate": RATE, "max_grad_norm": 0.0, "bf16": True}


def forget_the_last_config():
    AcceleratorState._reset_state()
    unset_hf_deepspeed_config()


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder / "one_layer")


def lora_config():
    return peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, lora_config())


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


def with_accelerate(make_model, config, output, resume=None):
    forget_the_last_config()
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
    model, losses = make_model().train(), []
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], RATE)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    engine, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    if resume:
        accelerator.load_state(resume)
        losses = json.loads(Path(resume, f"losses{accelerator.process_index}.json").read_text())
    while len(losses) < STEPS:
        row = TOKENS[None, accelerator.process_index].to(accelerator.device)
        accelerator.backward(loss := engine(input_ids=row, labels=row).loss)
        scheduler.step()
        losses.append(loss.item())
        if len(losses) == 1:
            accelerator.save_state(checkpoint := output / "checkpoint-1")
            (checkpoint / f"losses{accelerator.process_index}.json").write_text(json.dumps(losses))
    return model, losses


def with_the_trainer(make_model, config, output, loads_first=False, resume=None):
    forget_the_last_config()
    model = make_model() if loads_first else None
    arguments = TrainingArguments(output, deepspeed=config, **ARGUMENTS)
    return train(Trainer(model or make_model(), arguments, train_dataset=ROWS), resume)


def with_trl(method, model, config, output, resume=None, lora=True, **settings):
    """`model` may be a folder, which TRL then loads."""
    import trl
    from datasets import Dataset

    forget_the_last_config()
    config = config | {"train_micro_batch_size_per_gpu": "auto"}
    # All steps lie in one epoch, since GRPO shuffles a later one differently after resuming.
    rows = [{"prompt": f"w{i} w6 w7", "chosen": " w8 w9", "rejected": " w20 w21"} for i in range(3, 7)]
    settings["gradient_checkpointing"], extra = method == "SFT", {}
    if method == "SFT":
        rows = [{"text": row["prompt"] + row["chosen"]} for row in rows]
    if method == "GRPO":
        settings |= {
            "num_generations": 2,
            "per_device_train_batch_size": 2,
            "max_completion_length": 2,
            "beta": 0.1,
        }
        extra["reward_funcs"] = lambda completion_ids, **_: [sum(ids) / 100 for ids in completion_ids]
    if isinstance(model, Path):
        model, settings["model_init_kwargs"] = str(model), {"dtype": "bfloat16"}
    arguments = getattr(trl, f"{method}Config")(str(output), deepspeed=config, **ARGUMENTS | settings)
    tokenizer = AutoTokenizer.from_pretrained(output.parent / "one_layer", pad_token="w0", eos_token="w2")
    extra |= {"processing_class": tokenizer, "peft_config": lora_config() if lora else None}
    torch.manual_seed(0)
    trainer = getattr(trl, f"{method}Trainer")(
        model, args=arguments, train_dataset=Dataset.from_list(rows), **extra
    )
    return train(trainer, resume)


def train(trainer, resume):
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
