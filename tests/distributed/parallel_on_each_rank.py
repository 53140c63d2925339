"""Tensor and expert parallelism on two or four ranks, in one group and in pairs.

parallel_on_each_rank.py [--then-fail] [CHECK ...] EMPTY_FOLDER
"""

import copy
import os
import sys
import threading
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.rollout.base import RolloutRequest, SamplingConfig
from imported import DATA, assert_has_the_values_of
from safetensors.torch import load_file
from transformers import MaxTimeCriteria, Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import narrowcast
from narrowcast.checkpoint.reader import Checkpoint
from narrowcast.generation import Generator, compiler
from narrowcast.generation.fused import fusion
from narrowcast.integrations.deepspeed import groups
from narrowcast.integrations.transformers import stock_generate
from narrowcast.module_inject.layers import quantized_layers
from narrowcast.module_inject.parallel import Group, tensor_parallel_group
from support import assert_needs_every_rank, finish_rank, relative_error, tiny_model

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device(deepspeed.get_accelerator().device_name(int(os.environ["LOCAL_RANK"])))
# On the CPU, fp32 shows any error. The kernels take 16 bits.
DTYPE, ROUNDING = (torch.bfloat16, 0.02) if DEVICE.type == "cuda" else (torch.float32, 1e-4)
TOKENS = torch.randint(3, 128, (4, 12), generator=torch.Generator().manual_seed(0)).to(DEVICE)
ROWS = [TOKENS[rank, None, : (12, 3, 7, 9)[rank]] for rank in range(RANKS)]
FP8, STEPS = {"weights": "fp8", "activations": "unquantized"}, 3
WIDE = {"moe_intermediate_size": 256}  # so that experts are split along it
HYBRID = {
    "num_experts": 4,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "head_dim": 16,
}
HYBRID |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}


def tensor_parallel(size, block=FP8):
    return {"narrowcast": block, "tensor_parallel": {"autotp_size": size}}


def expert_parallel(size, stage=0, block=FP8):
    return {
        "narrowcast": block,
        "expert_parallel": {"enabled": True, "autoep_size": size},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.1,
    }


def saved(model, path):
    if RANK == 0:
        model.save_pretrained(path)
    dist.barrier()
    return path


def injected(model, config):
    model = copy.deepcopy(model).to(DEVICE)
    narrowcast.inject(model, config)
    return model


def in_activation_order(model):
    """As if it came from a GPTQ checkpoint with desc_act."""
    for layer in quantized_layers(model):
        for name, held in layer.storage.items():
            perm = torch.rand(*held.shape[:-2], held.shape[-1]).argsort().int().to(model.device)
            layer.register_parameter(f"{name}_perm", torch.nn.Parameter(perm, False))
            layer.storage[name] = held._replace(scheme=held.scheme.model_copy(update={"act_order": True}))
    return model


def expert_bytes(model):
    return sum(p.nbytes for name, p in model.named_parameters() if ".experts." in name and "_codes" in name)


@torch.no_grad()
def assert_same_logits(given, expected, tokens=TOKENS, tolerance=ROUNDING):
    assert_close_rows(*(model(input_ids=tokens).logits for model in (given, expected)), tolerance)


def assert_close_rows(given, expected, tolerance=ROUNDING):
    errors = (given.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    error = errors.max() if errors.is_cpu else errors.median()  # in 16 bits, a router may flip
    assert error < tolerance, errors


def check_families_and_formats(folder):
    head = {"rules": {"lm_head": {"weights": "fp8"}}}
    cases = [
        ("qwen3_moe", WIDE | {"attention_bias": True}, RANKS, {"weights": "int4", "group_size": 32} | head),
        ("qwen3_moe", {}, 2, {"weights": "fp6"}),
        ("gpt_oss", {"intermediate_size": 128}, 2, {"weights": "fp4"}),
        ("deepseek_v3", {}, RANKS, {"weights": "fp8", "group_size": [128, 128]}),
        ("llama4_text", {}, 2, {"weights": "fp8_e5m2"}),
        ("qwen3_next", HYBRID, RANKS, {"weights": "fp6_e2m3"}),
        ("phi3", {"tie_word_embeddings": True}, 2, {"weights": "nvfp4"}),
        ("mixtral", {}, 2, {"weights": "int4", "group_size": 16}),
    ]
    for index, (family, sizes, size, block) in enumerate(cases):
        stock, block = tiny_model(family, DTYPE, **sizes), FP8 | block
        for name, buffer in stock.named_buffers():  # as loading keeps them, where `to` has cast them
            if name.endswith(tuple(stock._keep_in_fp32_modules_strict or ())):
                buffer.data = buffer.float()
        if family == "mixtral":
            stock = in_activation_order(injected(stock, {"narrowcast": block}))
        whole, split = injected(stock, {"narrowcast": block}), injected(stock, tensor_parallel(size, block))
        assert tensor_parallel_group(split).size == size and tensor_parallel_group(whole) is None
        assert expert_bytes(split) * size == expert_bytes(whole)
        assert_same_logits(split, whole)
        split.save_pretrained(folder / f"split{index}")
        reloaded = narrowcast.from_pretrained(folder / f"split{index}", tensor_parallel(size, {}))
        torch.testing.assert_close(reloaded.to(DEVICE).state_dict(), split.state_dict(), rtol=0, atol=0)
        if index % RANKS == RANK:
            again = narrowcast.from_pretrained(folder / f"split{index}").to(DEVICE)
            torch.testing.assert_close(again.state_dict(), whole.state_dict(), rtol=0, atol=0)


def check_calibration(folder):
    stock, block = tiny_model("qwen3_moe", DTYPE, num_hidden_layers=1).to(DEVICE), FP8 | {"weights": "int4"}
    whole, config = copy.deepcopy(stock), tensor_parallel(2, block | {"group_size": 32})
    with pytest.raises(ValueError, match="different calibration batches"):
        narrowcast.inject(stock, config, calibration=[TOKENS + RANK % 2 - 1])
    narrowcast.inject(stock, config, calibration=iter([TOKENS]))
    narrowcast.inject(whole, {"narrowcast": config["narrowcast"]}, calibration=[TOKENS])
    assert_same_logits(stock, whole)


@contextmanager
def in_the_fast_loop(steps):
    """Nothing falls back, and on a GPU each step is a replay."""
    replay, replays = torch.cuda.CUDAGraph.replay, []
    with (
        warnings.catch_warnings(),
        mock.patch.object(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph))),
    ):
        warnings.filterwarnings("error", "narrowcast")
        yield
    assert len(replays) >= steps or DEVICE.type == "cpu"


