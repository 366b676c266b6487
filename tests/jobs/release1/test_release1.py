"""Holds this code to release 1: its weights, its stored runs and its events. `record.py` made the files."""

import json
import shutil

import pytest
import torch
from recorded_weights import assert_recorded_weights
from release1_runs import FOLDER, FRESH, STORED, final_weights, prepare, prepare_resume, weights_file

from torchtitan_monarch.observe import report, status
from torchtitan_monarch.observe.summary import summarize


def assert_weights_of_release_1(job, name):
    assert_recorded_weights(final_weights(job), torch.load(weights_file(name), weights_only=True))


def stored_events(name, kind):
    lines = (FOLDER / "runs" / name / "events.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]


@pytest.mark.titan03
@pytest.mark.parametrize("name", FRESH)
def test_a_run_with_no_faults_ends_with_the_same_weights(new_job, name):
    assert_weights_of_release_1(prepare(new_job(), name).start().finish(), name)


@pytest.mark.titan03
@pytest.mark.parametrize("name", STORED)
def test_a_stored_run_resumes_to_the_same_weights(new_job, name):
    job = prepare_resume(new_job(), name).start().finish()

    restored = job.events("restored")[len(stored_events(name, "restored")) :]
    assert {event["step"] for event in restored} == {STORED[name]}
    assert_weights_of_release_1(job, name)
    kept = [event for event in stored_events(name, "commit") if event["step"] <= STORED[name]]
    commits = kept + job.events("commit")[len(stored_events(name, "commit")) :]
    for replica in (0, 1):
        batches = [event["batches"] for event in commits if event["replica"] == replica]
        assert [start for start, _ in batches] == [0, *(end for _, end in batches[:-1])]
    summary = summarize(job.run_dir)
    assert summary.status == "completed"
    assert summary.commits[0].step <= STORED[name] < summary.commits[-1].step == summary.state.total_steps


@pytest.mark.titan03
def test_a_stored_run_resumes_to_the_same_weights_when_tokens_bound_the_job_in_place_of_steps(new_job):
    job = prepare(new_job(), "per_step")
    shutil.copytree(FOLDER.parents[1] / "store/format3/per_step", job.run_dir / "checkpoint")
    job.start("--training.steps=5", f"--fault_tolerance.max_tokens={24 * 2 * 2 * 32}").finish()

    assert [event["step"] for event in job.events("restored")] == [12, 12]
    assert [event["data"] for event in job.events("commit", replica=1)] == [
        [[1, n, n + 1]] for n in range(12, 24)
    ]
    expected = torch.load(weights_file("per_step"), weights_only=True)
    torch.testing.assert_close(final_weights(job), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("name", "causes"), [("stored_defaults", {"signal": 1}), ("stored_two_ranks", {})])
def test_status_report_and_summarize_read_stored_events(name, causes, tmp_path, capsys):
    shutil.copy(FOLDER / "runs" / name / "events.jsonl", tmp_path)
    commits = {event["step"]: event["total_tokens"] for event in stored_events(name, "commit")}

    summary = summarize(tmp_path)
    assert {commit.step: commit.total_tokens for commit in summary.commits} == commits
    assert {loss.step for loss in summary.losses} == {event["step"] for event in stored_events(name, "step")}
    assert len(summary.recovery_seconds) == len(causes)

    assert status.main(tmp_path, as_json=True) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["checkpoint_step"], shown["committed_step"]) == (STORED[name], max(commits))
    assert (shown["num_replicas"], shown["failures_by_cause"]) == (2, causes)

    assert report.main(tmp_path, None) == 0
    page = (tmp_path / report.REPORT_FILE).read_text()
    assert "<img" in page and all(cause in page for cause in causes)
