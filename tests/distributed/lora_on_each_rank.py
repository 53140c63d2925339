"""LoRA under the deepspeed launcher, given a folder that holds a tiny model.

scripts_on_each_rank.py calls `main`. As a script, this resumes from the universal checkpoints of that run.
"""

import os
import sys
import warnings
from pathlib import Path

import deepspeed
import peft
import pytest
import torch
from deepspeed.runtime.rollout.base import RolloutRequest, SamplingConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import narrowcast
from narrowcast.integrations.gradient_checkpointing import checkpoint
from narrowcast.integrations.transformers import stock_generate
from narrowcast.ops.runtime import is_hopper
from support import PoolOnCpu, assert_needs_every_rank, finish_rank, relative_error

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = deepspeed.get_accelerator().device_name(RANK)
STEPS, ROWS, RATE = 4, 4, 0.005  # a step takes all the rows, in micro-batches of one
TOKENS = torch.randint(3, 128, (ROWS, 24), generator=torch.Generator().manual_seed(0))
BLOCK = {"narrowcast": {"weights": "fp6", "rules": {r"re:.*\.experts\.down_proj": {"weights": "fp8"}}}}
BF16_ROUNDING = 2**-8
if DEVICE.startswith("cpu"):
    checkpoint.GraphPool = PoolOnCpu


def config_of(stage):
    sharded = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0} if stage == 3 else {}
    return BLOCK | {
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000, **sharded},
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": ROWS // RANKS,
        "gradient_clipping": 0.0,
    }


def adapted_model(folder, config, seed=0, modules=("q_proj", "o_proj"), r=8):
    lora = peft.LoraConfig(
        r=r,
        lora_alpha=16,
        target_modules=list(modules),
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        task_type="CAUSAL_LM",
    )
    model = narrowcast.from_pretrained(folder / "model", config)
    torch.manual_seed(seed)
    return narrowcast.get_peft_model(model, lora).train()


def adam(model):
    return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], RATE)


def loss_on(model, row):
    tokens = row[None].to(DEVICE)
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def train_without_deepspeed(folder, as_at_stage_0=False, **options):
    """The losses, and the first step's gradients: Adam would hide a wrong scale of them."""
    model = adapted_model(folder, BLOCK, **options).to(DEVICE)
    optimizer, losses, gradients = adam(model), [], {}
    if as_at_stage_0:  # DeepSpeed makes Adam's state by a step on zeros, which its bias correction counts
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
    for _ in range(STEPS):
        loss = torch.stack([loss_on(model, row) for row in TOKENS]).mean()
        loss.backward()
        gradients = gradients or {n: p.grad for n, p in model.named_parameters() if p.requires_grad}
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[0] - losses[-1] > 10 * BF16_ROUNDING * losses[0], losses  # or agreeing would mean little
    return losses, gradients


def start_engine(folder, stage, seed=0, **settings):
    model = adapted_model(folder, config := config_of(stage) | settings, seed)
    model.gradient_checkpointing_enable({"use_reentrant": stage % 2 == 0})
    return narrowcast.initialize(model=model, optimizer=adam(model), config=config)[0]


def step(engine, expected_gradients=None):
    total = torch.zeros((), device=DEVICE)
    for row in TOKENS[RANK::RANKS]:
        loss = loss_on(engine, row)
        engine.backward(loss)
        if expected_gradients and engine.is_gradient_accumulation_boundary():
            check_gradients(engine, expected_gradients)
        engine.step()
        total += loss.detach() / ROWS
    deepspeed.comm.all_reduce(total)
    return total.item()


def check_gradients(engine, expected):
    full = [deepspeed.utils.safe_get_full_grad(engine.module.get_parameter(name)) for name in expected]
    given, wanted = (torch.cat([g.flatten() for g in side]) for side in (full, expected.values()))
    assert relative_error(given, wanted) < 4 * BF16_ROUNDING  # adapters in bf16, against ones in fp32


