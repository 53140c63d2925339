"""Checks of the engines' configs, dtypes and files, which on_each_rank.py makes in its launch."""

import argparse
import base64
import json
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import deepspeed
import peft
import pytest
import torch
from deepspeed.ops.op_builder import AsyncIOBuilder
from torch import nn
from transformers import AutoModelForCausalLM

import narrowcast
from support import assert_needs_every_rank, assert_unchanged, snapshot, tiny_model

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = deepspeed.get_accelerator().device_name(RANK)
FP8 = {"bf16": {"enabled": True}, "narrowcast": {"weights": "fp8"}, "train_micro_batch_size_per_gpu": 1}
ADAM = {"optimizer": {"type": "Adam", "params": {"torch_adam": True}}}
TOKENS = torch.arange(3, 20, device=DEVICE)[None]


def zero(stage, **settings):
    return {"zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000, **settings}}


def what_deepspeed_would_refuse_is_refused_before_the_model_changes():
    model, config = tiny_model(), FP8 | {"narrowcast": {"weights": "fp8", "training": "frozen"}}
    before = snapshot(model)
    for wrong, complaint in [
        (zero(3, offload_params={}), "offload_params"),
        ({"tensor_parallel": {"size": 2}}, "size"),
        ({"train_batch_size": 3, "gradient_accumulation_steps": 2}, "train_batch_size"),
        ({"fp16": {"enabled": True}}, "simultaneously"),
        ({"optimizer": {"type": "AdamW."}}, "did you mean 'adamw'"),
        ({"optimizer": {"params": {}}}, "optimizer.type is None"),
        (zero(2), "needs an optimizer"),
        ({"expert_parallel": {"enabled": True, "autoep_size": 7}, "narrowcast": {"training": "fp8"}}, "7"),
    ]:
        with pytest.raises(ValueError, match=f"(?s)DeepSpeed cannot use.*{complaint}"):
            narrowcast.initialize(model=model, config=config | wrong)
    text = base64.urlsafe_b64encode(json.dumps(config).encode()).decode()
    arguments = argparse.Namespace(deepspeed_config=text, local_rank=RANK)
    with pytest.raises(ValueError, match="two different configs"):
        narrowcast.initialize(arguments, model, config=config | zero(3))
    assert_unchanged(model, before)
    assert narrowcast.initialize(arguments, model)[0].config == config


def an_fp32_router_that_is_not_trained_stays_fp32(folder):
    sizes = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 32, "moe_layer_start_index": 0}
    model = tiny_model("ernie4_5_moe", torch.float32, **sizes)
    model.model.layers[0].mlp.gate.weight.data.normal_()
    model.save_pretrained(folder / "fp32")  # on rank 0 alone
    deepspeed.comm.barrier()
    AutoModelForCausalLM.from_pretrained(folder / "fp32", dtype=torch.bfloat16).save_pretrained(folder)
    deepspeed.comm.barrier()
    alone = narrowcast.from_pretrained(folder, FP8).to(DEVICE)
    expected = alone.model.layers[0].mlp.gate.weight
    assert not torch.equal(expected, expected.bfloat16().float())

    def check(engine, model):
        assert torch.equal(engine(TOKENS).logits, alone(TOKENS).logits)
        with deepspeed.zero.GatheredParameters([router := model.model.layers[0].mlp.gate.weight]):
            torch.testing.assert_close(router.to(DEVICE), expected, rtol=0, atol=0)

    for stage in ({}, zero(3), zero(3, offload_param={"device": "cpu"})):
        for model in (
            AutoModelForCausalLM.from_pretrained(folder),
            narrowcast.from_pretrained(folder, FP8 | stage),
        ):
            check(narrowcast.init_inference(model, FP8 | stage), model)
    for stage in (zero(0), zero(2), zero(3, offload_param={"device": "cpu"})):
        model = narrowcast.from_pretrained(folder, FP8 | stage)
        adapted = narrowcast.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
        engine, *_ = narrowcast.initialize(model=adapted, config=FP8 | stage | ADAM)
        with torch.no_grad():
            check(engine, model)
        engine.backward(before := engine(TOKENS, labels=TOKENS).loss)
        engine.step()
        assert engine(TOKENS, labels=TOKENS).loss < before


