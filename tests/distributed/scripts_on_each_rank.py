"""Run by test_lora_launcher.py: stock scripts before and after `import narrowcast`, then LoRA's checks."""

import gc
import io
import json
import os
import runpy
import sys
from contextlib import redirect_stderr
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import deepspeed
import pytest
import stock_scripts as stock
import torch

FOLDER, RANK = Path(sys.argv[-1]), int(os.environ["RANK"])
HAS_TRL = find_spec("trl") is not None
PACKED = {"narrowcast": {"weights": "fp6", "activations": "auto"}}  # accelerate must not fill this in


def config_of(stage, block=()):
    zero = {"stage": stage, "reduce_bucket_size": 10_000, "stage3_param_persistence_threshold": 0}
    batch = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1, "gradient_clipping": 0.0}
    return {"bf16": {"enabled": True}, "zero_optimization": zero, **batch, **dict(block)}


def adapted():
    return stock.with_lora(stock.load(FOLDER))


def losses_without_a_block():
    return [
        stock.with_deepspeed(partial(stock.load, FOLDER), config_of(2))[1],
        stock.with_the_trainer(adapted, config_of(3), FOLDER / "no_block")[1],
    ]


gc.freeze()  # as start_rank.py does, for what has been imported since
assert "narrowcast" not in sys.modules
WITHOUT_NARROWCAST = losses_without_a_block()

import lora_on_each_rank  # noqa: E402

import narrowcast  # noqa: E402
from narrowcast.module_inject.layers import TrainedLayer  # noqa: E402
from support import assert_unchanged, finish_rank, quantized_names, relative_error, snapshot  # noqa: E402

if HAS_TRL:
    from trl import DPOTrainer, GRPOTrainer, SFTTrainer  # noqa: F401
gc.freeze()  # again, since accelerate and ZeRO-3 collect garbage in every run


def explicitly_quantized():
    return narrowcast.from_pretrained(FOLDER / "one_layer", PACKED)


def explicitly_adapted():
    return stock.with_lora(explicitly_quantized())


def assert_trained_alike(run, expected):
    (model, losses), (explicit, explicit_losses) = run, expected
    assert quantized_names(model) == quantized_names(explicit)
    assert any("experts" in name for name in quantized_names(model))
    assert losses == explicit_losses and losses[1] != losses[0]
    factors = [p for name, p in model.named_parameters() if "experts" in name and "lora_B" in name]
    with deepspeed.zero.GatheredParameters(factors):
        assert [bool(factor.any()) for factor in factors] == [True, True]  # they start at zero


def the_trainer_needs_only_the_block_under_zero_3():
    config, output = partial(config_of, 3, PACKED), FOLDER / "block"
    expected = stock.with_the_trainer(explicitly_adapted, config(), FOLDER / "explicit")
    assert_trained_alike(stock.with_the_trainer(adapted, config(), output), expected)
    resume = str(output / "checkpoint-1")
    assert_trained_alike(stock.with_the_trainer(adapted, config(), output, True, resume), expected)


def a_script_needs_not_even_the_import():
    (path := FOLDER / f"config{RANK}.json").write_text(json.dumps(config_of(2, PACKED)))
    command = ["run.py", f"--local_rank={RANK}", stock.__file__, str(FOLDER), "--deepspeed", str(path)]
    with mock.patch.multiple(sys, argv=command, path=sys.path[:]), redirect_stderr(io.StringIO()) as output:
        runpy.run_module("narrowcast.run", run_name="__main__")
    dtypes_when_loaded, losses = json.loads((FOLDER / f"program{RANK}.json").read_text())
    assert "torch.uint8" in dtypes_when_loaded
    reports = [line for line in output.getvalue().splitlines() if line.startswith("narrowcast: ")]
    assert len(reports) == (RANK == 0) and all(" 6 fp6_e3m2/" in line for line in reports), reports

    expected = stock.with_the_trainer(explicitly_adapted, str(path), FOLDER / "explicit")
    assert losses == expected[1]
    resume = str(FOLDER / "program/checkpoint-1")
    assert_trained_alike(
        stock.with_the_trainer(adapted, str(path), FOLDER / "block", resume=resume), expected
    )


