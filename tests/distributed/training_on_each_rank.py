"""Run by test_launcher.py under the deepspeed launcher. A start is slow, so one launch makes many checks."""

import argparse
import copy
import os
import warnings
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import deepspeed
import peft
import pytest
import torch
from deepspeed.moe.layer import MoE
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import narrowcast
from narrowcast.ops.gemm import fp8_train
from support import assert_needs_every_rank, finish_rank, tiny_model

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = deepspeed.get_accelerator().device_name(RANK)
STEPS, ACCUMULATED, RATE = 4, 2, 1e-3
TOKENS = torch.randint(3, 128, (ACCUMULATED, RANKS, 1, 32), generator=torch.Generator().manual_seed(0))
BF16_ROUNDING = 2**-8
FP8, FROZEN = {"training": "fp8"}, {"weights": "fp6", "training": "frozen"}
TORCH_ADAM_ON_HOST = {"zero_force_ds_cpu_optimizer": False}
AUTO_EP = {"expert_parallel": {"enabled": True, "autoep_size": RANKS, "preset_model": "qwen3_moe"}}


def config_of(stage, block=FP8, **zero):
    # Without the threshold, ZeRO-3 would gather a tiny model's parameters once and keep them.
    sizes = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    sizes |= {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": ACCUMULATED,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True, "lr": RATE, "weight_decay": 0.0}},
        "zero_optimization": {"stage": stage, **sizes, **zero},
        "narrowcast": block,
    }


def qwen(**settings):
    """Every token takes every expert, so that rounding cannot change the routing."""
    return tiny_model(num_hidden_layers=1, num_experts_per_tok=4, use_cache=False, **settings).train()


class NativeMoE(nn.Module):
    """Two experts of deepspeed.moe, or with `alone` the same sum over both in plain PyTorch."""

    def __init__(self, alone=False, bias=True):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.lm_head = nn.Embedding(128, 64), nn.Linear(64, 128)
        experts = [
            nn.Sequential(nn.Linear(64, 96, bias), nn.GELU(), nn.Linear(96, 64, bias)) for _ in range(2)
        ]
        gate, self.moe = nn.Linear(64, 2, bias=False), None
        if alone:
            self.gate, self.experts = gate, nn.ModuleList(experts)
        else:
            self.moe = MoE(64, experts[0], 2, RANKS, k=2, drop_tokens=False, top2_2nd_expert_sampling=False)
            self.moe.deepspeed_moe.gate.wg.load_state_dict(gate.state_dict())
            for own, expert in zip(
                self.moe.deepspeed_moe.experts.deepspeed_experts, experts[RANK:], strict=False
            ):
                own.load_state_dict(expert.state_dict())
        self.bfloat16()

    def forward(self, tokens, labels):
        x = self.embedding(tokens)
        if self.moe is None:
            shares = self.gate(x).softmax(-1)
            y = sum(shares[..., [i]] * expert(x) for i, expert in enumerate(self.experts))
        else:
            y = self.moe(x)[0]
        return SimpleNamespace(loss=nn.functional.cross_entropy(self.lm_head(8 * y)[0].float(), labels[0]))


def native_moe_with_adapters(maker, alone=False):
    model = NativeMoE(alone, bias=False)
    narrowcast.inject(model, {"narrowcast": FROZEN})
    model = maker.get_peft_model(model, peft.LoraConfig(lora_alpha=32, target_modules=r".*experts\.\d\.[02]"))
    factors = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for seed, factor in enumerate(factors, 0 if alone else RANK * len(factors)):
        factor.data.normal_(std=0.02, generator=torch.Generator().manual_seed(seed))
    return model.bfloat16()


def single_process_losses(model, block, stage):
    """[steps, ranks], without DeepSpeed: every rank's batches in turn, and Adam on fp32 copies."""
    narrowcast.inject(model.to(DEVICE), {"narrowcast": block})
    masters = {p: p.detach().float() for p in model.parameters() if p.requires_grad}
    optimizer, losses = torch.optim.Adam(masters.values(), RATE), []
    if stage == 0:  # DeepSpeed then makes Adam's state by a step on zeros, which its bias correction counts
        for master in masters.values():
            master.grad = torch.zeros_like(master)
        optimizer.step()
    for _ in range(STEPS):
        each = torch.stack([model(t, labels=t).loss for t in TOKENS.flatten(0, 1).to(DEVICE)])
        for master, gradient in zip(
            masters.values(), torch.autograd.grad(each.mean(), list(masters)), strict=True
        ):
            master.grad = gradient.float()
        optimizer.step()
        for parameter, master in masters.items():
            parameter.data.copy_(master)
        losses.append(each.detach().view(ACCUMULATED, RANKS).mean(0))
    assert (losses[-1] < (1 - 4 * BF16_ROUNDING) * losses[0]).all()  # or standing still would pass
    return torch.stack(losses).cpu()