def an_inference_engine_saves_and_loads(folder):
    saved, other = (narrowcast.init_inference(tiny_model(initializer_range=r), FP8) for r in (0.1, 0.2))
    saved.save_checkpoint(folder)
    other.load_checkpoint(folder)
    assert torch.equal(other(TOKENS).logits, saved(TOKENS).logits)
    if RANKS > 1:
        assert_needs_every_rank(lambda: saved.save_checkpoint(folder))
    with pytest.raises(RuntimeError, match="save_pretrained"):
        narrowcast.init_inference(tiny_model(), FP8 | zero(3)).save_checkpoint(folder)


def an_engine_without_a_block_is_deepspeeds_own(folder):
    path = folder / f"beside_narrowcast_{RANK}.json"
    path.write_text(json.dumps({"bf16": {"enabled": True}, "train_micro_batch_size_per_gpu": 1}))
    engine, *_ = deepspeed.initialize(model=nn.Linear(4, 4), config=str(path))
    assert type(engine.optimizer).__name__ == "BF16_Optimizer"  # of which ours would have none


def a_plain_optimizer_goes_on_after_inference():
    def losses(with_inference):
        model = tiny_model(attention_dropout=0.1).to(DEVICE)
        narrowcast.inject(model, FP8)
        model = narrowcast.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).train()
        optimizer, result = torch.optim.Adam(model.parameters(), 0.01), []
        for step in range(3):
            if with_inference and step == 1:
                engine = narrowcast.init_inference(model, FP8)
                assert torch.equal(engine(TOKENS).logits, engine(TOKENS).logits)  # so there was no dropout
            torch.manual_seed(step)
            (loss := model(TOKENS, labels=TOKENS).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            result.append(loss.item())
        return result

    assert losses(with_inference=True) == losses(with_inference=False)


class PlainFiles:
    """Stands in for DeepSpeed's handle on libaio, whose build takes minutes."""

    def __init__(self, **settings):
        self.pending = 0

    def async_pread(self, buffer, path, offset):
        with open(path, "rb") as file:
            file.readinto(buffer.numpy())
        self.pending += 1
        return 0

    def async_pwrite(self, buffer, path, offset):
        Path(path).write_bytes(buffer.numpy())
        self.pending += 1
        return 0

    def wait(self):
        done, self.pending = self.pending, 0
        return done

    def new_cpu_locked_tensor(self, count, like):
        return like.new_empty(count)

    def is_pinned(self, buffer):
        return True


def models_with_one_nvme_path_keep_their_own_files(folder):
    config = FP8 | zero(3, offload_param={"device": "nvme", "nvme_path": str(folder), "buffer_size": 1000})
    x, running = torch.ones(1, 2048, dtype=torch.bfloat16, device=DEVICE), []
    with (
        mock.patch.object(AsyncIOBuilder, "is_compatible", return_value=True),
        mock.patch.object(AsyncIOBuilder, "load", return_value=SimpleNamespace(aio_handle=PlainFiles)),
    ):
        for seed in range(2):
            torch.manual_seed(seed)
            engine = narrowcast.init_inference(nn.Sequential(nn.Linear(2048, 1024)), config)
            running.append((engine, engine(x)))
    deepspeed.comm.barrier()
    assert len(list(folder.glob("**/*.swp"))) == 2 * RANKS
    assert all(torch.equal(engine(x), first) for engine, first in running)


def main(folder):
    what_deepspeed_would_refuse_is_refused_before_the_model_changes()
    an_fp32_router_that_is_not_trained_stays_fp32(folder / "ernie")
    an_inference_engine_saves_and_loads(folder / "inference")
    an_engine_without_a_block_is_deepspeeds_own(folder)
    a_plain_optimizer_goes_on_after_inference()
    models_with_one_nvme_path_keep_their_own_files(folder / "nvme")
