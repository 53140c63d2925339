"""Run by test_launcher.py under the deepspeed launcher. A start is slow, so one launch makes many checks."""

import argparse
import copy
import json
import os
import shutil
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import deepspeed
import engine_checks
import peft
import pytest
import torch
from deepspeed.moe.layer import MoE
from imported import DATA, assert_has_the_values_of
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.integrations import HfDeepSpeedConfig

import narrowcast
from narrowcast.checkpoint.reader import Checkpoint
from narrowcast.generation import Generator, memory
from narrowcast.integrations.transformers import stock_generate
from support import finish_rank, load_rounded_weights, quantized_names, relative_error, tiny_model

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = deepspeed.get_accelerator().device_name(RANK)
ADAM = {"type": "Adam", "params": {"torch_adam": True}}
FP8 = {"bf16": {"enabled": True}, "narrowcast": {"weights": "fp8"}}
TRAINING = FP8 | {"train_micro_batch_size_per_gpu": 1, "narrowcast": {"weights": "fp8", "training": "frozen"}}
OFFLOAD = {"offload_param": {"device": "cpu", "pin_memory": DEVICE != "cpu"}}


def zero_3(**settings):
    """Without the threshold, a tiny model's parameters would be gathered once and kept."""
    sizes = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    return {"zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", **sizes, **settings}}


def saved_model(folder, family="qwen3_moe", **settings):
    folder = folder / "_".join([family, *settings])
    tiny_model(family, **settings).save_pretrained(folder)  # on rank 0 alone
    deepspeed.comm.barrier()
    return folder


def inference_equals_the_injected_model(stage):
    config = FP8 | {
        "zero_optimization": {"stage": stage},
        "optimizer": {"type": "Adam"},
        "train_batch_size": "auto",
    }
    alone = tiny_model()
    narrowcast.inject(alone, config)
    engine = narrowcast.init_inference(tiny_model(), config=config | {"bf16": {"enabled": "auto"}})

    tokens = torch.arange(3, 8 + RANK, device=DEVICE)[None]
    assert torch.equal(engine(tokens).logits, alone.to(DEVICE)(tokens).logits)
    assert torch.equal(
        engine.generate(tokens, max_new_tokens=2 + 2 * RANK),
        stock_generate()(alone.generate)(tokens, max_new_tokens=2 + 2 * RANK),
    )
    assert narrowcast.inject(engine.module, config) == narrowcast.inject(alone, config)
    with pytest.raises(RuntimeError, match="has no optimizer"):
        engine.step()


def generate_uses_the_quantized_kv_cache(config, trains=False):
    """Hidden states send both calls through transformers' loop."""
    model, tokens = tiny_model(head_dim=64), torch.arange(3, 44 + RANK, device=DEVICE)[None]
    alone = copy.deepcopy(model)
    narrowcast.inject(alone, config)
    if trains:
        engine, *_ = narrowcast.initialize(model=model, config=config | {"optimizer": ADAM})
        engine.eval()
    else:
        engine = narrowcast.init_inference(model, config=config)
    options = {"return_dict_in_generate": True, "output_logits": True, "output_hidden_states": True}
    options |= {"max_new_tokens": 3 + RANK, "min_new_tokens": 3 + RANK}
    given, expected, whole = (
        torch.stack(generate(tokens, **options).logits)
        for generate in (
            engine.generate,
            Generator(alone.to(DEVICE), "int4"),
            stock_generate()(alone.generate),
        )
    )
    assert relative_error(given, expected) < 0.1 * relative_error(whole, expected)


def kv_cache_combines_with_zero_and_training():
    for block, zero in (({}, {}), ({}, zero_3()), ({"weights": "fp8"}, zero_3())):
        generate_uses_the_quantized_kv_cache(FP8 | zero | {"narrowcast": block | {"kv_cache": "int4"}})
    for block in ({}, {"training": "fp8"}):
        config = TRAINING | {"narrowcast": block | {"kv_cache": "int4"}}
        generate_uses_the_quantized_kv_cache(config, trains=True)