def deepspeed_and_accelerate_need_only_the_block():
    expected = stock.with_deepspeed(explicitly_adapted, config_of(2))  # a packed model needs no block
    assert_trained_alike(stock.with_deepspeed(adapted, config_of(2, PACKED)), expected)
    for stage in (2, 3):
        if stage == 3:
            expected = stock.with_deepspeed(explicitly_adapted, config_of(3))
        output = FOLDER / f"accelerate{stage}"
        for resume in (None, output / "checkpoint-1"):
            run = stock.with_accelerate(adapted, config_of(stage, PACKED), output, resume)
            assert_trained_alike(run, expected)


def trl_needs_only_the_block():
    for method, stage, resumes in (("SFT", 2, True), ("DPO", 2, False), ("GRPO", 3, True)):
        expected = stock.with_trl(method, explicitly_quantized(), config_of(stage), FOLDER / "explicit")
        output = FOLDER / method
        for resume in (None, str(output / "checkpoint-1"))[: 1 + resumes]:
            run = stock.with_trl(method, FOLDER / "one_layer", config_of(stage, PACKED), output, resume)
            assert_trained_alike(run, expected)

    with mock.patch("trl.trainer.grpo_trainer.VLLMGeneration", side_effect=RuntimeError("vLLM starts")):
        for model, block, message in (
            (FOLDER / "one_layer", PACKED, "use_vllm=False"),
            (explicitly_quantized(), {}, "use_vllm=False"),
            (FOLDER / "one_layer", {"narrowcast": {"weights": "fp8", "training": "fp8"}}, "vLLM starts"),
        ):
            with pytest.raises((ValueError, RuntimeError), match=message):
                stock.with_trl("GRPO", model, config_of(2, block), FOLDER / "vllm", use_vllm=True)


def the_block_alone_trains_in_fp8():
    config, load = partial(config_of, block={"narrowcast": {"training": "fp8"}}), partial(stock.load, FOLDER)
    runs = [
        stock.with_accelerate(load, config(2), FOLDER / "fp8_accelerate"),
        stock.with_the_trainer(load, config(3), FOLDER / "fp8_trainer"),
    ]
    if HAS_TRL:
        runs.append(stock.with_trl("SFT", FOLDER / "one_layer", config(2), FOLDER / "fp8_trl", lora=False))
    stock.forget_the_last_config()
    untrained = load().model.layers[0].mlp.experts.down_proj
    for model, _ in runs:
        experts = model.model.layers[0].mlp.experts
        assert isinstance(experts, TrainedLayer)
        with deepspeed.zero.GatheredParameters(experts.down_proj):
            assert 0 < relative_error(experts.down_proj.cpu(), untrained) < 0.2
    in_fp8, in_bf16 = runs[0][1], WITHOUT_NARROWCAST[0]
    assert in_fp8 != in_bf16 and in_fp8 == pytest.approx(in_bf16, rel=0.05)


def a_block_that_cannot_be_honoured_is_refused():
    model = stock.load(FOLDER)
    before = snapshot(model)
    with pytest.raises(ValueError, match="Add adapters"):
        stock.with_deepspeed(lambda: model, config_of(2, PACKED))
    with pytest.raises(ValueError, match="did you mean it by 'narowcast'"):
        stock.with_deepspeed(lambda: model, config_of(2, {"narowcast": {"weights": "fp6"}}))
    with pytest.raises(ValueError, match=r"call narrowcast\.init_inference"):
        deepspeed.init_inference(model, dict(PACKED))
    assert_unchanged(model, before)


assert losses_without_a_block() == WITHOUT_NARROWCAST
the_trainer_needs_only_the_block_under_zero_3()
a_script_needs_not_even_the_import()
deepspeed_and_accelerate_need_only_the_block()
if HAS_TRL:
    trl_needs_only_the_block()
if stock.ON_CPU or torch.cuda.get_device_capability()[0] == 9:
    the_block_alone_trains_in_fp8()
stock.forget_the_last_config()
a_block_that_cannot_be_honoured_is_refused()
lora_on_each_rank.main(FOLDER)
finish_rank(FOLDER, RANK)
