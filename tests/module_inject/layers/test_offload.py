import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch import nn

import narrowcast
from narrowcast.generation import Generator
from narrowcast.module_inject.planning.offload import auto_cache_bytes
from narrowcast.ops.moe import COUNTS
from support import FAMILIES, assert_unchanged, snapshot, tiny_model


def both_models(device, family="qwen3_moe", cache=0, **scheme):
    """The same model with its experts on the device, and offloaded."""
    models, block = (tiny_model(family).to(device) for _ in range(2)), {"weights": "fp8"} | scheme
    for model, more in zip(models, ({}, {"offload_experts": {"gpu_cache_gb": cache}}), strict=True):
        narrowcast.inject(model, {"narrowcast": block | more})
        yield model.requires_grad_(False)


def assert_same_logits(given, expected):
    for length in (1, 3, 1, 40, 40, 2):  # the long ones need every expert
        tokens = torch.randint(128, (1, length), device=expected.device)
        assert torch.equal(given(tokens).logits, expected(tokens).logits)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cache", [0, 5e-5, "1.5"])
def test_offloading_changes_no_logit(device, family, cache):
    resident, offloaded = both_models(device, family, cache)
    assert not any("experts.down_proj_codes" in name for name, _ in offloaded.named_parameters())
    assert_same_logits(offloaded.to(device), resident)


@pytest.mark.parametrize(
    "scheme",
    [
        {"weights": "fp4", "group_size": 16},
        {"weights": "int4"},
        {"weights": "fp6", "activations": "fp8"},
        {"group_size": "tensor"},
        {"group_size": [128, 128], "activations": "fp8"},
        {"rules": {"re:.*gate_up_proj": None}},
    ],
    ids=str,
)
def test_every_kind_of_scheme_can_be_offloaded(device, scheme):
    resident, offloaded = both_models(device, cache=2e-5, **scheme)
    assert_same_logits(offloaded, resident)


def test_offloaded_experts_take_fp8_activations_where_resident_ones_do(hopper_or_cpu):
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 2, "num_hidden_layers": 1}
    x, outputs = torch.randn(1, 120, 1024, device=hopper_or_cpu).bfloat16(), []
    for more in ({"offload_experts": {"gpu_cache_gb": 0}}, {}, {"activations": "unquantized"}):
        model = tiny_model(**sizes).to(x.device).requires_grad_(False)
        narrowcast.inject(model, {"narrowcast": {"weights": "fp4"} | more})
        outputs.append(model.model.layers[0].mlp(x))
    offloaded, resident, unquantized = outputs
    assert torch.equal(offloaded, resident) and not torch.equal(offloaded, unquantized)


@pytest.mark.filterwarnings("error:narrowcast")
@pytest.mark.parametrize("compiled", [False, True])
def test_decoding_still_replays_and_gives_the_same_tokens(device, compiled):
    resident, offloaded = both_models(device, cache=4e-5)
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "disable_compile": not compiled}
    prompt = torch.arange(3, 23, device=device)[None]
    assert torch.equal(Generator(offloaded)(prompt, **options), Generator(resident)(prompt, **options))
    assert min(offloaded.model.layers[0].mlp.experts.on_host._state[1:COUNTS]) > 0  # hits and misses


def test_the_report_counts_the_experts_and_says_where_they_are():
    expert_bytes = 64 * 64 + 64 * 32 + 2 * 64 * 4
    block = {"weights": "fp8", "offload_experts": {"gpu_cache_gb": 2 * 3.5 * expert_bytes / 1e9}}
    model, resident = tiny_model(), narrowcast.inject(tiny_model(), {"narrowcast": {"weights": "fp8"}})
    report = narrowcast.inject(model, {"narrowcast": block})
    assert (report.bytes_before, report.bytes_after) == (resident.bytes_before, resident.bytes_after)
    assert sum("in host memory, with 3 of 4 experts cached" in row.note for row in report.layers) == 4
    lines = str(report).splitlines()
    marks = [line.split()[0] for line in lines if "in host memory, with 3 of 4 experts cached" in line]
    assert sum(line.split("|")[-2].strip() in marks for line in lines if line.startswith("|")) == 4
    assert narrowcast.inject(model, {"narrowcast": block}) == report


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_experts_of_its_own(device, clone):
    resident, offloaded = both_models(device, cache=4e-5)
    other = clone(offloaded)
    del offloaded
    assert_same_logits(other, resident)


def test_state_dicts_pass_between_resident_and_offloaded_models(device):
    resident, offloaded = both_models(device, cache=4e-5)
    torch.testing.assert_close(
        offloaded.state_dict(), resident.state_dict(), rtol=0, atol=0, check_device=False
    )
    assert_same_logits(offloaded, resident)  # fills the cache
    for name, parameter in resident.named_parameters():
        if name.endswith("proj_codes"):
            parameter.copy_(parameter.flip(0))
    offloaded.load_state_dict(resident.state_dict())
    assert_same_logits(offloaded, resident)


