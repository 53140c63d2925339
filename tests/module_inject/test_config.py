import base64
import cProfile
import json

import pytest
from torch import nn

import narrowcast
from narrowcast.module_inject import config, settings
from narrowcast.module_inject.planning import rules
from narrowcast.module_inject.planning.plan import make_plan
from support import ROOT, assert_unchanged, snapshot, tiny_model

CLEAN = (ROOT / "examples/mixed.json").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "// mine\n" + CLEAN.replace(": null", ": null, # too sensitive"),
        CLEAN.replace("fp8", "FP8"),
        CLEAN.replace("128", '"128"'),
        CLEAN.replace('"enabled": true}', '"enabled": "auto"}, "train_batch_size": "auto"'),
    ],
    ids=["byte-order mark", "CRLF", "comments", "capitals", "quoted number", "auto"],
)
def test_a_file_as_people_save_it_works_like_the_dict(tmp_path, text):
    (path := tmp_path / "my config.json").write_bytes(text.encode())
    assert narrowcast.inject(tiny_model(), path) == narrowcast.inject(tiny_model(), json.loads(CLEAN))


def test_a_config_in_utf_16_or_in_base64_is_read(tmp_path):
    (path := tmp_path / "config.json").write_text(CLEAN, "utf-16")
    assert settings.read_deepspeed_config(path) == json.loads(CLEAN)
    assert settings.read_deepspeed_config(base64.urlsafe_b64encode(CLEAN.encode()).decode()) == json.loads(
        CLEAN
    )


@pytest.mark.parametrize("name", ["config.json", "conf", "YWJj"])
def test_a_missing_file_is_not_taken_for_base64(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match=name):
        settings.read_deepspeed_config(name)


def test_settings_that_deepspeed_takes_as_text_or_numbers_mean_the_same_to_us():
    given = {"zero_optimization": {"stage": "3"}, "bf16": {"enabled": 1}, "fp16": {"enabled": "false"}}
    read = settings.read_deepspeed_config(given)
    assert read["zero_optimization"]["stage"] == 3 and given["zero_optimization"]["stage"] == "3"
    assert read["bf16"]["enabled"] is True and read["fp16"]["enabled"] is False
    numbers = {"gradient_accumulation_steps": "2", "gradient_clipping": "0.5", "train_batch_size": "auto"}
    assert list(settings.read_deepspeed_config(numbers).values()) == [2, 0.5, "auto"]
    with pytest.raises(config.ConfigError, match=r"bf16\.enabled is 'ture'"):
        settings.read_deepspeed_config({"bf16": {"enabled": "ture"}})


@pytest.mark.parametrize("depth", [100, 5000])
def test_a_config_that_is_nested_too_deep_is_refused(tmp_path, depth):
    (path := tmp_path / "config.json").write_text('{"a": ' + "[" * depth + "]" * depth + "}")
    nested = {}
    for _ in range(depth):
        nested = {"a": nested, "b": nested}
    for source in (path, nested):
        with pytest.raises(config.ConfigError, match="nested over 100 deep"):
            settings.read_deepspeed_config(source)


def test_a_file_that_is_too_large_for_a_config_is_refused(tmp_path):
    with open(path := tmp_path / "model.safetensors", "wb") as file:
        file.truncate(10**9)
    with pytest.raises(config.ConfigError, match="over 16 MiB"):
        settings.read_deepspeed_config(path)


def test_a_pattern_that_backtracks_gives_its_result_or_runs_out_of_time(monkeypatch):
    def inject(pattern):
        return narrowcast.inject(tiny_model(), {"narrowcast": {"weights": "fp8", "rules": {pattern: None}}})

    left_alone = {row.name for row in inject(r"re:(\w+\.?)*down_proj").layers if "rule" in row.note}
    assert left_alone == {f"model.layers.{i}.mlp.experts.down_proj" for i in (0, 1)}
    monkeypatch.setattr(rules, "MAX_SECONDS", 0.1)
    with pytest.raises(config.ConfigError, match=r"ran for over 0\.1 seconds"):
        inject(r"re:(.|\w|[a-z.])*\d\d\d")


def test_exact_rules_are_looked_up_and_not_compared_in_turn():
    class Counted(str):
        comparisons, __hash__ = 0, str.__hash__

        def __eq__(self, other):
            Counted.comparisons += 1
            return str.__eq__(self, other)

    names = [f"layers.{i}.proj" for i in range(10_000)]
    matcher = rules.Rules(map(Counted, names))
    matcher.check_each_matches(names)
    assert [next(matcher.matches(f"{name}.weight")).pattern for name in names] == names
    assert Counted.comparisons <= 2 * len(names)


