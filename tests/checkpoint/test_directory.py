"""What a save may replace, and what is left if it is killed or meets another."""

import copy
import fcntl
import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import narrowcast
from narrowcast.checkpoint.directory import locked
from narrowcast.cli import main
from support import ROOT, tiny_model

FP8 = {"narrowcast": {"weights": "fp8"}}
SMALL = {"num_hidden_layers": 1}
USERS_FILES = {
    name: name.encode()
    for name in ("tokenizer.json", "model-20240101.safetensors", "model-0123abcd-00001-of-00001.safetensors")
}


def injected(weights="fp8", **settings):
    model = tiny_model(**SMALL, **settings)
    narrowcast.inject(model, {"narrowcast": {"weights": weights}})
    return model


def merged(model):
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    return narrowcast.get_peft_model(model, lora).merge_and_unload()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def add_users_files(folder):
    folder.mkdir(exist_ok=True)
    for name, data in USERS_FILES.items():
        (folder / name).write_bytes(data)


def assert_holds(folder, model, load=narrowcast.from_pretrained):
    torch.testing.assert_close(load(folder).state_dict(), model.state_dict(), rtol=0, atol=0)


def assert_nothing_is_left_over(folder, others=USERS_FILES):
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values()
    own = {"config.json", "generation_config.json", "model.safetensors.index.json", *shards}
    assert {path.name for path in folder.iterdir()} == own | others.keys()
    assert others.items() <= contents(folder).items()


@contextmanager
def before_each_file_operation(act):
    """In this thread, and not for the operations of `act` itself."""
    thread, busy = threading.current_thread(), []

    def preceded(operation):
        def run(*args, **kwargs):
            if threading.current_thread() is thread and not busy:
                busy.append(True)
                act()
                busy.clear()
            return operation(*args, **kwargs)

        return run

    with pytest.MonkeyPatch.context() as patch:
        for name in ("mkdir", "chmod", "fsync", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, preceded(getattr(os, name)))
        yield


def states_during(save, folder):
    """A copy of the directory at each moment stands for a kill at that moment."""
    states = {}

    def take():
        if folder.exists() and (state := frozenset(contents(folder).items())) not in states:
            states[state] = shutil.copytree(folder, folder.with_name(f"killed{len(states)}"))

    with before_each_file_operation(take):
        save()
    return list(states.values())


@pytest.mark.parametrize("format", ["narrowcast", "compressed-tensors"])
def test_a_save_replaces_our_checkpoint_and_keeps_files_with_names_like_ours(format, tmp_path):
    add_users_files(tmp_path)
    injected(vocab_size=64).save_pretrained(tmp_path, max_shard_size="20kB", format=format)
    (model := injected()).save_pretrained(tmp_path)
    assert_holds(tmp_path, model)
    assert_nothing_is_left_over(tmp_path)


def test_a_checkpoint_from_before_the_record_is_replaced_too(tmp_path):
    shutil.copytree(ROOT / "tests/data/version_1", own := tmp_path / "own")
    (model := injected()).save_pretrained(exported := tmp_path / "exported", format="compressed-tensors")
    index = json.loads((exported / "model.safetensors.index.json").read_text())
    del index["metadata"]["narrowcast"]
    (exported / "model.safetensors.index.json").write_text(json.dumps(index))
    kept = {"expected.safetensors": (own / "expected.safetensors").read_bytes()}
    for folder, others in ((own, kept), (exported, {})):
        model.save_pretrained(folder)
        assert_holds(folder, model)
        assert_nothing_is_left_over(folder, others)


def another_tools_export(folder):
    tiny_model(**SMALL).save_pretrained(folder, max_shard_size="20kB")
    (folder / "config.json").write_text('{"quantization_config": {"quant_method": "compressed-tensors"}}')


@pytest.mark.parametrize(
    "fill",
    [
        lambda folder: tiny_model("mixtral").save_pretrained(folder),
        lambda folder: tiny_model().save_pretrained(folder, max_shard_size="20kB"),
        lambda folder: [injected().save_pretrained(folder), tiny_model().save_pretrained(folder)],
        lambda folder: shutil.copytree(ROOT / "tests/data/awq", folder, dirs_exist_ok=True),
        another_tools_export,
        lambda folder: (folder / "config.json").write_text(json.dumps(FP8)),
        lambda folder: (folder / "generation_config.json").write_text('{"top_k": 3}'),
        lambda folder: (folder / "model.safetensors").write_text("weights"),
        lambda folder: (folder / "pytorch_model.bin").write_text("weights"),
    ],
)
def test_what_narrowcast_did_not_write_is_never_replaced(fill, tmp_path):
    fill(tmp_path)
    before = contents(tmp_path)
    for model in (injected(), merged(injected()), copy.deepcopy(merged(injected()))):
        with pytest.raises(FileExistsError, match=r"did not write.*name another directory"):
            model.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_the_original_is_safe_however_the_model_was_loaded_from_it(tmp_path, monkeypatch):
    tiny_model(**SMALL).save_pretrained(original := tmp_path / "models/original")
    before = contents(original)
    monkeypatch.chdir(tmp_path)
    models = [narrowcast.from_pretrained("models/original", FP8)]
    models.append(narrowcast.from_pretrained("models", FP8, subfolder="original"))
    monkeypatch.chdir(original)
    for model in (*models, merged(narrowcast.from_pretrained(original, FP8))):
        with pytest.raises(FileExistsError):
            model.save_pretrained(".")
    assert contents(original) == before