@cache
def qwens_losses(stage):
    return single_process_losses(qwen(), FP8, stage) if stage < 2 else qwens_losses(1)


def train(engine, steps):
    losses = []
    for _ in range(steps):
        for tokens in TOKENS[:, RANK].to(DEVICE):
            loss = engine(tokens, labels=tokens).loss
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
    return torch.tensor(losses).view(steps, ACCUMULATED).mean(1)


def watching(name):
    return mock.patch.object(fp8_train, name, wraps=getattr(fp8_train, name))


def start(model, config):
    return narrowcast.initialize(model=model, config=copy.deepcopy(config))[0]


def it_gives_the_single_process_losses_and_resumes(make_model, config, expected, weights, folder):
    """`weights` counts those that a rank multiplies by in FP8."""
    engine = start(make_model(), config)
    early = train(engine, 2)
    engine.save_checkpoint(folder)
    with watching("cast_matrices") as cast, watching("weight_gradient") as gradient:
        late = train(engine, STEPS - 2)
    torch.testing.assert_close(torch.cat([early, late]), expected[:, RANK], rtol=BF16_ROUNDING, atol=0)
    assert gradient.call_count == (STEPS - 2) * ACCUMULATED * weights
    keeps = config["zero_optimization"]["stage"] < 3
    assert [call.kwargs["both"] for call in cast.call_args_list] == [keeps] * gradient.call_count

    # A new engine keeps no rounding in its first steps, so this also compares keeping with not keeping.
    model = make_model()
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data.mul_(0.5)
    resumed = start(model, config)
    resumed.load_checkpoint(folder)
    assert torch.equal(train(resumed, STEPS - 2), late)
    return engine


def a_nan_in_one_weights_gemm_skips_the_step(engine):
    def spoil(gradient):
        gradient = gradient.clone()
        gradient[0, 0, 0] = torch.nan
        return gradient

    # The layer's input is cut off, so the NaN can reach DeepSpeed only through the FP8 weight gradient.
    layer, before = engine.module.model.layers[0].self_attn.o_proj, copy.deepcopy(engine.module.state_dict())
    with (
        layer.register_forward_pre_hook(lambda _, inputs: inputs[0].detach()),
        layer.register_forward_hook(lambda _, inputs, y: y.register_hook(spoil) and None),
    ):
        train(engine, 1)
    assert engine.skipped_steps == 1
    torch.testing.assert_close(engine.module.state_dict(), before, rtol=0, atol=0)


def the_forward_pass_rounds_the_present_weights_for_both(engine):
    tokens = TOKENS[0, RANK].to(DEVICE)
    with watching("cast_matrices") as cast:
        logits = engine(tokens).logits
    with torch.no_grad():  # in which nothing is kept
        assert cast.call_count == 6 and torch.equal(logits, engine(tokens).logits)


def every_other_optimizer_path_counts_its_steps():
    configs = [
        config_of(1) | {"data_types": {"grad_accum_dtype": "fp32"}},
        config_of(2, offload_optimizer={"device": "cpu"}) | TORCH_ADAM_ON_HOST,
        config_of(2) | {"bf16": {}, "fp16": {"enabled": True, "initial_scale_power": 8}},
    ]
    for config in configs:
        # DeepSpeed refuses fp16 on a CPU that only emulates it.
        with mock.patch.object(deepspeed.get_accelerator(), "is_fp16_supported", return_value=True):
            engine = start(qwen(), config)
        train(engine, 3)
        if "fp16" in config:
            a_nan_in_one_weights_gemm_skips_the_step(engine)
            train(engine, 1)
        the_forward_pass_rounds_the_present_weights_for_both(engine)


def frozen_experts_are_refused_where_deepspeed_would_fail():
    for stage, bias, complaint in [(1, False, "use stage 0,"), (2, True, "on resuming"), (3, True, "0 or 1")]:
        if stage != 2 or RANKS > 1:
            with pytest.raises(ValueError, match=complaint):
                start(NativeMoE(bias=bias), config_of(stage, FROZEN))