def rollouts_come_from_the_weights_being_trained(engine):
    """Each rank has prompts and lengths of its own."""
    tokens, mask = TOKENS[RANK : RANK + 2, :6].to(DEVICE), torch.ones(2, 6, dtype=torch.int64, device=DEVICE)
    mask[0, :2] = 0
    rollout, sampling = narrowcast.Rollout(engine), SamplingConfig(3 + RANK, 0.7, n_samples_per_prompt=2)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "narrowcast")
        none = rollout.generate(RolloutRequest(tokens[:0], mask[:0]), sampling).input_ids
        batch = rollout.generate(RolloutRequest(tokens, mask), sampling)
    assert (none.shape, none.dtype) == ((0, 6), tokens.dtype)
    assert engine.generator._engine is None  # which held the pool
    assert torch.equal(batch.input_ids[:, :6], tokens.repeat_interleave(2, 0))
    assert batch.response_start_idx.tolist() == [6] * 4 and all(m.training for m in engine.modules())
    assert all(p.numel() == 0 for p in engine.parameters() if hasattr(p, "ds_id"))
    positions = (batch.attention_mask.cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        logits = engine(batch.input_ids, batch.attention_mask, position_ids=positions, use_cache=False).logits
    expected = (logits[:, 5:-1].float() / 0.7).log_softmax(-1).gather(2, batch.input_ids[:, 6:, None])[..., 0]
    assert (rollout.logprobs - expected)[batch.attention_mask[:, 6:].bool()].abs().median() < 0.05


def an_inference_engine_follows_the_training(engine, stage):
    """The steps after this, and those of a resumed engine that never had one, must agree."""
    rollouts_come_from_the_weights_being_trained(engine)
    inference = narrowcast.init_inference(engine.module, config_of(stage))
    loss = loss_on(inference, TOKENS[0])
    assert inference.generate(TOKENS[:1, :4].to(DEVICE), min_new_tokens=2, max_new_tokens=2).shape == (1, 6)
    assert not loss.requires_grad and all(module.training for module in engine.modules())
    with torch.no_grad():
        assert loss == loss_on(engine, TOKENS[0])
    with pytest.raises(RuntimeError, match="has no optimizer"):
        inference.step()


def adapters_on_the_experts_alone_train_under_zero_3(folder):
    """The first layer's experts then have an input that needs no gradient."""
    expected, gradients = train_without_deepspeed(folder, modules=())
    for checkpointing in (False, True):
        model = adapted_model(folder, config_of(3), modules=())
        if checkpointing:
            model.gradient_checkpointing_enable()
        engine, *_ = narrowcast.initialize(model=model, optimizer=adam(model), config=config_of(3))
        losses = [step(engine, gradients), *(step(engine) for _ in range(STEPS - 1))]
        assert losses == pytest.approx(expected, rel=BF16_ROUNDING)


def pefts_save_pretrained_writes_a_large_adapter_whole_under_zero_3(folder):
    """With DeepSpeed's own threshold, so the factors on the experts are sharded and the others are not."""
    config = config_of(3) | {"zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000}}
    model = adapted_model(folder, config, r=512)
    engine, *_ = narrowcast.initialize(model=model, optimizer=adam(model), config=config)
    step(engine)
    factors = {name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad}
    assert {p.ds_numel > 100_000 for p in factors.values()} == {False, True}
    with deepspeed.zero.GatheredParameters(list(factors.values())):
        expected = {name: p.detach().cpu().clone() for name, p in factors.items()}
        if RANK == 0:
            model.save_pretrained(folder / "gathered")
    model.save_pretrained(folder / "plain")
    model.save_pretrained(folder / "empty", is_main_process=RANK == 0, state_dict=model.state_dict())
    state = engine._zero3_consolidated_16bit_state_dict()  # as accelerate saves
    model.save_pretrained(folder / "given", is_main_process=RANK == 0, state_dict=state)
    deepspeed.comm.barrier()
    for name in ("gathered", "plain", "empty", "given"):
        saved = load_file(folder / name / "adapter_model.safetensors")
        torch.testing.assert_close(saved, expected, rtol=0, atol=0)
    if RANKS > 1:
        assert_needs_every_rank(lambda: model.save_pretrained(folder / "alone"))
        assert not (folder / "alone").exists()
        with pytest.raises((OSError, ValueError), match="rank 0 could not write" if RANK else "not a file"):
            model.save_pretrained(folder / "model/config.json")

    again = narrowcast.load_adapter(narrowcast.from_pretrained(folder / "model", config), folder / "plain")
    with torch.no_grad():
        assert loss_on(narrowcast.init_inference(again, config), TOKENS[0]) == loss_on(engine, TOKENS[0])


def a_universal_checkpoint_resumes_on_another_number_of_ranks(folder, stage):
    universal = {"checkpoint": {"load_universal": True}}
    engine = start_engine(folder, stage, seed=1, **universal)
    engine.load_checkpoint(folder / f"stage{stage}")
    expected, _ = train_without_deepspeed(folder)
    assert [step(engine) for _ in range(STEPS - 2)] == pytest.approx(expected[2:], rel=BF16_ROUNDING)
    other = start_engine(folder, stage, narrowcast={"weights": "fp6_e2m3"}, **universal)
    with pytest.raises(ValueError, match=r"saved as fp6_e3m2.*the model holds fp6_e2m3.*use the config"):
        other.load_checkpoint(folder / f"stage{stage}")


def a_stage_gives_the_single_process_losses_and_resumes(folder, stage, expected, gradients):
    engine = start_engine(folder, stage)
    losses = [step(engine, gradients), step(engine)]
    engine.save_checkpoint(folder / f"stage{stage}", exclude_frozen_parameters=stage % 2 == 0)
    an_inference_engine_follows_the_training(engine, stage)
    losses += [step(engine) for _ in range(STEPS - 2)]
    assert losses == pytest.approx(expected, rel=BF16_ROUNDING), stage
    pool = engine.module.get_base_model().model.layers[0]._gradient_checkpointing_func._pool
    can_capture = DEVICE.startswith("cpu") or is_hopper(torch.device(DEVICE))
    assert bool(pool) == (stage < 3) or not can_capture, stage

    resumed = start_engine(folder, stage, seed=1)
    resumed.load_checkpoint(folder / f"stage{stage}", load_module_strict=stage % 2 == 1)
    assert [step(resumed) for _ in range(STEPS - 2)] == losses[2:], stage


def run_trainer(folder, name, resume=None):
    config = config_of(3) | {"gradient_accumulation_steps": "auto"}
    arguments = TrainingArguments(
        folder / name,
        deepspeed=config,
        **{"max_steps": STEPS, "save_steps": 2, "logging_steps": 1, "disable_tqdm": True, "max_grad_norm": 0},
        **{"per_device_train_batch_size": 1, "gradient_accumulation_steps": ROWS // RANKS},
        **{"learning_rate": RATE, "lr_scheduler_type": "constant", "optim": "adamw_torch"},
        **{"gradient_checkpointing": True, "bf16": True, "use_cpu": DEVICE == "cpu"},
    )
    model = adapted_model(folder, config, seed=0 if resume is None else 1)
    model.add_adapter("frozen", peft.LoraConfig(target_modules=["k_proj"], inference_mode=True))
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS])
    trainer.train(resume_from_checkpoint=resume)
    assert trainer.deepspeed.zero_optimization_stage() == 3 and trainer.deepspeed.world_size == RANKS
    deepspeed.comm.barrier()
    return trainer, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def the_trainer_saves_an_adapter_and_resumes_under_zero_3(folder, expected):
    _, losses = run_trainer(folder, "whole")
    assert losses == pytest.approx(expected, rel=BF16_ROUNDING)
    trainer, resumed_losses = run_trainer(folder, "resumed", str(folder / "whole/checkpoint-2"))
    assert resumed_losses == losses
    saved = [folder / name / f"checkpoint-{STEPS}" for name in ("whole", "resumed")]
    torch.testing.assert_close(*(load_file(f / "adapter_model.safetensors") for f in saved), rtol=0, atol=0)
    frozen = load_file(saved[0] / "frozen/adapter_model.safetensors")
    assert sorted(tuple(factor.shape) for factor in frozen.values()) == [(8, 64), (8, 64), (32, 8), (32, 8)]
    with pytest.raises(NotImplementedError, match="save the adapter"):
        trainer.model.merge_and_unload()
    trainer.deepspeed.eval()
    with torch.no_grad():
        return loss_on(trainer.deepspeed, TOKENS[0]).item()


def a_saved_adapter_loads_into_a_sharded_model_and_a_stock_one(folder, loss):
    saved, config = folder / f"whole/checkpoint-{STEPS}", config_of(3)
    model = narrowcast.load_adapter(narrowcast.from_pretrained(folder / "model", config), saved)
    engine = narrowcast.init_inference(model, config)
    assert loss_on(engine, TOKENS[0]).item() == loss

    whole = narrowcast.load_adapter(narrowcast.from_pretrained(folder / "model", BLOCK), saved)
    for parameter in whole.to(DEVICE).parameters():
        if parameter.dtype == torch.float32:  # as DeepSpeed casts: not the buffers
            parameter.data = parameter.data.bfloat16()
    prompt = {"input_ids": TOKENS[None, RANK, :4].to(DEVICE), "max_new_tokens": 3}
    assert torch.equal(engine.generate(**prompt), stock_generate()(whole.generate)(**prompt))

    unset_hf_deepspeed_config()  # or the stock model would be sharded
    stock = AutoModelForCausalLM.from_pretrained(folder / "model").to(DEVICE)
    untrained = loss_on(stock, TOKENS[0])
    stock = peft.PeftModel.from_pretrained(stock, saved, strict_adapter_check="error")
    assert untrained - loss_on(stock, TOKENS[0]) > 0.8 * (untrained - loss)


def main(folder):
    a_stage_gives_the_single_process_losses_and_resumes(folder, 0, *train_without_deepspeed(folder, True))
    expected, gradients = train_without_deepspeed(folder)
    for stage in (1, 2, 3):
        a_stage_gives_the_single_process_losses_and_resumes(folder, stage, expected, gradients)
    adapters_on_the_experts_alone_train_under_zero_3(folder)
    pefts_save_pretrained_writes_a_large_adapter_whole_under_zero_3(folder)
    loss = the_trainer_saves_an_adapter_and_resumes_under_zero_3(folder, expected)
    a_saved_adapter_loads_into_a_sharded_model_and_a_stock_one(folder, loss)


if __name__ == "__main__":
    folder = Path(sys.argv[-1])
    deepspeed.init_distributed()
    for stage in (1, 2, 3):
        a_universal_checkpoint_resumes_on_another_number_of_ranks(folder, stage)
    finish_rank(folder, RANK)
