import json

import pytest
from torch import nn

import narrowcast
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
        {"expert_parallel": {"enabled": True}},
        {"tensor_parallel": {"autotp_size": 2}},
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