def a_training_engines_ranks_may_finish_generating_apart():
    engine, *_ = narrowcast.initialize(model=tiny_model(), config=TRAINING | zero_3() | {"optimizer": ADAM})
    engine.eval()
    tokens, new = torch.arange(3, 8, device=DEVICE)[None], 2 + 3 * RANK
    options = {"max_new_tokens": new, "output_logits": True, "return_dict_in_generate": True}
    generate = partial(engine.generate, tokens, suppress_tokens=list(range(127)), **options)  # no near ties
    gathered = torch.stack(generate().logits)
    generate(output_hidden_states=True)  # for which transformers adds hooks, once
    assert len(engine(tokens, output_hidden_states=True).hidden_states) == 3
    # Only one rank is short of memory, and neither may gather. A single rank needs none to.
    warns = pytest.warns(UserWarning, match="do not fit") if RANKS > 1 else nullcontext()
    with mock.patch.object(memory, "WEIGHTS_SHARE", RANK), warns:
        fetched = torch.stack(generate().logits)
    assert len(gathered) == len(fetched) == new and relative_error(gathered, fetched) < 0.02


def zero_3_takes_a_model_that_starts_with_a_packed_weight():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(512, 512, bias=False)), torch.randn(4, 512).to(DEVICE, torch.bfloat16)
    expected = x.float() @ model[0].weight.T.to(DEVICE)
    engine = narrowcast.init_inference(model, config=FP8 | {"zero_optimization": {"stage": 3}})
    assert model[0].weight_codes.ds_tensor.nbytes == 512 * 512 // RANKS
    assert relative_error(engine(x), expected) < 0.05


def each_rank_keeps_its_own_deepspeed_moe_experts():
    torch.manual_seed(0)
    expert = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
    stock = MoE(32, expert, num_experts=2 * RANKS, ep_size=RANKS, k=1, drop_tokens=False, use_rts=False)
    model = copy.deepcopy(stock)
    torch.manual_seed(RANK)
    for original, clone in zip(*(m.deepspeed_moe.experts.parameters() for m in (stock, model)), strict=True):
        clone.data.copy_(original.data.normal_(std=0.1))
        vars(clone).update(vars(original))  # deepcopy drops DeepSpeed's marks

    config = {"train_micro_batch_size_per_gpu": 1, "narrowcast": {"weights": "fp6"}}
    narrowcast.inject(model, config)
    assert quantized_names(model) == {
        f"deepspeed_moe.experts.deepspeed_experts.{e}.{i}.weight" for e in (0, 1) for i in (0, 2)
    }
    no_block = {"train_micro_batch_size_per_gpu": 1}
    expected, *_ = deepspeed.initialize(model=load_rounded_weights(stock, model), config=no_block)
    engine = narrowcast.init_inference(model, config=config)
    expected.eval()
    x = torch.randn(1, 16, 32, device=DEVICE)
    assert relative_error(engine(x)[0], expected(x)[0]) < 1e-5


def initialize_trains_what_is_not_quantized(stage):
    model = tiny_model().train()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)  # made before injection, as scripts do
    with pytest.raises(ValueError, match='"training": "frozen"'):
        narrowcast.initialize(model=model, optimizer=optimizer, config=TRAINING | FP8)
    assert not quantized_names(model)

    engine, *_ = narrowcast.initialize(
        model=model, optimizer=optimizer, config=TRAINING | {"zero_optimization": {"stage": stage}}
    )
    tokens, losses = torch.arange(3, 20, device=DEVICE)[None], []
    for _ in range(4):
        losses.append(engine(tokens, labels=tokens).loss)
        engine.backward(losses[-1])
        engine.step()
    assert losses[-1] < 0.8 * losses[0] and len(quantized_names(model)) == 12