def test_a_merged_model_replaces_its_own_save_which_no_quantized_one_does(tmp_path):
    add_users_files(tmp_path)
    merged(injected(vocab_size=64)).save_pretrained(tmp_path)
    (model := merged(injected())).save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match="holds unquantized weights"):
        injected().save_pretrained(tmp_path)
    assert_holds(tmp_path, model, AutoModelForCausalLM.from_pretrained)
    assert_nothing_is_left_over(tmp_path)
    assert "experts.3.up_proj.weight" in (tmp_path / "model.safetensors.index.json").read_text()


@pytest.mark.parametrize("is_first", [False, True])
def test_a_save_killed_at_any_point_leaves_a_whole_checkpoint_and_the_other_files(is_first, tmp_path):
    old, new = injected(), injected("int4", vocab_size=64)
    add_users_files(folder := tmp_path / "model")
    if not is_first:
        old.save_pretrained(folder, max_shard_size="40kB")

    are_new = []
    for killed in states_during(lambda: new.save_pretrained(folder, max_shard_size="20kB"), folder):
        if is_first and not (killed / "config.json").exists():
            are_new.append(False)
        else:
            are_new.append(json.loads((killed / "config.json").read_text())["vocab_size"] == 64)
            for load in (narrowcast.from_pretrained, AutoModelForCausalLM.from_pretrained):
                assert_holds(killed, new if are_new[-1] else old, load)
        old.save_pretrained(killed)
        assert_nothing_is_left_over(killed)
    assert are_new == sorted(are_new) and 1 < sum(are_new) < len(are_new) - 4


def test_what_others_save_after_a_kill_is_not_taken_for_ours(tmp_path):
    model, folder = injected(), tmp_path / "model"
    for each in states_during(lambda: model.save_pretrained(folder), folder):
        tiny_model(**SMALL).save_pretrained(each, max_shard_size="40kB")
        before = {name: data for name, data in contents(each).items() if not name.startswith(".")}
        with pytest.raises(FileExistsError):
            model.save_pretrained(each)
        assert before.items() <= contents(each).items()


def test_a_save_that_fails_at_any_point_leaves_a_whole_checkpoint_and_can_be_repeated(tmp_path):
    old, new, operations = injected(), injected("int4"), []
    add_users_files(tmp_path)
    old.save_pretrained(tmp_path)
    with before_each_file_operation(lambda: operations.append(None)):
        old.save_pretrained(tmp_path)
    for failing in range(len(operations)):
        steps = iter(range(1000))

        def interrupt(steps=steps, failing=failing):
            if next(steps) == failing:
                raise KeyboardInterrupt

        with before_each_file_operation(interrupt), pytest.raises(KeyboardInterrupt):
            new.save_pretrained(tmp_path)
        assert_holds(tmp_path, new if "int4" in (tmp_path / "config.json").read_text() else old)
        old.save_pretrained(tmp_path)
        assert_nothing_is_left_over(tmp_path)


def test_a_second_save_that_starts_at_any_point_of_the_first_waits_for_it(tmp_path, monkeypatch):
    first, second, operations = injected(), injected("int4"), []
    add_users_files(tmp_path)
    first.save_pretrained(tmp_path)
    with before_each_file_operation(lambda: operations.append(None)):
        first.save_pretrained(tmp_path)
    flock, waits_or_is_done = fcntl.flock, threading.Event()

    def announced(file, operation):
        try:
            flock(file, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            waits_or_is_done.set()
            flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", announced)
    waited = 0
    with ThreadPoolExecutor(1) as pool:
        for start in range(len(operations)):
            steps, others = iter(range(1000)), []

            def interleave(steps=steps, start=start, others=others):
                if next(steps) == start:
                    waits_or_is_done.clear()
                    other = pool.submit(second.save_pretrained, tmp_path)
                    other.add_done_callback(lambda _: waits_or_is_done.set())
                    assert waits_or_is_done.wait(60)
                    others.append((other, other.done()))

            with before_each_file_operation(interleave):
                first.save_pretrained(tmp_path)
            ((other, overtook),) = others  # it can only before the first has the lock
            other.result()
            pool.submit(int).result()  # its callback has run
            waited += not overtook
            assert_holds(tmp_path, first if overtook else second)
            assert_nothing_is_left_over(tmp_path)
    assert waited > len(operations) / 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_lock_dies_with_its_process(tmp_path):
    if (child := os.fork()) == 0:
        try:
            with locked(tmp_path):
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL and any(tmp_path.iterdir())
    injected().save_pretrained(tmp_path)
    assert_nothing_is_left_over(tmp_path, {})


def test_quantize_killed_at_any_point_is_complete_or_can_be_run_again(tmp_path):
    tiny_model(**SMALL).save_pretrained(source := tmp_path / "in")
    (source / "additional_chat_templates").mkdir()
    companions = {name: name.encode() for name in ("tokenizer.json", "additional_chat_templates/a.jinja")}
    for name, data in companions.items():
        (source / name).write_bytes(data)
    (config := tmp_path / "ds.json").write_text(json.dumps(FP8))

    def quantize(output):
        assert main(["quantize", str(source), str(output), "--config", str(config)]) == 0

    expected, reruns = narrowcast.from_pretrained(source, FP8), 0
    for killed in states_during(lambda: quantize(tmp_path / "out"), tmp_path / "out"):
        if not (killed / "config.json").exists():
            quantize(killed)
            assert len(contents(killed)) == len(contents(tmp_path / "out"))
            reruns += 1
        assert_holds(killed, expected)
        assert companions.items() <= contents(killed).items()
    assert reruns > 4
    expected.save_pretrained(tmp_path / "out")
    assert companions.items() <= contents(tmp_path / "out").items()
