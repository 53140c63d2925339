"""The command line of `narrowcast.run`. tests/distributed trains through it."""

import sys

import pytest

from narrowcast import run


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])


@pytest.mark.parametrize(
    ("arguments", "is_named"),
    [
        ("--lr 1 --deepspeed=ds.json", True),
        ("--deepspeed --deepspeed_config ds.json", True),
        ("--deepspeed_config ds.json --deepspeed", True),
        ("--deepspeed zero2 --data ds.json --deep ds.json -h", False),
    ],
)
def test_a_config_is_found_on_the_command_line(arguments, is_named, tmp_path):
    (tmp_path / "ds.json").write_text('{"narrowcast": {}}')
    assert run.named_config(arguments.split()) == ({"narrowcast": {}} if is_named else None)


def test_a_config_is_taken_from_accelerates_launcher(tmp_path, monkeypatch):
    (tmp_path / "ds.json").write_text('{"narrowcast": {}}')
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", "ds.json")
    assert run.named_config(["--lr", "1"]) == {"narrowcast": {}}


def test_a_script_gets_its_arguments_and_its_folder_and_is_told_if_it_starts_no_engine(
    tmp_path, monkeypatch, capsys
):
    (tmp_path / "train.py").write_text("import sys; print(__name__, sys.path[0], *sys.argv)")
    monkeypatch.setattr(sys, "argv", ["run.py", "--local_rank=0", "train.py", "--lr", "1"])
    run.main()
    output = capsys.readouterr()
    assert output.out == f"__main__ {tmp_path} train.py --local_rank=0 --lr 1\n"
    assert "started no DeepSpeed engine" in output.err


def test_a_module_runs_too_and_its_exit_code_is_kept(tmp_path, monkeypatch, capsys):
    (tmp_path / "tuner.py").write_text("import sys; print(__name__, *sys.argv); sys.exit(int(sys.argv[-1]))")
    sys.path.insert(0, str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["run.py", "--local_rank=0", "-m", "tuner", "0"])
    run.main()
    output = capsys.readouterr()
    assert output.out == f"__main__ {tmp_path}/tuner.py --local_rank=0 0\n"
    assert "started no DeepSpeed engine" in output.err
    sys.argv = ["run.py", "-m", "tuner", "3"]
    with pytest.raises(SystemExit, match="3"):
        run.main()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "^usage"),
        (["-m"], "^usage"),
        (["absent.py"], "no script absent.py"),
        (["-m", "absent.cli"], "no module absent.cli"),
        (["-m", "runpy.py"], "no module runpy.py"),
    ],
)
def test_a_missing_script_is_an_error(arguments, complaint, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["run.py", "--local_rank=0", *arguments])
    with pytest.raises(SystemExit, match=complaint):
        run.main()
