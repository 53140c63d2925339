import json
import subprocess
import sys

import pytest
from transformers import AutoConfig

import narrowcast
from narrowcast.cli import main
from narrowcast.module_inject.planning.memory import Memory
from support import ROOT, tiny_model

QWEN3_30B_A3B = {
    **{"model_type": "qwen3_moe", "dtype": "bfloat16", "vocab_size": 151936, "hidden_size": 2048},
    **{"num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
FP8 = {"weights": "fp8"}


@pytest.fixture(autouse=True)
def in_a_directory_with_a_models_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "qwen").mkdir()
    (tmp_path / "qwen/config.json").write_text(json.dumps(QWEN3_30B_A3B))


@pytest.fixture
def plan(tmp_path, capsys):
    def run(options="", block=FP8, model="qwen", **config):
        (tmp_path / "ds.json").write_text(json.dumps({"narrowcast": block, **config}))
        try:
            code = main(["plan", model, "--config", "ds.json", "--host-memory-gb", "128", *options.split()])
        except SystemExit as exit:
            code = exit.code
        out, err = capsys.readouterr()
        return code, json.loads(out) if "--json" in options else out, err

    return run


@pytest.mark.parametrize(("format", "measured"), [("fp8", 31.3), ("int4", 17.2)])
def test_the_memory_of_a_full_size_model_is_what_was_measured_on_a_gpu(plan, format, measured):
    code, data, _ = plan("--json --gpu-memory-gb 80", {"weights": format})
    assert (code, data["fits"], data["remedies"]) == (0, True, [])
    assert data["bytes_per_rank"]["gpu"] / 1e9 == pytest.approx(measured, abs=0.1)
    assert round(data["bytes_before"] / 1e9, 1) == 61.1
    assert len(data["layers"]) == 48 * 7 + 2


@pytest.mark.parametrize(
    ("options", "format", "measured"),  # in docs/performance.md
    [("--length 8192", "fp8", 32.7), ("--lora-targets experts --gradient-checkpointing", "fp6", 31.8)],
)
def test_a_full_size_job_is_planned_near_its_peak_on_an_h100(plan, options, format, measured):
    code, data, _ = plan(f"--json --gpu h100 {options}", {"weights": format})
    assert code == 0
    assert data["bytes_per_rank"]["gpu"] / 1e9 == pytest.approx(measured, rel=0.05)


def test_a_named_gpu_brings_its_memory_its_bandwidth_and_its_kernels(plan):
    hopper, ada = (plan(f"--json --gpu {name}")[1] for name in ("H100", "rtx4090"))
    assert (hopper["fits"], ada["fits"]) == (True, False)
    assert 22 * 2**30 < ada["bytes_available"]["gpu"] < 24 * 2**30
    assert hopper["tokens_per_second"] / ada["tokens_per_second"] == pytest.approx(3.1 / 1.008)
    assert {row["kernel"] for row in hopper["layers"]} == {None, "fp8_wgmma"}
    assert {row["kernel"] for row in ada["layers"]} == {None, "dequantize_matmul"}


@pytest.fixture
def one_layer(tmp_path):
    (tmp_path / "qwen/config.json").write_text(json.dumps(QWEN3_30B_A3B | {"num_hidden_layers": 1}))


def test_a_config_that_trains_is_not_approved_for_its_weights_alone(plan, one_layer):
    """It has 1.25 billion parameters, so 2.5 GB of weights, and 16 bytes for each with Adam."""
    options, block = "--gpu h100 --gpu-memory-gb 19 --length 8", {"training": "fp8"}
    config = {"bf16": {"enabled": True}, "train_batch_size": 8, "gradient_accumulation_steps": 2}
    code, out, _ = plan(options, block, **config)
    assert code == 1 and "on 4 x 8 tokens" in out and "14.95 GB  optimizer's state" in out
    assert '\n  "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}' in out
    assert "offload_experts" not in out
    assert plan("--gpu h100 --gpu-memory-gb 19 --weights-only", block, **config)[0] == 0


def test_the_batch_that_is_offered_is_the_largest_that_fits(plan, one_layer):
    options = "--json --gpu l4 --gpu-memory-gb 3 --length 64000 --prompt-length 1"
    code, data, _ = plan(f"{options} --batch 8")
    per_sequence = 64_000 * 2 * 4 * 128 * 2  # a key and a value for each of 4 heads, in 16 bits
    assert (code, data["bytes_per_rank"]["kv_cache"]) == (1, 8 * per_sequence)
    pool = (3e9 - data["bytes_after"]) // 2  # of so little memory, it leaves half
    assert data["bytes_available"]["pool"] == pool and data["bytes_per_rank"]["gpu"] < 3e9
    assert data["remedies"][:2] == ['"kv_cache": "fp8"', f"--batch {pool // per_sequence:.0f}"]


def test_the_limit_of_the_pool_is_shown_even_without_a_job(plan, one_layer):
    weights = plan("--json")[1]["bytes_after"]
    assert f"up to {0.85 * (80 - weights / 1e9):.2f} GB" in plan("--gpu h100 --gpu-memory-gb 80")[1]


def test_a_split_model_is_planned_for_one_rank_and_offered_a_wider_split(plan, one_layer):
    options, split = "--json --gpu l4 --length 1000 --gpu-memory-gb", {"tensor_parallel": {"autotp_size": 2}}
    code, data, _ = plan(f"{options} 1.2", **split)
    assert (code, data["ranks"]) == (1, 2)
    assert data["bytes_per_rank"]["kv_cache"] == 1024 * 2 * 2 * 128 * 2  # two of the four KV heads
    assert data["remedies"][0] == '4 ranks with "tensor_parallel": {"autotp_size": 4}'
    assert "a multiple of 2" in plan("--ranks 3", **split)[2]


def test_exchanges_are_modelled_from_their_bytes_and_the_link(plan, one_layer):
    options = "--json --gpu h100 --link-gb-per-second 100 --link-latency-us 20"
    data = plan(options, tensor_parallel={"autotp_size": 4})[1]
    sent = 3 / 4 * (2 * 2 * 2048 * 2 + 151936 * 2)  # two all-reduces of a token, and its logits
    assert (data["exchanges"]["collectives"], data["exchanges"]["bytes_sent"]) == (3, sent)
    step = data["bytes_per_token"]["gpu"] / 3.1e12 + 3 * 20e-6 + sent / 100e9
    assert data["tokens_per_second"] == pytest.approx(1 / step)

    split = {"expert_parallel": {"enabled": True, "autoep_size": 4}}
    data = plan(f"{options} --train --length 2048", **split)[1]
    rows = 2048 * 8  # go out in FP8 with a scale; results and both gradients cross in 16 bits
    sent = 3 / 4 * (4 * 128 * 4 + rows * (2048 + 4) + 3 * rows * 2048 * 2)
    assert (data["exchanges"]["collectives"], data["exchanges"]["bytes_sent"]) == (6, sent)


def test_a_split_is_the_first_remedy_for_weights_that_do_not_fit(plan, one_layer):
    options = "--json --gpu h100 --weights-only --gpu-memory-gb 1.6"
    assert plan(options)[1]["remedies"][0] == '2 ranks with "tensor_parallel": {"autotp_size": 2}'
    first = plan(options, optimizer={"type": "AdamW"})[1]["remedies"][0]
    assert first == '2 ranks with "expert_parallel": {"enabled": true, "autoep_size": 2}'


def test_parameter_offload_moves_every_byte_and_expert_offload_the_routed_ones(plan):
    zero = {"stage": 3, "offload_param": {"device": "cpu"}}
    _, everything, _ = plan("--json --gpu-memory-gb 12", zero_optimization=zero)
    _, routed, _ = plan("--json --gpu-memory-gb 12", FP8 | {"offload_experts": {"gpu_cache_gb": 0}})
    assert everything["fits"] and routed["fits"]
    assert everything["tokens_per_second"] == pytest.approx(47 / 31.3, rel=0.03)
    assert routed["bytes_per_token"]["host_link"] == 48 * 8 * (3 * 768 * 2048 + 4 * (2 * 768 + 2048))


def test_an_automatic_cache_leaves_the_reserve(plan):
    _, data, _ = plan("--json --gpu-memory-gb 12", FP8 | {"offload_experts": {}})
    assert 9e9 - 0.23e9 < data["bytes_per_rank"]["gpu"] <= 9e9  # within one expert of every layer


def test_a_model_that_does_not_fit_gets_exit_code_1_and_remedies(plan):
    code, out, _ = plan("--gpu-memory-gb 24")
    assert code == 1
    assert "model.layers.*.mlp.experts.down_proj (48)" in out and "| error" not in out
    assert "this machine's CPU" in out and "bandwidth of the H100" in out
    for remedy in ('"weights": "nvfp4"', '"offload_experts": {', "2 ranks with"):
        assert f"\n  {remedy}" in out
    assert plan("--gpu-memory-gb 24 --ranks 2", zero_optimization={"stage": 3})[0] == 0


@pytest.mark.parametrize("folder", ["awq", "version_1"])
def test_a_quantized_checkpoint_is_planned_as_it_would_be_loaded(folder, capsys, monkeypatch):
    path = ROOT / "tests/data" / folder
    report = narrowcast.inject(narrowcast.from_pretrained(path), {"narrowcast": {}})
    monkeypatch.setattr("narrowcast.checkpoint.formats.base.StoredWeight.read", None)
    assert main(["plan", str(path), "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)["layers"]
    expected = {row.name: (row.scheme, row.bytes_after) for row in report.layers}
    assert {row["name"]: (row["scheme"], row["bytes_after"]) for row in planned} == expected


def test_a_quantized_checkpoint_is_offered_another_format_only_with_requantize(plan, monkeypatch):
    model = tiny_model()
    narrowcast.inject(model, {"narrowcast": {"weights": "fp6", "rules": {"re:.*experts.*": None}}})
    model.save_pretrained("half")
    assert "contradicts the checkpoint" in plan(model="half")[2]
    short = plan("--json --gpu-memory-gb 1", {}, "half")[1]["bytes_per_rank"]["gpu"] - 1
    code, out, _ = plan(f"--gpu-memory-gb {short / 1e9}", {}, "half")
    assert code == 1 and "2 ranks" in out and out.count('"weights"') == out.count('"requantize": true') == 1
    monkeypatch.setattr(Memory, "detect", lambda _: Memory(short, 10**9))
    with pytest.raises(MemoryError, match="2 ranks") as refusal:
        narrowcast.from_pretrained("half")
    assert '"weights": "nvfp4", "requantize": true' in str(refusal.value)


def test_a_quantized_checkpoint_on_the_hub_is_not_downloaded(plan, monkeypatch):
    described = AutoConfig.from_pretrained(ROOT / "tests/data/awq")
    monkeypatch.setattr("narrowcast.checkpoint.loading.read_config", lambda _: described)
    code, _, err = plan(model="someone/model-awq", block={})
    assert code == 2 and "name its directory" in err


def test_an_unquantized_model_needs_a_config(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", "qwen"])
    assert "give --config" in capsys.readouterr().err


def test_without_a_gpu_the_weights_are_on_the_host_and_no_speed_is_promised(plan):
    code, out, _ = plan()
    assert code == 0
    assert "host memory  31.2" in out and "tokens a second" not in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": "--ranks 0"}, "--ranks: must be a positive integer"),
        ({"options": "--gpu-memory-gb nan"}, "must be a positive number"),
        ({"options": "--gpu-memory-gb 24GB"}, "must be a positive number"),
        ({"options": "--config missing.json"}, "missing.json"),
        ({"block": {"weights": "fp7", "group_size": 0}}, "no format 'fp7'"),
        ({"block": FP8 | {"rules": {"lm_haed": None}}}, "did you mean 'lm_head'"),
        ({"tensor_parallel": {"tp_size": 2}}, "only tensor_parallel.autotp_size"),
        ({"options": "--gpu h1000"}, "h100-pcie"),
        ({"options": "--length 8 --prompt-length 9"}, "must be at least 9"),
        ({"options": "--length 10000000000"}, "give a smaller batch or length"),
        ({"options": "--train --prompt-length 9"}, "is for generating"),
        ({"options": "--weights-only --batch 2"}, "counts no job"),
        ({"options": "--lora-targets q_porj"}, "did you mean 'q_proj'"),
        ({"options": "--gpu a100-80gb", "block": {"training": "fp8"}}, "needs a Hopper GPU"),
        ({"options": "--train", "block": FP8 | {"offload_experts": {}}}, "for inference only"),
        ({"model": "./nowhere"}, "no directory ./nowhere"),
        ({"model": "."}, "config.json"),
    ],
)
def test_bad_input_gets_exit_code_2_and_one_line(plan, arguments, message):
    code, out, err = plan(**arguments)
    assert (code, out) == (2, "")
    [line] = err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"model_type": "unheard_of"}', '{"model_type": "llama", "hidden_size": "wide"}']
)
def test_so_does_a_broken_model_config(plan, tmp_path, text):
    (tmp_path / "qwen/config.json").write_text(text)
    code, _, err = plan()
    assert (code, len(err.splitlines())) == (2, 1)
    assert "qwen" in err


def test_the_module_prints_only_json_and_passes_on_the_exit_code(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    arguments = ["plan", "qwen", "--config", ROOT / "examples/fp8.json", "--host-memory-gb", "8", "--json"]
    result = subprocess.run([sys.executable, "-m", "narrowcast", *arguments], capture_output=True, text=True)
    assert (result.returncode, json.loads(result.stdout)["fits"]) == (1, False)