@torch.no_grad()
def assert_decodes_as(whole, size):
    generator = Generator(injected(whole, tensor_parallel(size)))
    options = {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
    with in_the_fast_loop(steps=2):
        output = generator(TOKENS[:2], max_new_tokens=3, min_new_tokens=3, **options)
    assert_close_rows(torch.stack(output.logits, 1), whole(output.sequences[:, :-1]).logits[:, -3:])
    return generator.report


def check_fused_layers(folder):
    """Experts that are split in either way, and Linear layers that exchange their inputs or outputs."""
    cases = [("qwen3_moe", WIDE, RANKS), ("qwen3_moe", {"moe_intermediate_size": 64}, RANKS)]
    for family, sizes, size in (*cases, ("phi3", {}, 2), ("mixtral", {}, 2)):
        whole = injected(tiny_model(family, DTYPE, **sizes), {"narrowcast": FP8})
        with mock.patch.object(fusion, "unsupported_reason", return_value=None):
            report = assert_decodes_as(in_activation_order(whole) if family == "mixtral" else whole, size)
        assert report.startswith("model.layers.{0, 1}: fused"), report


def check_other_caches(folder):
    """Latent attention, a hybrid's states, and sinks with a sliding window."""
    for family, sizes in (("deepseek_v3", {}), ("qwen3_next", HYBRID), ("gpt_oss", {"sliding_window": 8})):
        assert_decodes_as(injected(tiny_model(family, DTYPE, **sizes), {"narrowcast": FP8}), RANKS)


def check_imports(folder):
    for name in ("compressed_mixed", "compressed_act_order", "modelopt_nvfp4"):
        block = {"activations": "unquantized"}
        whole = narrowcast.from_pretrained(DATA / name, {"narrowcast": block}, dtype=DTYPE).to(DEVICE)
        for kind, config in enumerate((tensor_parallel(2, block), expert_parallel(2, block=block))):
            split = narrowcast.from_pretrained(DATA / name, config, dtype=DTYPE).to(DEVICE)
            assert expert_bytes(split) * 2 == expert_bytes(whole)
            assert_same_logits(split, whole, TOKENS % 16)
            split.save_pretrained(folder / f"{name}{kind}")
            if RANK == 0:
                assert_has_the_values_of(narrowcast.from_pretrained(folder / f"{name}{kind}"), name)


def check_inference_engine(folder):
    stock, config = tiny_model("qwen3_moe", DTYPE, **WIDE), tensor_parallel(RANKS)
    whole = injected(stock, {"narrowcast": FP8})
    with mock.patch.object(Checkpoint, "as_stored", autospec=True, side_effect=Checkpoint.as_stored) as read:
        model = narrowcast.from_pretrained(saved(stock, folder / "stock"), config)
    keys = [call.args[1] for call in read.call_args_list if "_proj" in call.args[1]]
    by_any_rank = [key for each in tensor_parallel_group(model).all_gather_object(keys) for key in each]
    assert sorted(by_any_rank) == sorted(
        key for key in load_file(folder / "stock/model.safetensors") if "_proj" in key
    )
    torch.testing.assert_close(
        model.to(DEVICE).state_dict(), injected(stock, config).state_dict(), rtol=0, atol=0
    )
    engine = narrowcast.init_inference(model, config)
    assert model.model.layers[0].self_attn.k_proj.weight.shape == (16, 64)  # one of the two KV heads
    assert_same_logits(engine, whole)

    options = {"input_ids": TOKENS[:2], "max_new_tokens": 4, "do_sample": True}
    torch.manual_seed(0)
    expected = Generator(whole)(**options, disable_compile=True)
    lower = compiler._lower if DEVICE.type == "cuda" else lambda graph, inputs: graph
    with mock.patch.multiple(compiler, is_enabled_on=lambda device: True, _lower=lower):
        for generate in (engine.generate, model.generate):
            torch.manual_seed(RANK)
            with in_the_fast_loop(steps=3):
                output = generate(**options, return_dict_in_generate=True, output_logits=True)
            tokens, logits = output.sequences, torch.stack(output.logits, 1)
            assert all(tokens.equal(other) for other in tensor_parallel_group(model).all_gather(tokens))
            assert tokens.equal(expected) or DEVICE.type == "cuda"
            with torch.no_grad():
                assert_close_rows(logits[:, 1:], whole(tokens[:, :-1]).logits[:, -3:])

    torch.manual_seed(RANK)
    prompts, batched = [TOKENS[0], TOKENS[1, :3]], {"do_sample": True, "disable_compile": True}
    results = [engine.generate_batch(prompts, max_new_tokens=[2, 4], **batched)]
    torch.manual_seed(0)
    results.append(Generator(whole).generate_batch(prompts, max_new_tokens=[2, 4], **batched))
    given, expected = ([output.generated_tokens for output in result.values()] for result in results)
    assert given == expected or DEVICE.type == "cuda"
    with pytest.raises(ValueError, match="the same arguments on every rank"):
        engine.generate_batch(prompts, max_new_tokens=1 + RANK)

    x = torch.ones(1, 64, dtype=DTYPE, device=DEVICE)
    assert torch.compile(model.lm_head, fullgraph=True, backend="eager")(x).equal(model.lm_head(x))

    out_of_time = [MaxTimeCriteria(0)] * (RANK == 0)
    assert model.generate(**options, stopping_criteria=out_of_time).shape[1] == TOKENS.shape[1] + 1
    with pytest.raises(ValueError, match="different prompts"):
        model.generate(TOKENS[RANK : RANK + 1])
    with pytest.raises(RuntimeError, match="has no gradients"):
        model(
            inputs_embeds=torch.ones(1, 2, 64, dtype=DTYPE, device=DEVICE, requires_grad=True)
        ).logits.sum().backward()
    with pytest.raises(ValueError, match="does not split adapters"):
        narrowcast.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="already split"):
        narrowcast.inject(model, tensor_parallel(8 // RANKS))
    with pytest.raises(RuntimeError, match="only a part"):
        engine.save_16bit_model(folder / "never")
    assert_needs_every_rank(lambda: model.save_pretrained(folder / "never"))

    # What all ranks saved opens on two, here with a quantized KV cache.
    model.save_pretrained(folder / "all")
    config = tensor_parallel(2, {"activations": "unquantized", "kv_cache": "fp8"})
    engine = narrowcast.init_inference(narrowcast.from_pretrained(folder / "all", config), config)
    assert_same_logits(engine, whole)
    model = injected(stock, tensor_parallel(RANKS, {"weights": "fp8"}))
    model.save_pretrained(folder / "exported", format="compressed-tensors")
    assert_same_logits(narrowcast.from_pretrained(folder / "exported", {"narrowcast": FP8}).to(DEVICE), whole)

    # Only the second rank reads the second layer's weight.
    stock.model.layers[1].self_attn.q_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn\.q_proj.* holds a NaN"):
        narrowcast.from_pretrained(saved(stock, folder / "damaged"), tensor_parallel(RANKS))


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


def fail_on_the_last_rank():
    """It has a thread that would keep it alive, while the others wait for it."""
    model = injected(tiny_model("qwen3_moe", DTYPE, **WIDE), tensor_parallel(RANKS))
    if RANK == RANKS - 1:
        groups.EXIT_SECONDS = 1
        threading.Thread(target=threading.Event().wait).start()
        raise ZeroDivisionError("on the last rank alone")
    model(TOKENS)


def main(*arguments):
    """A check that fails does not hide the later ones, as long as it fails on every rank."""
    *options, folder = arguments
    deepspeed.init_distributed()
    deepspeed.get_accelerator().set_device(DEVICE.index)
    checks = [name for name in globals() if name.startswith("check_")]
    failed = []
    for name in [name for name in options if not name.startswith("--")] or checks:
        try:
            globals()[name](Path(folder))
            narrowcast.ops.check_errors()
        except (Exception, pytest.fail.Exception):
            traceback.print_exc()
            failed.append(name)
        print(f"rank {RANK}: {name}", "failed" if name in failed else "passed", flush=True)
    assert not failed, failed
    finish_rank(Path(folder), RANK)
    if "--then-fail" in options:
        fail_on_the_last_rank()


if __name__ == "__main__":
    main(*sys.argv[1:])