def factors_of(model):
    return {
        name.replace(".default", ""): p.detach().cpu()
        for name, p in model.named_parameters()
        if "lora_" in name
    }


def assert_holds_every_ranks_adapters(folder, trained):
    """Rank r has expert r, which it calls expert 0."""
    saved = load_file(folder / "adapter_model.safetensors")
    own = factors_of(trained)
    assert len(saved) == 8
    for name, factor in own.items():
        assert torch.equal(saved[name.replace("experts.0.", f"experts.{RANK}.")], factor)
    fresh = NativeMoE(bias=False)
    narrowcast.inject(fresh, {"narrowcast": FROZEN})
    loaded = factors_of(narrowcast.load_adapter(fresh, folder))
    torch.testing.assert_close(loaded, own, rtol=0, atol=0, check_dtype=False)


def every_ranks_adapters_are_saved(engine, folder):
    engine.module.save_pretrained(folder / "whole")
    assert_holds_every_ranks_adapters(folder / "whole", engine.module)
    if RANKS > 1:
        assert_needs_every_rank(lambda: engine.module.save_pretrained(folder / "alone"))

    # A directory for each rank, as PEFT writes it when it knows nothing of the others.
    with mock.patch("narrowcast.integrations.peft.split_layers", return_value={}):
        engine.module.save_pretrained(folder / f"own{RANK}")
    fresh = NativeMoE(bias=False)
    narrowcast.inject(fresh, {"narrowcast": FROZEN})
    loaded = factors_of(narrowcast.load_adapter(fresh, folder / f"own{RANK}"))
    torch.testing.assert_close(loaded, factors_of(engine.module), rtol=0, atol=0, check_dtype=False)


def the_trainer_saves_every_ranks_adapters(folder):
    config = config_of(1, FROZEN) | {"gradient_accumulation_steps": 1}
    settings = {"bf16": True, "use_cpu": DEVICE == "cpu", "max_steps": 1, "per_device_train_batch_size": 1}
    settings |= {"learning_rate": RATE, "max_grad_norm": 0.0, "disable_tqdm": True}
    arguments = TrainingArguments(folder, deepspeed=config, **settings)
    model = native_moe_with_adapters(peft)
    model.base_model.model.register_forward_hook(lambda *call: vars(call[-1]))
    rows = [{"tokens": tokens, "labels": tokens} for tokens in TOKENS.flatten(0, 2)]
    Trainer(model, arguments, train_dataset=rows).train()
    deepspeed.comm.barrier()
    assert_holds_every_ranks_adapters(folder / "checkpoint-1", model)


def inference_in_bf16_takes_split_experts_and_saves_them(folder):
    tokens = TOKENS[0, RANK].to(DEVICE)
    packed = config_of(0, {"weights": "fp6"})
    for name, make, make_whole, config in [
        ("native", NativeMoE, partial(NativeMoE, alone=True), packed),
        ("auto_ep", qwen, qwen, config_of(0) | AUTO_EP),
    ]:
        whole = make_whole().to(DEVICE).eval()
        narrowcast.inject(whole, {"narrowcast": config["narrowcast"]})
        engine = narrowcast.init_inference(make(), config)
        loss = engine(tokens, labels=tokens).loss
        assert loss.item() == pytest.approx(whole(tokens, labels=tokens).loss.item(), rel=BF16_ROUNDING)
        engine.save_checkpoint(folder / name)
        for parameter in engine.module.parameters():
            parameter.data.zero_()
        engine.load_checkpoint(folder / name)
        assert engine(tokens, labels=tokens).loss == loss


def inference_packs_a_fresh_model_and_follows_a_trained_one():
    config, tokens = config_of(0), TOKENS[0, 0, :, :8].to(DEVICE)
    packed = narrowcast.init_inference(qwen(), config).module
    assert packed.model.layers[0].mlp.experts.down_proj_codes.dtype == torch.uint8

    model = qwen()
    narrowcast.inject(model, config)
    used, new = (narrowcast.init_inference(model, config).generate for _ in range(2))
    settings = {"max_new_tokens": 6, "eos_token_id": None, "use_cache": True, "disable_compile": True}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "narrowcast")  # or it may not have replayed a step
        before = used(tokens, **settings)
        model.model.layers[0].mlp.experts.down_proj.data.mul_(-8)
        after = used(tokens, **settings)
        assert torch.equal(after, new(tokens, **settings)) and not torch.equal(after, before)