WRITES = {
    "copy_": lambda own, values: own.copy_(values),
    ".data": lambda own, values: own.data.copy_(values),
    "views": lambda own, values: [part.data.copy_(new) for part, new in zip(own, values, strict=True)],
    "out=": lambda own, values: torch.add(values, 0, out=own),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_state_dict_reaches_the_cache_and_the_kept_graph(device, write, mode):
    with mode():
        resident, offloaded = both_models(device, cache=1, group_size="tensor")
        states, prompt = (
            [m.state_dict() for m in (resident, offloaded)],
            torch.arange(3, 9, device=device)[None],
        )
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "disable_compile": True}
        options |= {"return_dict_in_generate": True, "output_logits": True}
        generators = Generator(resident), Generator(offloaded)
        generators[1](prompt, **options)
        for name in (name for name in states[0] if "experts" in name and not name.endswith("layout")):
            own = states[0][name]
            own.copy_(own.flip(0) if name.endswith("codes") else own + 2**23)  # twice the scale
            WRITES[write](states[1][name], own.cpu())
        torch.testing.assert_close(*(run(prompt, **options).logits for run in generators), rtol=0, atol=0)
        assert_same_logits(offloaded, resident)


def test_a_state_dict_of_offloaded_experts_is_saved_as_plain_tensors(device):
    resident, offloaded = both_models(device)
    torch.save(offloaded.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert {type(tensor) for tensor in saved.values()} == {torch.Tensor}
    torch.testing.assert_close(saved, resident.state_dict(), rtol=0, atol=0, check_device=False)


@pytest.mark.filterwarnings("error:narrowcast")
def test_threads_on_streams_of_their_own_share_an_expert_cache(device):
    resident, offloaded = both_models(device, cache=4e-5)
    prompts = [torch.randint(3, 128, (1, length), device=device) for length in (1, 2, 1, 40) * 10]
    options = {"max_new_tokens": 30, "min_new_tokens": 30, "disable_compile": True}

    def passes(model):
        return [model(prompt).logits.cpu() for prompt in prompts]

    def decoding(model):
        return Generator(model)(prompts[1], **options).cpu()

    def on_a_new_stream(job):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            return job(offloaded)

    jobs = passes, passes, decoding
    expected = [job(resident) for job in jobs]
    with ThreadPoolExecutor(len(jobs)) as pool:
        torch.testing.assert_close(list(pool.map(on_a_new_stream, jobs)), expected, rtol=0, atol=0)


def test_auto_leaves_room_for_the_rest_for_two_layers_and_for_activations():
    assert auto_cache_bytes(12 * 10**9, 12 * 10**9, 2 * 10**9, 6 * 10**8) == 58 * 10**8
    assert auto_cache_bytes(70 * 10**9, 80 * 10**9, 0, 10**9) == 60 * 10**9
    assert auto_cache_bytes(10**9, 80 * 10**9, 0, 10**9) == 0


@pytest.mark.gpu
@pytest.mark.parametrize(("free", "slots"), [(10**9, 0), (10**10, 4)])
def test_auto_caches_what_the_gpu_has_room_for(free, slots, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 2 * 10**10))
    torch.cuda.empty_cache()
    resident, offloaded = both_models("cuda", cache="auto")
    assert offloaded.model.layers[0].mlp.experts.on_host.slots == slots
    assert_same_logits(offloaded, resident)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"offload_experts": True}, "must be an object such as .*gpu_cache_gb"),
        ({"offload_experts": {"gpu_cache": 1}}, "did you mean 'gpu_cache_gb'"),
        *(
            ({"offload_experts": {"gpu_cache_gb": size}}, "number of gigabytes")
            for size in (-1, "lots", True)
        ),
        ({"offload_experts": {}, "training": "frozen"}, "remove offload_experts"),
        ({"offload_experts": {}, "rules": {"re:.*experts": None}}, "quantizes no 3-D expert"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_changes(block, message):
    model = tiny_model()
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        narrowcast.inject(model, {"narrowcast": {"weights": "fp8"} | block})
    assert_unchanged(model, before)


def test_experts_that_are_quantized_already_are_not_silently_left_on_the_gpu():
    model = nn.Sequential(tiny_model())
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8"}})
    with pytest.raises(ValueError, match="already quantized without offload_experts"):
        narrowcast.inject(model, {"narrowcast": {"weights": "fp8", "offload_experts": {}}})


def test_a_host_without_room_loses_no_weight(monkeypatch):
    model = tiny_model()
    experts = model.model.layers[0].mlp.experts
    before = snapshot(experts)
    monkeypatch.setattr("narrowcast.module_inject.apply.copy_to_host", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        narrowcast.inject(model, {"narrowcast": {"weights": "fp8", "offload_experts": {}}})
    assert_unchanged(experts, before)


def test_a_later_config_may_offload_more_but_not_resize_the_cache_or_train():
    _, model = both_models("cpu", cache=1, rules={"re:.*down_proj": None})
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8", "offload_experts": {"gpu_cache_gb": 1}}})
    assert_same_logits(model, next(both_models("cpu")))
    with pytest.warns(UserWarning, match="keeps its first gpu_cache_gb"):
        narrowcast.inject(model, {"narrowcast": {"weights": "fp8", "offload_experts": {"gpu_cache_gb": 0}}})
    with pytest.raises(ValueError, match="reload it without offload_experts"):
        narrowcast.inject(model, {"narrowcast": {"weights": "fp8", "training": "frozen"}})
