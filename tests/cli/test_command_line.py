import subprocess
import sys

import pytest
import tomli
from config_files import TINY, by_release, write

from torchtitan_monarch import plugin
from torchtitan_monarch.adapters.titan import patches
from torchtitan_monarch.adapters.titan.config import reference
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.cli import main


def test_help_and_a_broken_file_import_no_torch(tmp_path):
    script = f"""
import contextlib, sys
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.cli import main
for words in (["--help"], ["train", "--help"], ["status", {str(tmp_path)!r}], ["report", {str(tmp_path)!r}]):
    with contextlib.suppress(SystemExit):
        main(words)
assert main(["train", {write(tmp_path, "[broken")!r}]) == 2
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "lighthouse" in result.stdout and "--dry-run" in result.stdout


@pytest.mark.parametrize("words", [["train"], ["train", "absent"], ["train", "quickstart", "--steps", "1"]])
def test_bad_input_is_one_line_and_status_2(words, capsys):
    assert main(words) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    assert printed.err.startswith("error: ") and printed.err.count("\n") == 1


def test_dry_run_prints_the_resolved_job_and_writes_nothing(tmp_path, capsys):
    run_dir = tmp_path / "run"
    path = write(tmp_path, TINY + "[training]\nsteps = 7\n")
    assert main(["train", path, "--dry-run", "--dump_folder", str(run_dir)]) == 0
    printed = capsys.readouterr()
    job = tomli.loads(printed.out)
    assert (job["training"]["steps"], job["dataloader"]["type"]) == (7, "local_text")
    assert printed.err == ""
    assert not run_dir.exists()
    # Under the same [base], what it printed is the same job.
    again = write(tmp_path, printed.out + TINY, "again.toml")
    assert main(["train", again, "--dry-run"]) == 0
    assert capsys.readouterr().out == printed.out


def test_the_initial_checkpoint_may_be_relative_and_must_exist(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    checkpoint = '[checkpoint]\nenable = true\ninitial_load_path = "old/step-5"\n'
    words = ["train", write(tmp_path, TINY + checkpoint), "--dry-run", "--dump_folder", "run"]
    assert main(words) == 2
    assert f"{tmp_path}/old/step-5 is not a folder" in capsys.readouterr().err

    (tmp_path / "other").mkdir()
    assert main([*words, "--checkpoint.initial_load_path", "other"]) == 0
    assert (
        tomli.loads(capsys.readouterr().out)[by_release("checkpointer", "checkpoint")]["initial_load_path"]
        == f"{tmp_path}/other"
    )

    # A run that has saved no longer needs it.
    (tmp_path / "run" / "checkpoint" / "step-10").mkdir(parents=True)
    assert main(words) == 0


@pytest.mark.parametrize("spelling", ["{}", "--job.config_file {}", "--job.config-file={}"])
def test_train_runs_the_job_and_returns_its_status(tmp_path, monkeypatch, spelling):
    monkeypatch.setattr(plugin, "run", lambda config: config.training.steps)
    words = [word.format(write(tmp_path, TINY)) for word in spelling.split()]
    assert main(["train", *words, "--training.steps", "75"]) == 75


@pytest.fixture
def parse_as_torchtitan(monkeypatch):
    patches.install()
    from torchtitan import config

    def parse(*words):
        monkeypatch.setattr(sys, "argv", ["train.py", "--module", "torchtitan_monarch", "--config", *words])
        return config.ConfigLoader().load() if is_0_4() else config.ConfigManager().parse_args()

    return parse


@pytest.mark.titan04
def test_torchtitans_entry_point_takes_its_own_flags(parse_as_torchtitan):
    config = parse_as_torchtitan("quickstart", "--output-dir", "elsewhere", "--resume-step", "7")
    assert (config.dump_folder, config.checkpointer.load_step, config.monarch.enable) == (
        "elsewhere",
        7,
        True,
    )


@pytest.mark.titan03
def test_torchtitans_entry_point_takes_the_same_flags(parse_as_torchtitan):
    config = parse_as_torchtitan("quickstart", "--base.flavor", "tiny", "--monarch.enable", "false")
    assert (config.model_spec.flavor, config.monarch.enable) == ("tiny", False)


@pytest.mark.main
def test_torchtitans_entry_point_exits_2_with_one_line(parse_as_torchtitan, tmp_path, capsys):
    path = write(tmp_path, TINY + "[training]\nstep = 1")
    with pytest.raises(SystemExit) as caught:
        parse_as_torchtitan(path)
    assert caught.value.code == 2
    expected = f"error: {path}: training.step is not a setting; did you mean training.steps?\n"
    assert capsys.readouterr().err == expected


@pytest.mark.titan03
def test_torchtitans_own_parser_accepts_the_config():
    patches.install()
    from torchtitan.config import ConfigManager

    words = ["--module", "torchtitan_monarch", "--config", "quickstart", "--fault_tolerance.sync_steps", "4"]
    config = ConfigManager().parse_args(words)
    assert (config.fault_tolerance.sync_steps, config.monarch.enable) == (4, True)


@pytest.mark.main
def test_the_reference_is_current():
    page = reference.PAGE.read_text(encoding="utf-8")
    assert page == reference.updated(page), "Run python -m torchtitan_monarch.adapters.titan.config.reference"
    assert "`[[chaos.faults]]`" in page