def a_checkpoint_resumes_with_its_packed_weights(folder, stage):
    config = TRAINING | {"zero_optimization": {"stage": stage}, "optimizer": ADAM}
    saved, resumed = tiny_model(), tiny_model(initializer_range=0.2)
    saved, resumed = (narrowcast.initialize(model=model, config=config)[0] for model in (saved, resumed))
    saved.save_checkpoint(folder / f"stage{stage}")
    resumed.load_checkpoint(folder / f"stage{stage}")
    tokens = torch.arange(3, 20, device=DEVICE)[None]
    with torch.no_grad():
        assert torch.equal(resumed(tokens).logits, saved(tokens).logits)


def initialize_reads_the_config_of_the_command_line(folder):
    path = folder / f"config{RANK}.json"
    path.write_text("\ufeff" + json.dumps(TRAINING | {"optimizer": ADAM}))
    model = tiny_model()
    args = argparse.Namespace(deepspeed_config=str(path), local_rank=RANK)
    _, optimizer, _, _ = narrowcast.initialize(args, model, model_parameters=list(model.parameters()))
    assert optimizer is not None and len(quantized_names(model)) == 12


def a_model_that_zero_has_sharded_is_refused():
    config = TRAINING | {"zero_optimization": {"stage": 3}}
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = nn.Linear(16, 16)
    with pytest.raises(ValueError, match="outside zero"):
        narrowcast.inject(model, config)


def a_model_sharded_while_loading_equals_the_whole_one(folder, config):
    alone = AutoModelForCausalLM.from_pretrained(folder)
    narrowcast.inject(alone, config)
    model = narrowcast.from_pretrained(folder, config)
    packed = {name: p for name, p in model.named_parameters() if not p.is_floating_point()}
    whole = {name: alone.get_parameter(name).data for name in packed}
    assert (
        sum(p.ds_tensor.nbytes for p in packed.values()) * RANKS == sum(p.nbytes for p in whole.values()) > 0
    )
    assert all(p.numel() == 0 for p in model.parameters())
    home = "cpu" if "offload_param" in config["zero_optimization"] else torch.device(DEVICE).type
    assert {p.ds_tensor.device.type for p in packed.values()} == {home}

    other = zero_3() if "offload_param" in config["zero_optimization"] else zero_3(**OFFLOAD)
    with pytest.raises(ValueError, match="another offload"):
        narrowcast.init_inference(model, config=config | other)
    engine = narrowcast.init_inference(model, config=config)
    with deepspeed.zero.GatheredParameters(list(packed.values())):
        assert all(torch.equal(p.cpu(), whole[name]) for name, p in packed.items())
    for parameter in alone.to(DEVICE).parameters():
        if parameter.is_floating_point():  # as DeepSpeed casts: not the buffers
            parameter.data = parameter.data.to(torch.float16 if "fp16" in config else torch.bfloat16)
    tokens = torch.arange(3 + 9 * RANK, 8 + 12 * RANK, device=DEVICE)[None]
    assert torch.equal(engine(tokens).logits, alone(tokens).logits)
    length = {"max_new_tokens": 2 + 2 * RANK}
    assert torch.equal(engine.generate(tokens, **length), stock_generate()(alone.generate)(tokens, **length))
    a_sharded_model_saves_all_of_itself(engine, alone, folder / "quantized")


def a_sharded_model_saves_all_of_itself(engine, alone, folder):
    def assert_saved():
        saved = narrowcast.from_pretrained(folder).state_dict()
        exactly = {"rtol": 0, "atol": 0, "check_device": False, "check_dtype": False}
        torch.testing.assert_close(saved, alone.state_dict(), **exactly)
        deepspeed.comm.barrier()

    engine.module.save_pretrained(folder, max_shard_size="30kB")
    assert_saved()
    gathered = engine._zero3_consolidated_16bit_state_dict()
    if RANK == 0:  # as the Trainer saves
        shutil.rmtree(folder)
        with pytest.warns(UserWarning, match="stage3_gather_16bit_weights_on_model_save"):
            engine.module.save_pretrained(folder, state_dict={})
        engine.module.save_pretrained(folder, state_dict=gathered)
    deepspeed.comm.barrier()
    assert_saved()