def test_planning_takes_as_many_calls_for_each_layer_however_many_there_are():
    def calls(layers):
        model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(layers)))
        parsed = settings.Settings.parse(
            {"narrowcast": {"rules": {str(i): {"weights": "fp8"} for i in range(layers)}}}
        )
        with cProfile.Profile() as profile:
            assert len(make_plan(model, parsed).steps) == layers
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(400) < 4.1 * calls(100)


@pytest.mark.parametrize("stray", [{"kv_cache": "fp8"}, {"offload_experts": {}}, {"training": "fp8"}])
def test_a_key_of_the_block_beside_it_is_not_ignored(stray):
    with pytest.raises(ValueError, match=f"{next(iter(stray))}' has no effect at the top level"):
        narrowcast.inject(nn.Linear(16, 16), {"narrowcast": {"weights": "fp8"}} | stray)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"weigths": "fp8"}, "no key 'weigths'; did you mean 'weights'"),
        ({"weights": "fp8", "rules": {"0": {"groupsize": 8}}}, r"rules\.0: .*did you mean 'group_size'"),
        ({"weights": "fp8", "rules": {"0": "fp6"}}, "must be an object"),
        ({"weights": "fp8", "rules": {"re:(": None}}, "not a regular expression"),
        ({"weights": "fp8", "rules": {"re:" + "(" * 5000 + ")" * 5000: None}}, "not a regular expression"),
        ({"weights": "fp8", "rules": {"re:((0{999}){999}){999}": None}}, "multiply to over 10000"),
        ({"weights": "fp8_e4m3fn"}, "did you mean 'fp8_e4m3'"),
        ({"weights": "fp12"}, "quantizer only"),
        ({"weights": "fp8", "group_size": -1}, "positive integer"),
        ({"weights": "fp8", "activations": "bf16"}, "'unquantized'"),
        ({"weights": "fp8", "kernel": "wgmma"}, "did you mean 'fp8_wgmma'"),
        ({"weights": "fp6", "kernel": "fp8_wgmma"}, "0.weight: the kernel fp8_wgmma needs"),
        ({"rules": {"0": {"group_size": 8}}}, 'names "weights"'),
        ("fp8", "must be an object"),
        ({"weights": "fp8", "rules": {"0": None}}, "quantizes nothing"),
    ],
)
def test_a_bad_block_is_explained_and_changes_nothing(block, message):
    model = nn.Sequential(nn.Linear(16, 16))
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        narrowcast.inject(model, {"narrowcast": block})
    assert_unchanged(model, before)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"narowcast": {"weights": "fp8"}}', "did you mean it by 'narowcast'"),
        ('{"weights": "fp8"}', "no 'narrowcast' block; add"),
        ('{"narrowcast": {"weights": "fp8", "weights": "fp6"}}', "'weights' appears twice"),
        ('{"narrowcast": {"weights": "fp8"', "not valid"),
        ("[]", "must hold a JSON object"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    (path := tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        narrowcast.inject(nn.Linear(16, 16), str(path))


@pytest.mark.parametrize(
    "other",
    [
        {"quantization": {"subchannel": {"enabled": True}}},
        {"tensor_parallel": {"tp_size": 2}},
        {"tensor_parallel": {"tp": {"tp_size": 2}}},
        {"mp_size": 2},
        {"hybrid_engine": {"enabled": True}},
        {"zero_optimization": {"stage": 3, "zero_quantized_weights": True}},
    ],
    ids=str,
)
def test_deepspeed_features_that_would_corrupt_packed_weights_are_refused(other):
    with pytest.raises(ValueError, match=f"cannot be combined with {next(iter(other))}"):
        narrowcast.inject(nn.Linear(16, 16), {"narrowcast": {"weights": "fp8"}} | other)


@pytest.mark.parametrize(
    ("block", "message"), [({}, "no nvme_path"), ({"training": "frozen"}, "for inference only")]
)
def test_an_offload_to_nvme_that_cannot_work_is_refused(block, message):
    zero = {"stage": 3, "offload_param": {"device": "nvme"}}
    with pytest.raises(ValueError, match=message):
        narrowcast.inject(
            nn.Linear(16, 16), {"narrowcast": {"weights": "fp8"} | block, "zero_optimization": zero}
        )


@pytest.mark.parametrize("other", [{"dtype": "fp16"}, {"replace_with_kernel_inject": True}], ids=str)
def test_a_key_of_deepspeeds_other_inference_engine_is_not_ignored(other):
    with pytest.raises(ValueError, match=f"init_inference reads '{next(iter(other))}'"):
        narrowcast.inject(nn.Linear(16, 16), {"narrowcast": {"weights": "fp8"}} | other)
