"""Holds this code to release 2: its weights, and the run folders that it left. `record.py` made the files."""

import json

import pytest
import torch
from jobs import read_weights
from recorded_weights import assert_recorded_weights
from release2_runs import FRESH, STORED, outcome, outcome_file, prepare, prepare_resume, start, unpack
from safetensors.torch import load_file

from torchtitan_monarch import cli

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def on_its_torchtitan(names):
    marks = {"0.3": pytest.mark.titan03, "0.4": pytest.mark.titan04}
    return [pytest.param(name, marks=marks[STORED[name]]) for name in names]


def recorded(name, kind):
    return torch.load(outcome_file(name, kind), weights_only=True)


def assert_same_outcome(job, expected):
    found = outcome(job)
    assert found["first_step"] == expected["first_step"]
    assert found["data"] == expected["data"]
    assert_recorded_weights(found["weights"], expected["weights"])


def status_of(run_dir, capsys):
    capsys.readouterr()
    assert cli.main(["status", str(run_dir), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", on_its_torchtitan(FRESH))
def test_a_run_with_no_faults_ends_with_the_same_weights(new_job, name):
    assert_same_outcome(start(prepare(new_job(), name)).finish(), recorded(name, "fresh"))


@pytest.mark.parametrize("name", on_its_torchtitan(STORED))
def test_a_stored_run_resumes_at_its_place_in_the_data_to_the_same_weights(new_job, name, capsys):
    expected = recorded(name, "resumed")
    job = prepare_resume(new_job(), name)
    set_aside = sorted(job.run_dir.glob("checkpoint/set-aside/**/*"))
    assert bool(set_aside) == (name == "diloco_text")

    start(job).finish()

    assert_same_outcome(job, expected)
    assert not [event for event in job.events("config_changed") if event["key"].startswith("dataloader.")]
    assert all(path.exists() for path in set_aside)
    shown = status_of(job.run_dir, capsys)
    assert shown["checkpoint_step"] == shown["committed_step"] == expected["data"][-1][0]


@pytest.mark.parametrize("name", on_its_torchtitan(STORED))
def test_status_report_and_export_open_a_stored_run(name, tmp_path, capsys):
    unpack(name, tmp_path)
    run_dir, step = tmp_path / "run", recorded(name, "resumed")["first_step"]

    shown = status_of(run_dir, capsys)
    assert (shown["status"], shown["checkpoint_step"], shown["committed_step"]) == ("stopped", step, step)

    assert cli.main(["report", str(run_dir)]) == 0
    assert "<img" in (run_dir / "report.html").read_text()

    exit_status = cli.main(["export", str(run_dir), str(tmp_path / "out")])
    if name == "loop_script":
        assert exit_status == 2 and "not known to be one of transformers" in capsys.readouterr().err
        return
    assert exit_status == 0
    saved = read_weights(run_dir / "checkpoint" / f"step-{step}")
    (embeddings,) = (weight for key, weight in saved.items() if "embed" in key)
    assert torch.equal(load_file(tmp_path / "out/model.safetensors")["model.embed_tokens.weight"], embeddings)
