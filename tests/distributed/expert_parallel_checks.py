"""Checks of training with split experts, which parallel_on_each_rank.py makes."""

from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.rollout.base import RolloutRequest, SamplingConfig
from safetensors.torch import load_file
from split_models import (
    DEVICE,
    DTYPE,
    FP8,
    RANK,
    RANKS,
    ROUNDING,
    TOKENS,
    WIDE,
    assert_same_logits,
    expert_bytes,
    expert_parallel,
    injected,
    saved,
)
from transformers import Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import narrowcast
from narrowcast.generation import Generator
from narrowcast.integrations.transformers import stock_generate
from narrowcast.module_inject.parallel import Group
from support import relative_error, tiny_model

ROWS = [TOKENS[rank, None, : (12, 3, 7, 9)[rank]] for rank in range(RANKS)]
STEPS = 3


def lora(experts=True):
    parameters = ["experts.gate_up_proj", "experts.down_proj"] * experts
    return peft.LoraConfig(
        r=4, target_modules=["q_proj"], target_parameters=parameters, task_type="CAUSAL_LM"
    )


def adapted(model, seed=0, experts=True):
    torch.manual_seed(seed)
    return narrowcast.get_peft_model(model, lora(experts)).train()


def sgd(model):
    """Unlike Adam, it shows a gradient that is off by a factor."""
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 2.0, momentum=0.5)


def loss_on(model, row):
    return model(input_ids=row, labels=row, use_cache=False).loss


def train_alone(model):
    optimizer, losses = sgd(model), []
    for _ in range(STEPS):
        each = torch.stack([loss_on(model, row) for row in ROWS])
        each.mean().backward()
        assert torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1) > 0.1
        optimizer.step()
        optimizer.zero_grad()
        losses.append(each[RANK].item())
    return losses


def start(model, config):
    config = config | {"zero_allow_untested_optimizer": True}
    return narrowcast.initialize(model=model, optimizer=sgd(model), config=config)[0]


def step(engine):
    engine.backward(loss := loss_on(engine, ROWS[RANK]))
    engine.step()
    return loss.item()


def lopsided_model():
    """Its first layer sends every token to experts 0 and 1, so that some ranks receive none."""
    model = tiny_model("gpt_oss", DTYPE)
    model.model.layers[0].mlp.router.bias.data[:2] += 20
    return model


def check_training(folder):
    stock = lopsided_model()
    alone = adapted(injected(stock, {"narrowcast": FP8}))
    expected = train_alone(alone)
    wanted = load_file(saved(alone, folder / "alone") / "adapter_model.safetensors")
    for size, stage in ((RANKS, 0), (RANKS, 1), (2, 2)):
        config, path = expert_parallel(size, stage), folder / f"stage{stage}"
        # At stage 1, the engine splits a model that has its adapters and its optimizer already.
        model = adapted(injected(stock, {"narrowcast": FP8} if stage == 1 else config))
        if stage == 2:
            model.gradient_checkpointing_enable()
        engine = start(model, config)
        assert expert_bytes(model) * size == expert_bytes(alone)
        losses = [step(engine) for _ in range(STEPS - 1)]
        engine.save_checkpoint(path)
        assert [*losses, last := step(engine)] == pytest.approx(expected, rel=ROUNDING)
        model.save_pretrained(path / "adapter")
        tensors = load_file(path / "adapter/adapter_model.safetensors")
        assert tensors.keys() == wanted.keys()
        assert max(relative_error(tensors[key], wanted[key]) for key in wanted) < 10 * ROUNDING

        resumed = start(adapted(injected(stock, config), seed=1), config)
        resumed.load_checkpoint(path)
        assert step(resumed) == last
        torch.testing.assert_close(resumed.module.state_dict(), model.state_dict(), rtol=0, atol=0)
    if RANKS > 2:
        with pytest.raises(FileNotFoundError, match="resume with the autoep_size"):
            resumed.load_checkpoint(folder / "stage0")

    # Rollouts, with prompts and lengths that differ between the ranks.
    loaded = narrowcast.load_adapter(injected(stock, expert_parallel(RANKS)), folder / "alone")
    assert_same_logits(loaded, alone.eval(), ROWS[RANK])
    options = {"input_ids": ROWS[RANK], "max_new_tokens": RANK + 2}
    with pytest.warns(UserWarning, match="expert_parallel sizes its messages on the host"):
        tokens = (inference := narrowcast.init_inference(model, config)).generate(**options)
    assert tokens.equal(stock_generate()(alone.generate)(**options)) or DEVICE.type == "cuda"
    for bad, message in (
        ({"max_new_tokens": 0}, "raise max_new_tokens"),
        ({"max_cache_tokens": 1}, "holds only"),
    ):
        with pytest.raises(ValueError, match=f"rank 1 of.*{message}" if RANK % 2 == 0 else message):
            inference.generate_batch([[5, 6]], **bad if RANK % 2 else {})
    prompts = [TOKENS[row, : 2 + row] for row in range(RANK)]  # the first rank has none
    options = {"max_new_tokens": RANK + 2, "disable_compile": True}
    results = [g.generate_batch(prompts, **options) for g in (inference, Generator(alone))]
    given, expected = ([output.generated_tokens for output in result.values()] for result in results)
    assert given == expected or DEVICE.type == "cuda"
    request = RolloutRequest(ROWS[RANK], torch.ones_like(ROWS[RANK]))
    batch = narrowcast.Rollout(engine).generate(request, SamplingConfig(RANK + 2, temperature=0))
    assert batch.input_ids.equal(tokens) or DEVICE.type == "cuda"