def a_quantized_checkpoint_is_sharded_while_loading(folder):
    config, alone = FP8 | zero_3() | {"narrowcast": {}}, narrowcast.from_pretrained(folder)
    model = narrowcast.from_pretrained(folder, config)
    assert all(p.numel() == 0 for p in model.parameters())
    if RANK == 0 and RANKS > 1:
        with (
            mock.patch("narrowcast.integrations.ranks.RANK_0_TIMEOUT", timedelta(seconds=0.2)),
            pytest.raises(RuntimeError, match="only 1 called it; call it on every rank"),
        ):
            model.save_pretrained(folder / "alone")
        assert not (folder / "alone").exists()
        with (
            mock.patch("narrowcast.integrations.ranks.RANK_0_TIMEOUT", timedelta(seconds=0.2)),
            pytest.raises(RuntimeError, match="from_pretrained needs all"),
        ):
            narrowcast.from_pretrained(folder, config)
    deepspeed.comm.barrier()
    with pytest.raises(OSError, match="rank 0 could not write" if RANK else "is a file"):
        model.save_pretrained(folder / "config.json")
    engine = narrowcast.init_inference(model, config=config)
    tokens = torch.arange(3, 8 + RANK, device=DEVICE)[None]
    assert torch.equal(engine(tokens).logits, alone.to(DEVICE)(tokens).logits)


def an_import_is_sharded_while_loading_and_saved_whole(name, folder):
    config, alone = (
        FP8 | zero_3() | {"narrowcast": {}},
        narrowcast.from_pretrained(DATA / name, dtype="bfloat16"),
    )
    engine = narrowcast.init_inference(
        narrowcast.from_pretrained(DATA / name, config, dtype="bfloat16"), config=config
    )
    assert all(p.numel() == 0 for p in engine.parameters())
    tokens = torch.arange(3, 8 + RANK, device=DEVICE)[None]
    assert torch.equal(engine(tokens).logits, alone.to(DEVICE)(tokens).logits)
    engine.module.save_pretrained(folder / name)
    assert_has_the_values_of(narrowcast.from_pretrained(folder / name), name)


def a_sharded_model_that_trains_in_fp8_saves_its_whole_weights(folder):
    config = TRAINING | zero_3(reduce_bucket_size=10_000) | {"narrowcast": {"training": "fp8"}}
    model = narrowcast.from_pretrained(folder, config)
    model.save_pretrained(folder / "trained")
    saved, original = (
        AutoModelForCausalLM.from_pretrained(f).state_dict() for f in (folder / "trained", folder)
    )
    torch.testing.assert_close(saved, original, rtol=0, atol=0)


def transformers_own_adapters_are_saved_whole(folder):
    model, config = tiny_model(), FP8 | zero_3()
    narrowcast.inject(model, config)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    expected = {
        f"base_model.model.{k}": t.bfloat16().clone() for k, t in model.get_adapter_state_dict().items()
    }
    narrowcast.init_inference(model, config=config).module.save_pretrained(folder)
    torch.testing.assert_close(load_file(folder / "adapter_model.safetensors"), expected, rtol=0, atol=0)