def the_trainer_gives_those_losses_and_resumes(folder, config, weights):
    qwen().save_pretrained(folder)  # on rank 0 alone
    deepspeed.comm.barrier()
    make_arguments = partial(
        TrainingArguments,
        folder,
        deepspeed=config,
        bf16=True,
        use_cpu=DEVICE == "cpu",
        max_steps=STEPS,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=ACCUMULATED,
        gradient_checkpointing=True,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0.0,
        logging_steps=1,
        save_steps=2,
        disable_tqdm=True,
    )
    stage = config["zero_optimization"]["stage"]
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in TOKENS.flatten(0, 2)]

    def losses(steps, checkpoint=None):
        arguments = make_arguments()  # each Trainer needs its own, made before the model is loaded
        model = AutoModelForCausalLM.from_pretrained(folder)
        assert (model.lm_head.weight.numel() == 0) == (stage == 3)
        narrowcast.inject(model, config)
        trainer = Trainer(model, arguments, train_dataset=rows)
        with watching("weight_gradient") as gradient:
            trainer.train(checkpoint)
        assert trainer.is_deepspeed_enabled and gradient.call_count == steps * ACCUMULATED * weights
        return torch.tensor([entry["loss"] for entry in trainer.state.log_history[:STEPS]])

    unbroken = losses(STEPS)
    torch.testing.assert_close(unbroken, qwens_losses(stage).mean(1), rtol=BF16_ROUNDING, atol=0)
    assert torch.equal(losses(STEPS - 2, str(folder / "checkpoint-2")), unbroken)


def llama_4_trains_when_it_is_already_sharded_and_offloaded():
    model, on_host = tiny_model("llama4_text", num_hidden_layers=1), {"device": "cpu"}
    config = config_of(3, offload_param=on_host, offload_optimizer=on_host) | TORCH_ADAM_ON_HOST
    deepspeed.zero.Init(module=model, config_dict_or_path=config)
    rows = [row for row in narrowcast.inject(model, config).layers if ".experts." in row.name]
    assert [row.scheme for row in rows] == ["fp8_e4m3/row"] * 2
    first, second = train(start(model.train(), config), 2)
    assert second < first


def main(folder):
    deepspeed.init_distributed()
    check = it_gives_the_single_process_losses_and_resumes
    for stage in range(4):
        engine = check(qwen, config_of(stage), qwens_losses(stage), 6, folder / f"zero{stage}")
        if stage == 2:
            a_nan_in_one_weights_gemm_skips_the_step(engine)
    every_other_optimizer_path_counts_its_steps()
    inference_packs_a_fresh_model_and_follows_a_trained_one()
    llama_4_trains_when_it_is_already_sharded_and_offloaded()

    for stage in range(4):
        engine = check(qwen, config_of(stage) | AUTO_EP, qwens_losses(stage), 7, folder / f"auto_ep{stage}")
    with pytest.raises(ValueError, match="inject before the engine starts"):
        narrowcast.inject(engine.module, config_of(3) | AUTO_EP)
    for stage in range(3):
        expected = single_process_losses(NativeMoE(alone=True), FP8, stage)
        check(NativeMoE, config_of(stage), expected, 4 // RANKS, folder / f"native{stage}")
    for stage, maker in enumerate([narrowcast, peft]):
        make = partial(native_moe_with_adapters, maker)
        expected = single_process_losses(make(alone=True), FROZEN, stage)
        engine = check(make, config_of(stage, FROZEN), expected, 0, folder / f"adapters{stage}")
        every_ranks_adapters_are_saved(engine, folder / f"adapters{stage}")
    for stage, bias in [(0, False), (1, True)]:
        expected = single_process_losses(NativeMoE(True, bias), FROZEN, stage)
        check(partial(NativeMoE, bias=bias), config_of(stage, FROZEN), expected, 0, folder / f"frozen{stage}")
    frozen_experts_are_refused_where_deepspeed_would_fail()
    inference_in_bf16_takes_split_experts_and_saves_them(folder / "inference")

    the_trainer_saves_every_ranks_adapters(folder / "trainer_adapters")
    the_trainer_gives_those_losses_and_resumes(folder / "trainer_ep", config_of(0) | AUTO_EP, 7)
    the_trainer_gives_those_losses_and_resumes(folder / "trainer", config_of(3), 6)
    finish_rank(folder, RANK)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    main(parser.parse_known_args()[0].folder)