def check_frozen_experts(folder):
    """With LoRA on attention alone, ZeRO has no experts to look after, yet gradients pass through them."""
    stock, config = tiny_model("llama4_text", DTYPE), expert_parallel(2, stage=2)
    expected = train_alone(adapted(injected(stock, {"narrowcast": FP8}), experts=False))
    model = narrowcast.from_pretrained(saved(stock, folder / "llama4"), config)
    engine = start(adapted(model, experts=False), config)
    losses = [step(engine)]
    engine.save_checkpoint(folder / "frozen")
    engine.load_checkpoint(folder / "frozen")
    assert losses + [step(engine) for _ in range(STEPS - 1)] == pytest.approx(expected, rel=ROUNDING)


def check_in_16_bits(folder):
    stock, block = lopsided_model().bfloat16(), {"weights": "fp8", "activations": "fp8"}
    whole, split = (
        injected(stock, {"narrowcast": block}),
        injected(stock, expert_parallel(RANKS, block=block)),
    )
    with mock.patch.object(Group, "all_to_all", autospec=True, side_effect=Group.all_to_all) as exchange:
        assert_same_logits(split, whole, ROWS[RANK], tolerance=2**-6)
    dtypes = [call.args[1].dtype for call in exchange.call_args_list]
    assert (
        dtypes == [torch.uint8, torch.float32, torch.bfloat16] * 2
    )  # codes and scales out, and results back

    # transformers' own adapters, and stage 0's optimizer for 16 bits.
    for model in (whole, split):
        torch.manual_seed(0)
        model.add_adapter(lora())
    split.save_pretrained(folder / "added")
    files = (
        load_file(path / "adapter_model.safetensors")
        for path in (folder / "added", saved(whole, folder / "whole"))
    )
    torch.testing.assert_close(*files, rtol=0, atol=0)
    torch.stack([loss_on(whole, row) for row in ROWS]).mean().backward()
    norms = {name: p.grad.float().norm() for name, p in whole.named_parameters() if p.grad is not None}
    total = torch.stack([*norms.values()]).norm().item()
    assert torch.stack([norm for name, norm in norms.items() if "experts" not in name]).norm() < 0.9 * total
    step(engine := start(split, expert_parallel(RANKS, block=block) | {"bf16": {"enabled": True}}))
    assert engine.get_global_grad_norm() == pytest.approx(total, rel=0.03)


def check_trainer(folder):
    config = expert_parallel(2, stage=2) | {"bf16": {"enabled": True}, "gradient_clipping": "auto"}
    options = {"max_steps": 2, "per_device_train_batch_size": 1, "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(
        folder / "trainer", deepspeed=config, bf16=True, use_cpu=DEVICE.type == "cpu", **options
    )
    stock = saved(tiny_model("qwen3_moe", DTYPE, **WIDE), folder / "wide")
    model = adapted(narrowcast.from_pretrained(stock, config))
    trainer = Trainer(
        model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS.cpu()]
    )
    trainer.train()
    trainer.save_model()
    unset_hf_deepspeed_config()
    dist.barrier()
    tensors = load_file(folder / "trainer/adapter_model.safetensors")
    b = tensors["base_model.model.model.layers.0.mlp.experts.lora_B.weight"]
    assert b.shape == (64, 4 * 4) and b.view(64, 4, 4).any(0).all()  # every expert's has left zero