def a_rank_holds_its_share_and_one_layer_under_the_trainers_config(folder):
    config, models, whole_layers = TRAINING | zero_3(), [], []
    trainers = HfDeepSpeedConfig(config)  # transformers uses zero.Init for as long as this lives
    read = Checkpoint.read

    def watched(*args, **kwargs):
        whole = [name for m in models for name, p in m.named_parameters() if p.numel() and not p.is_meta]
        whole_layers.append(len({tuple(name.split(".")[:3]) for name in whole}))
        return read(*args, **kwargs)

    with (
        mock.patch.object(Checkpoint, "read", watched),
        mock.patch(
            "narrowcast.checkpoint.loading.load_generation_config", lambda model, *_: models.append(model)
        ),
    ):
        model = narrowcast.from_pretrained(folder, config | {"bf16": {"enabled": "auto"}})
    assert max(whole_layers) == 1 and model.lm_head.weight.dtype == torch.bfloat16
    del trainers

    for other, complaint in [
        (FP8, "not of stage 3"),
        (config | {"bf16": {}, "fp16": {"enabled": True}}, "another dtype"),
        (config | {"narrowcast": {"rules": {"lm_head": {"weights": "fp8"}}}}, "already sharded lm_head"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            narrowcast.inject(model, other)

    config |= zero_3(reduce_bucket_size=10_000) | {"optimizer": ADAM}
    engine, *_ = narrowcast.initialize(model=model.train(), config=config)
    tokens, losses = torch.arange(3, 20, device=DEVICE)[None] + RANK, []
    for _ in range(3):
        losses.append(engine(tokens, labels=tokens).loss)
        engine.backward(losses[-1])
        engine.step()
    assert losses[-1] < losses[0]


class OneExpertPerCall(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(64, 64 * (1 + i)) for i in range(2))

    def forward(self, x):
        return self.experts[int(x.sum() > 0)](x)


def ranks_that_run_different_experts_do_not_hang():
    torch.manual_seed(0)
    alone = nn.Sequential(OneExpertPerCall()).bfloat16()
    engine = narrowcast.init_inference(copy.deepcopy(alone), config=FP8 | zero_3())
    narrowcast.inject(alone.to(DEVICE), FP8)
    for step in range(3):
        x = torch.full((2, 64), (-1.0) ** (RANK + step), dtype=torch.bfloat16, device=DEVICE)
        assert torch.equal(engine(x), alone(x))


def loading_under_zero_3(folder):
    check, config = a_model_sharded_while_loading_equals_the_whole_one, FP8 | zero_3()
    fp6 = {"narrowcast": {"weights": "fp6"}}
    check(mixtral := saved_model(folder, "mixtral", tie_word_embeddings=True), config | fp6)
    a_quantized_checkpoint_is_sharded_while_loading(mixtral / "quantized")
    for name in ("gptq_act_order", "modelopt_nvfp4"):
        an_import_is_sharded_while_loading_and_saved_whole(name, folder)
    if DEVICE == "cpu":  # on a GPU, training in FP8 needs a Hopper
        a_sharded_model_that_trains_in_fp8_saves_its_whole_weights(mixtral)
    transformers_own_adapters_are_saved_whole(folder / "adapter")
    check(llama4 := saved_model(folder, "llama4_text"), config)
    check(llama4, config | {"narrowcast": {"weights": "fp8", "offload_experts": {"gpu_cache_gb": 0}}})
    check(saved_model(folder, "deepseek_v3"), config | zero_3(**OFFLOAD))
    cast = {"fp16" if deepspeed.get_accelerator().is_fp16_supported() else "bf16": {"enabled": True}}
    check(saved_model(folder, "granitemoe", dtype=torch.float32), fp6 | zero_3(**OFFLOAD) | cast)
    check(saved_model(folder), config | {"narrowcast": {"weights": "fp8", "rules": {"re:.*experts": None}}})
    a_rank_holds_its_share_and_one_layer_under_the_trainers_config(saved_model(folder, dtype=torch.float32))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    folder = parser.parse_known_args()[0].folder
    for stage in (0, 2, 3):
        inference_equals_the_injected_model(stage)
        initialize_trains_what_is_not_quantized(stage)
        a_checkpoint_resumes_with_its_packed_weights(folder, stage)
    kv_cache_combines_with_zero_and_training()
    a_training_engines_ranks_may_finish_generating_apart()
    zero_3_takes_a_model_that_starts_with_a_packed_weight()
    each_rank_keeps_its_own_deepspeed_moe_experts()
    initialize_reads_the_config_of_the_command_line(folder)
    ranks_that_run_different_experts_do_not_hang()
    loading_under_zero_3(folder)
    a_model_that_zero_has_sharded_is_refused()
    engine_checks.main(folder)
    finish_rank(folder, RANK)
