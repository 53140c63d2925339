"""Checks of loading, saving and decoding split models, which parallel_on_each_rank.py makes."""

import copy
import warnings
from contextlib import contextmanager
from unittest import mock

import peft
import pytest
import torch
from imported import DATA, assert_has_the_values_of
from safetensors.torch import load_file
from split_models import (
    DEVICE,
    DTYPE,
    FP8,
    RANK,
    RANKS,
    TOKENS,
    WIDE,
    assert_close_rows,
    assert_same_logits,
    expert_bytes,
    expert_parallel,
    injected,
    saved,
    tensor_parallel,
)
from transformers import MaxTimeCriteria

import narrowcast
from narrowcast.checkpoint.reader import Checkpoint
from narrowcast.generation import Generator, compiler
from narrowcast.generation.fused import fusion
from narrowcast.module_inject.layers import quantized_layers
from narrowcast.module_inject.parallel import tensor_parallel_group
from support import assert_needs_every_rank, tiny_model

HYBRID = {
    "num_experts": 4,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "head_dim": 16,
}
HYBRID |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}


def in_activation_order(model):
    """As if it came from a GPTQ checkpoint with desc_act."""
    for layer in quantized_layers(model):
        for name, held in layer.storage.items():
            perm = torch.rand(*held.shape[:-2], held.shape[-1]).argsort().int().to(model.device)
            layer.register_parameter(f"{name}_perm", torch.nn.Parameter(perm, False))
            layer.storage[name] = held._replace(scheme=held.scheme.model_copy(update={"act_order": True}))
    return model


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
